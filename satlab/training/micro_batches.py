"""One rank's passes over its share of each global batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from satlab.data.batches import Ids, TrainingBatches
from satlab.data.prefetch import prefetched
from satlab.runtime.world import World
from satlab.spec.layout import Layout
from satlab.spec.model import UNSCORED


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    documents: Tensor | None
    scored_in_step: int  # over the whole global batch


@dataclass(frozen=True)
class MicroBatches:
    """The passes of `steps`, in order. Resuming is a matter of where that range starts."""

    batches: TrainingBatches
    steps: range
    layout: Layout
    world: World

    def __len__(self) -> int:
        return len(self.steps) * self.layout.accumulation

    def __iter__(self) -> Iterator[MicroBatch]:
        for passes in prefetched(self._own_passes, self.steps):
            scored = sum(one.scored_in_step for one in passes)
            if self.batches.mask_at is None:
                scored = self.batches.sequences * self.batches.seq_len
            else:  # here and not while prefetching, since collectives must keep their order
                scored = max(1, int(*self.world.sum(scored)))
            yield from (one._replace(scored_in_step=scored) for one in passes)

    def _own_passes(self, step: int) -> list[MicroBatch]:
        """So far, each counts only its own scored targets."""
        place, layout, passes = self.world.place, self.layout, []
        inputs, targets, documents = self.batches.at(step, place.rank, place.size)
        # Every rank makes the same passes. Rows beyond its share are repeats, and not scored.
        for rows in np.arange(layout.accumulation * layout.micro).reshape(-1, layout.micro):
            real = rows % len(inputs)
            own_targets = np.where((rows == real)[:, None], targets[real], UNSCORED)
            passes.append(
                MicroBatch(
                    self._tensor(inputs[real]),
                    self._tensor(own_targets),
                    None if documents is None else self._tensor(documents[real]),
                    int((own_targets != UNSCORED).sum()),
                )
            )
        return passes

    def _tensor(self, ids: Ids) -> Tensor:
        """For a GPU it is pinned, so that its transfer does not hold up the host."""
        if self.world.device.type != "cuda":
            return torch.from_numpy(ids)
        with torch.cuda.device(self.world.device):  # a new thread would open a context on GPU 0
            return torch.from_numpy(ids).pin_memory()
