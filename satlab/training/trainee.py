"""The Lightning module of any run: one optimiser step from the passes of one global batch."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from satlab.runs.metrics import Record
from satlab.runtime.checkpoints import Checkpoint, Content
from satlab.spec.schedules import rate_factor
from satlab.training.job import Job
from satlab.training.optimizers import set_rate
from satlab.training.sharding import whole
from satlab.training.state import load_optimizer


class StepResult(NamedTuple):
    step: int  # counts from 1, over the whole run
    loss: Tensor  # this rank's part of the loss that is reported
    grad_norm: Tensor  # before clipping
    lr: float


class Trainee(LightningModule):
    """A subclass builds `model` in `configure_model`, and its `training_step` adds to `losses`."""

    model: nn.Module
    guess_loss: float  # of a model that has learnt nothing
    flops_per_token: int | None = None
    may_leave_parameters_unused = False
    avoids_cudnn = False
    can_be_extended = False  # if not, the last checkpoint needs no optimiser state
    pinned_step: int | None = None  # whose checkpoint is kept

    def __init__(self, job: Job, checkpoint: Checkpoint | None) -> None:
        super().__init__()
        self.job, self.step = job, checkpoint.step if checkpoint else 0
        self.result: StepResult | None = None  # set after the last pass of each step
        self.checkpoint = checkpoint
        self.losses: list[Tensor] = []

    @property
    def tokens(self) -> int:
        """That it has learnt from so far."""
        raise NotImplementedError

    def passes(self, steps: range) -> Iterable[Any]:
        raise NotImplementedError

    def build_optimizer(self) -> Optimizer:
        raise NotImplementedError

    def probe(self, validate: bool) -> Record:
        """What is logged beside a step's own figures. With `validate`, that has `val_loss`."""
        raise NotImplementedError

    def own_facts(self) -> Content:
        """For a checkpoint."""
        raise NotImplementedError

    def rate_factor(self) -> float:
        return rate_factor(self.job.plan.config.schedule, self.step, self.job.plan.steps)

    def memory_remedy(self) -> str:
        return "The run resumes with a lower batch.micro, which changes no result."

    def configure_optimizers(self) -> Optimizer:
        optimizer = self.build_optimizer()
        if self.checkpoint:
            load_optimizer(optimizer, self.model, self.checkpoint)
            self.checkpoint = None
        return optimizer

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.result = None

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        super().optimizer_step(*arguments, **options)
        self.zero_grad()  # Lightning waits until after the next forward pass, when memory peaks

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.step += 1
        set_rate(optimizer, self.rate_factor())
        # Clipped here because Lightning's own clipping refuses a fused optimiser in bf16.
        norm = torch.nn.utils.get_total_norm(
            [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        )
        if limit := self.job.plan.config.optim.clip:
            torch.nn.utils.clip_grads_with_norm_(self.parameters(), limit, norm)
        loss, self.losses = torch.stack(self.losses).sum(), []
        self.result = StepResult(self.step, loss, whole(norm), optimizer.param_groups[0]["lr"])
