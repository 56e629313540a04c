"""satlab as a contender: `train` itself, or the same model and optimiser in a bare loop."""

import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.speed.turns import Turns
from satlab.commands import cli
from satlab.config.compose import composer_for
from satlab.model import Transformer
from satlab.model.loss import summed_loss
from satlab.runtime import hardware
from satlab.sweep.jobs import plan_jobs
from satlab.training import building
from satlab.training.module import TrainingModule
from satlab.training.optimizers import build_optimizer, set_rate


def real_loop(overrides: Sequence[str]) -> int:
    turns, end_step = Turns(), TrainingModule.on_train_batch_end

    def end_step_and_wait(self: TrainingModule, outputs: Any, *others: Any) -> None:
        end_step(self, outputs, *others)
        turns.after_step(outputs["loss"])

    with patch.object(TrainingModule, "on_train_batch_end", end_step_and_wait):
        return cli.main(["train", *overrides])


def bare_step(overrides: Sequence[str]) -> Callable[[], Tensor]:
    """The overrides give the precision, the micro-batch and whether to compile."""
    with composer_for(None) as composer:
        plan = plan_jobs(composer, overrides, False).jobs[0].plan
    config, device = plan.config, hardware.pick_device()
    precision, micro = config.trainer.precision, config.batch.micro
    assert precision != "auto" and micro
    if device.type == "cpu":
        hardware.keep_freed_memory()
    model = Transformer(plan.model).to(device)
    compiled = config.trainer.compile is True
    if compiled:
        building.compile_blocks(model)
    fused = compiled and device.type != "cpu"
    optimizer = build_optimizer(model, config.optim, precision)
    set_rate(optimizer, 0.01)

    def step() -> Tensor:
        for _ in range(config.batch_sequences // micro):
            ids = torch.randint(plan.model.vocab_size, (micro, config.seq_len + 1), device=device)
            with hardware.autocast(device, precision):
                hidden = model.hidden_states(ids[:, :-1])
                sums = summed_loss(hidden, model.embedding, ids[:, 1:], compiled=fused)
            (sums.objective / config.batch.tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return sums.cross_entropy / ids[:, 1:].numel()

    return step


if __name__ == "__main__":
    if sys.argv[1] == "real":
        sys.exit(real_loop(sys.argv[2:]))
    step, turns = bare_step(sys.argv[2:]), Turns()
    while True:
        turns.after_step(step())
