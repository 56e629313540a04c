"""Measure a model in training: its validation loss, and the state of its gates."""

import math

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import sdpa_kernel

from satlab.data.batches import Batch, validation_batches
from satlab.evaluation.gates.statistics import GateWatch, gate_statistics
from satlab.evaluation.loss import validation_loss
from satlab.evaluation.task_scores import task_scores
from satlab.model import LanguageModel, Transformer
from satlab.model.softmax import WITHOUT_CUDNN
from satlab.runs.metrics import Record
from satlab.runs.record import RunRecord
from satlab.runtime import hardware
from satlab.spec.plan import RunPlan
from satlab.spec.schedules import warmup_steps
from satlab.training.active_run import ActiveRun
from satlab.training.figures import READ_EVERY

GATE_TOKENS = 512


def measures_gates(step: int) -> bool:
    """Whether the gates are measured at this step. That is quick, and the step is read anyway."""
    return step == 1 or step % READ_EVERY == 0


class Validation:
    def __init__(self, run: ActiveRun[RunPlan]) -> None:
        self._run, steps = run, run.plan.steps
        self._gate_watch = GateWatch(steps, warmup_steps(run.plan.config.schedule, steps))

    def measure(self, model: LanguageModel, step: int, validate: bool) -> Record:
        run = self._run
        measure = self._on_task if run.is_on_task else self._on_text
        model.eval()
        # Eager, so that hooks fire, other shapes cause no recompilation, and `eval` agrees.
        with (
            torch.compiler.set_stance("force_eager"),
            hardware.autocast(run.world.device, run.settings.precision),
            sdpa_kernel(WITHOUT_CUDNN),
        ):
            found, sample = measure(model, step, validate)
            if isinstance(model, Transformer):
                found |= gate_statistics(model, sample)
        if step == run.plan.steps:
            run.audit_trained(model, run.record)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # which a backward pass does otherwise
        model.train()
        self._gate_watch.check(step, found)
        return found

    def _on_text(self, model: LanguageModel, step: int, validate: bool) -> tuple[Record, Batch]:
        """Returns the figures, and a small batch on which to measure the gates."""
        run, config, found = self._run, self._run.plan.config, {}
        corpus, seq_len, micro = run.data, config.seq_len, run.settings.layout.micro
        mask_at = corpus.tokenizer.separator if config.mask_documents else None
        if validate:
            result = validation_loss(model, corpus, seq_len, micro, mask_at, run.world)
            found = result.metrics()
            if step == run.plan.steps and math.isfinite(result.loss):
                assert isinstance(run.record, RunRecord)
                run.record.val_stretches = result.stretches
        main = max(corpus.val_sources, key=lambda source: source.weight)
        batches = validation_batches(main.val, seq_len, max(1, GATE_TOKENS // seq_len), mask_at)
        return found, next(batches)

    def _on_task(self, model: LanguageModel, step: int, validate: bool) -> tuple[Record, Batch]:
        run, config, found = self._run, self._run.plan.config, {}
        rows, tokens = run.data.validation, run.settings.layout.micro * config.seq_len
        if validate:
            found["val_loss"], found["val_accuracy"] = task_scores(model, rows, tokens, run.world)
        if validate and step == run.plan.steps:
            _, found["test_accuracy"] = task_scores(model, run.data.test, tokens, run.world)
        few = slice(max(1, GATE_TOKENS // config.context))
        return found, Batch(rows.inputs[few], rows.targets[few], None)
