"""What the Lightning modules of all stages share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from satlab.distill.spec.config import DistillConfig
from satlab.distill.spec.plan import DistillPlan
from satlab.runtime import hardware
from satlab.runtime.checkpoints import Checkpoint, Content
from satlab.training.active_run import ActiveRun
from satlab.training.module import TrainingModule
from satlab.training.weights import load_weights, own_weights


@dataclass(frozen=True)
class Batches:
    """The batches of some steps. Lightning would take a plain list for several loaders."""

    steps: range
    of_step: Callable[[int], Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.of_step, self.steps)


class StageModule(TrainingModule):
    """This module counts its tokens as they come, since its batches differ in size."""

    plan: DistillPlan
    config: DistillConfig
    model: Any

    def __init__(self, run: ActiveRun[DistillPlan], checkpoint: Checkpoint | None) -> None:
        super().__init__(run, checkpoint)
        self.seen: int = checkpoint.metadata["tokens"] if checkpoint else 0

    @property
    def tokens(self) -> int:
        return self.seen

    def checkpoint_content(self) -> Content:
        return {"model": own_weights(self.model, self.run.world.is_leader), "tokens": self.seen}

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        return batch  # it holds arrays, which each module moves itself

    def adopt(self, model: nn.Module) -> None:
        self.model = model.train()
        if self.checkpoint:
            load_weights(model, self.checkpoint)

    def autocast(self) -> torch.autocast:
        return hardware.autocast(self.device, self.run.settings.precision)

    @contextmanager
    def validating(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad(), self.autocast():
            yield
        self.model.train()
