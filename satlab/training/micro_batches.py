"""One rank's share of each global batch, in micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from satlab.data.batches import Ids, TrainingBatches
from satlab.data.facts import Planter
from satlab.data.parallel import prefetched
from satlab.data.task_rows import TaskBatches, TaskRows
from satlab.runtime.world import World
from satlab.spec.layout import Layout
from satlab.spec.model import UNSCORED
from satlab.spec.plan import RunPlan
from satlab.training.active_run import ActiveRun

# The host waits for the GPU while the ranks add up their scored targets.
STEPS_COUNTED_AT_ONCE = 25


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    documents: Tensor | None


class StepBatch(NamedTuple):
    micro_batches: list[MicroBatch]  # this rank's
    scored_tokens: int  # over the whole global batch


@dataclass(frozen=True)
class StepBatches:
    """The batches of `steps`, in order. Resuming is a matter of where that range starts."""

    batches: TrainingBatches | TaskBatches
    steps: range
    layout: Layout
    world: World

    @classmethod
    def of(cls, run: ActiveRun[RunPlan], steps: range) -> Self:
        config, corpus = run.plan.config, run.data
        if isinstance(corpus, TaskRows):
            rows = TaskBatches(corpus, config.batch_sequences, config.seed)
            return cls(rows, steps, run.settings.layout, run.world)
        batches = TrainingBatches(
            corpus.sources,
            config.seq_len,
            config.batch_sequences,
            config.seed,
            corpus.tokenizer.separator if config.mask_documents else None,
            Planter(config, corpus.tokenizer) if config.facts.count else None,
        )
        return cls(batches, steps, run.settings.layout, run.world)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[StepBatch]:
        batches = self.batches
        if isinstance(batches, TrainingBatches) and batches.mask_at is None:
            for micro_batches, _ in prefetched(self._own_share, self.steps):
                yield StepBatch(micro_batches, batches.sequences * batches.seq_len)
            return
        at_once = STEPS_COUNTED_AT_ONCE if self.world.size > 1 else 1
        shares = prefetched(self._own_share, self.steps, at_once)
        while chunk := list(islice(shares, at_once)):
            # Here and not while prefetching, since collectives must keep their order.
            totals = self.world.sum(*(own_scored for _, own_scored in chunk))
            for (micro_batches, _), scored in zip(chunk, totals, strict=True):
                yield StepBatch(micro_batches, max(1, int(scored)))

    def _own_share(self, step: int) -> tuple[list[MicroBatch], int]:
        """This rank's micro-batches, and the number of their scored targets."""
        layout, micro_batches = self.layout, []
        inputs, targets, documents = self.batches.at(step, self.world.rank, self.world.size)
        # Every rank makes the same passes. Rows beyond its share are repeats, and not scored.
        for rows in np.arange(layout.accumulation * layout.micro).reshape(-1, layout.micro):
            real = rows % len(inputs)
            micro_batches.append(
                MicroBatch(
                    self._tensor(inputs[real]),
                    self._tensor(np.where((rows == real)[:, None], targets[real], UNSCORED)),
                    None if documents is None else self._tensor(documents[real]),
                )
            )
        return micro_batches, int((targets != UNSCORED).sum())

    def _tensor(self, ids: Ids) -> Tensor:
        """The ids as a tensor. For a GPU it is pinned, so that its transfer holds nothing up."""
        if self.world.device.type != "cuda":
            return torch.from_numpy(ids)
        with torch.cuda.device(self.world.device):  # a new thread would open a context on GPU 0
            return torch.from_numpy(ids).pin_memory()
