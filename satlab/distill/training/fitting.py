"""The Lightning module that fits a site's students."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from satlab.distill.models.students import build_students
from satlab.distill.spec.plan import DistillPlan
from satlab.distill.training.module import Batches, StageModule
from satlab.distill.training.teacher_data import teacher_data_for
from satlab.runs.metrics import Record
from satlab.runtime.checkpoints import Checkpoint
from satlab.training.active_run import ActiveRun


@dataclass
class _Errors:
    """Sums over positions, from which follows the share of a target's variance that is missed."""

    positions: int = 0
    squared: Tensor | float = 0.0
    targets: Tensor | float = 0.0
    squared_targets: Tensor | float = 0.0

    def add(self, squared: Tensor, target: Tensor) -> None:
        self.positions += len(target)
        self.squared = self.squared + squared.detach().double()
        self.targets = self.targets + target.sum(0).double()
        self.squared_targets = self.squared_targets + target.square().sum().double()

    def unexplained(self) -> Tensor:
        spread = (
            self.squared_targets - torch.as_tensor(self.targets).square().sum() / self.positions
        )
        return self.squared / spread.clamp(min=1e-12)


class StudentFit(StageModule):
    """Each student has a loss and an Adam state of its own, so it is fitted as if alone."""

    model: nn.ModuleDict
    guess_loss = math.inf  # a poor fit is a result, so only one that is not finite has diverged

    def __init__(self, run: ActiveRun[DistillPlan], checkpoint: Checkpoint | None) -> None:
        super().__init__(run, checkpoint)
        self.shape = run.plan.students[0]
        self.data = teacher_data_for(run.plan, run.data, run.world.device)

    def configure_model(self) -> None:
        self.adopt(build_students(self.shape, self.config.seed))

    def build_optimizer(self) -> Optimizer:
        optim, parameters = self.config.optim, list(self.model.parameters())
        if self.shape.form == "mean":
            # At this rate, step n moves it 1/n of the way to the batch's mean: a running mean.
            return torch.optim.SGD([{"params": parameters, "peak_lr": self.shape.out_width / 2}])
        group = {"params": parameters, "peak_lr": optim.lr, "weight_decay": optim.weight_decay}
        assert optim.betas
        return torch.optim.AdamW([group], betas=optim.betas, fused=True)

    def rate_factor(self) -> float:
        return 1 / self.step if self.shape.form == "mean" else super().rate_factor()

    def batches(self, steps: range) -> Batches:
        passes = self.run.settings.layout.accumulation
        return Batches(steps, lambda step: self.data.training(step, passes))

    def accumulate_gradients(self, batch: Any) -> dict[str, Tensor]:
        """The loss is the mean over the step's positions. The unexplained variance is reported."""
        errors: defaultdict[str, _Errors] = defaultdict(_Errors)
        for number, micro in enumerate(batch):
            self.seed_plugins(f"{self.step}/{number}")
            with self.autocast():
                squared = self._squared_errors(micro.batch, errors)
            self.manual_backward(squared * (1 / micro.positions_in_step / self.shape.out_width))
        self.seen += next(iter(errors.values())).positions
        unexplained = torch.stack([error.unexplained() for error in errors.values()])
        return {"train_loss": unexplained.mean().float()}

    def evaluate(self, validate: bool) -> Record:
        if not validate:
            return {}
        errors: defaultdict[str, _Errors] = defaultdict(_Errors)
        with self.validating():
            for batch in self.data.validation(self.run.settings.layout.micro):
                self._squared_errors(batch, errors)
        shares = {
            f"unexplained/{layer}": float(error.unexplained()) for layer, error in errors.items()
        }
        return {"val_loss": sum(shares.values()) / len(shares), **shares}

    def _squared_errors(self, batch: Any, errors: defaultdict[str, _Errors]) -> Tensor:
        sums = []
        for layer, wanted in self.data.targets(batch).items():
            target = wanted.target[wanted.real].float()
            answer = wanted.answer(self.model[layer])[wanted.real].float()
            sums.append(F.mse_loss(answer, target, reduction="sum"))
            errors[layer].add(sums[-1], target)
        return torch.stack(sums).sum()
