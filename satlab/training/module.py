"""One training step, from top to bottom.

Every rank runs this code. The ranks share their figures at each reading, and so all of them take
the same decisions.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from satlab.model import Objective
from satlab.model.draws import global_seed, named_seed, seed_generators
from satlab.model.loss import summed_loss
from satlab.model.reports import Reports
from satlab.model.step_reports import StepReports
from satlab.runs.metrics import Record
from satlab.runtime import hardware
from satlab.runtime.checkpoints import Checkpoint, Content
from satlab.spec.schedules import schedule_function
from satlab.training import callbacks, objectives
from satlab.training.active_run import ActiveRun
from satlab.training.building import build_model
from satlab.training.continuing import load_source
from satlab.training.divergence import DivergenceWatch
from satlab.training.figures import FigureReader, Figures
from satlab.training.idle_parameters import IdleParameters
from satlab.training.micro_batches import StepBatch, StepBatches
from satlab.training.optimizer_state import load_optimizer, optimizer_state
from satlab.training.optimizers import (
    at_evaluation_weights,
    build_optimizer,
    clip_gradients,
    fill_missing_gradients,
    has_evaluation_weights,
    set_rate,
)
from satlab.training.plugin_state import PluginState
from satlab.training.saving import Saver
from satlab.training.sharding import averaging_gradients
from satlab.training.speed import SpeedMeter
from satlab.training.step_log import StepLog
from satlab.training.validation import Validation, measures_gates
from satlab.training.weights import load_tensor, own_share, own_weights


class TrainingModule(LightningModule):
    """Trains a language model.

    To train another kind of model, override `accumulate_gradients` and the methods under "What is
    learnt".
    """

    metrics: Record  # of the last step that was read

    def __init__(self, run: ActiveRun[Any], checkpoint: Checkpoint | None) -> None:
        super().__init__()
        self.automatic_optimization = False  # so that one batch is one optimiser step
        self.run, self.plan, self.config = run, run.plan, run.plan.config
        self.checkpoint, self.step = checkpoint, checkpoint.step if checkpoint else 0
        progress = checkpoint.metadata["progress"] if checkpoint else {}
        self.divergence = DivergenceWatch(**progress.get("divergence", {}))
        self.speed = SpeedMeter(run, progress.get("train_seconds", 0.0))
        self.step_log, self.saver = StepLog(run), Saver(run)
        self.objective: Objective | None = None
        self.idle_parameters: IdleParameters | None = None
        self.part_reports = StepReports(0)
        self.states: dict[str, PluginState] = {}  # of the model and the objective
        self.reader = FigureReader(run.world, self.speed, self.saver)
        self.first_step = self.step + 1

    # The step

    def training_step(self, batch: StepBatch) -> Tensor:
        self.step += 1
        losses = self.accumulate_gradients(batch)
        callbacks.notify(self, "on_before_optimizer_step", self.optimizer)
        grad_norm = clip_gradients(self.parameters(), self.config.optim.clip)
        set_rate(self.optimizer, self.rate_factor())
        self.seed_plugins(f"{self.step}/update")
        self.optimizer.step()
        self.zero_grad()  # Lightning would keep the gradients through the next forward pass.
        from_parts = self.part_reports.finish(self.model, self.run.world.size)
        common = {"lr": self.optimizer.param_groups[0]["lr"], "grad_norm": grad_norm} | from_parts
        self.reader.unread.append(Figures(losses, common, self.step, self.tokens))
        if not (self.reader.is_due(self.step) or self.validates or self.reads_every_step):
            return losses["train_loss"]
        self.reader.read(self.step)
        self.metrics = self.reader.records[-1]
        callbacks.share_metrics(self, self.metrics)
        return torch.tensor(self.metrics["train_loss"])

    def accumulate_gradients(self, batch: StepBatch) -> dict[str, Tensor]:
        """Run this rank's micro-batches forward and backward. Returns its share of each loss."""
        model, settings, world = self.model, self.run.settings, self.run.world
        self.seed_plugins(f"{self.step}/targets/{world.rank}")
        extra = objectives.for_step(self.objective, batch, self.step, self.plan, world)
        fused = settings.compile and world.device.type != "cpu"  # a CPU is quicker without
        z_loss, cap = self.config.z_loss, model.spec.logit_cap
        reported = torch.zeros((), device=world.device)
        self.part_reports = StepReports(batch.scored_tokens)
        for number, micro in enumerate(batch.micro_batches):
            reports, position = Reports(), world.rank * len(batch.micro_batches) + number
            self.seed_plugins(f"{self.step - 1}/{position}")
            with averaging_gradients(self, enabled=micro is batch.micro_batches[-1]):
                with hardware.autocast(world.device, settings.precision):
                    hidden = model.hidden_states(
                        micro.inputs, documents=micro.documents, reports=reports
                    )
                    sums = summed_loss(hidden, model.head, micro.targets, z_loss, fused, cap)
                    # Every token of the step weighs the same, whatever its micro-batch or rank.
                    loss = sums.objective / batch.scored_tokens
                    if extra:
                        loss = extra.add_to(loss, model, hidden, micro, number)
                    loss = self.part_reports.add(loss, reports, micro.targets)
                self.manual_backward(loss * world.size)  # the ranks' gradients are averaged
            reported += sums.cross_entropy / batch.scored_tokens
        if model.spec.whole:  # FSDP gives zeros to an expert without tokens, so every layout does.
            fill_missing_gradients(model.parameters())
        if self.idle_parameters:
            self.idle_parameters.drop_gradients(world)
        if extra:
            return {"train_loss": reported, "objective_loss": extra.reported}
        return {"train_loss": reported}

    @property
    def reads_every_step(self) -> bool:
        """A callback gets each step's figures. A plug-in may fail on a diverged run's weights."""
        return self.run.settings.has_plugins or bool(callbacks.watching(self))

    # After the step

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Check, validate, log, save and stop, in that order. The callbacks have had their turn."""
        if self.reader.unread:
            return
        diverged = self.check_steps()
        if self.step <= self.first_step + 1:  # What cannot be saved is best refused at once.
            for state in self.states.values():
                state.learnt()
        self.validate_and_log(has_diverged=bool(diverged))
        if self.is_last_step and not diverged:
            diverged = self.divergence.check_final(self.metrics["val_loss"], self.run.is_on_task)
        self.save_and_stop(diverged)
        self.speed.begin_step()

    def check_steps(self) -> str | None:
        """Log the earlier of the steps that were read. If one has diverged, the run ends there."""
        for record in self.reader.records:
            loss, grad_norm = record["train_loss"], record["grad_norm"]
            if diverged := self.divergence.check_step(loss, grad_norm, self.guess_loss):
                self.step, self.metrics = record["step"], record
                return diverged
            if record is not self.metrics:
                self.step_log.add(record, record["step"] % self.config.log_every == 0)
        return None

    def validate_and_log(self, has_diverged: bool) -> None:
        step, validate = self.step, self.validates and not has_diverged
        is_logged = validate or has_diverged or step == 1 or step % self.config.log_every == 0
        if validate or (is_logged and measures_gates(step)):
            with self.for_evaluation(), callbacks.around_validation(self, enabled=validate):
                self.metrics |= self.evaluate(validate)
                callbacks.share_metrics(self, self.metrics)
        self.step_log.add(self.metrics, is_logged)

    def log(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        """Add a callback's metric to this step's record."""
        self.step_log.note(name, callbacks.as_number(self, value, options))

    @contextmanager
    def for_evaluation(self) -> Iterator[None]:
        """Within it the model is the one that `eval` would load. It leaves no trace in training."""
        with ExitStack() as stack:
            stack.enter_context(self.own_draws(f"{self.step}/evaluation"))
            stack.enter_context(at_evaluation_weights(self.optimizer))
            for state in self.states.values():
                stack.enter_context(state.as_saved())
            yield

    def save_and_stop(self, diverged: str | None) -> None:
        """Save a checkpoint if one is due, and end the run if this step was its last."""
        run, step = self.run, self.step
        run.record.step, run.record.tokens = step, self.metrics["tokens"]
        if not self.reader.is_saving:
            self.saver.advance()
        if diverged:
            self.saver.finish()
            run.record.status, run.record.reason = "diverged", f"At step {step}, {diverged}."
        elif self.is_last_step:
            run.record.pace = self.speed.pace(self.reads_every_step)
            self.save(in_background=False)
            run.record.finish(self.metrics)
        elif self.reader.is_stopping:
            self.save(in_background=False)
            run.record.status = "interrupted"
        elif self.reader.save_is_due:
            self.save(in_background=True)
        if run.record.status != "running":
            run.save_record()
            self.trainer.should_stop = True

    def save(self, in_background: bool) -> None:
        record, is_leader = self.run.record, self.run.world.is_leader
        progress = {"divergence": asdict(self.divergence), "train_seconds": self.speed.seconds}
        content = {
            "step": self.step,
            "arm_hash": record.arm_hash,
            "seed": record.seed,
            "progress": progress,
            "optimizer": {},
        }
        if has_evaluation_weights(self.optimizer):
            with self.own_draws(f"{self.step}/evaluation"), at_evaluation_weights(self.optimizer):
                content |= tree_map_only(Tensor, torch.clone, self.checkpoint_content())
            content["training_weights"] = own_share(self.named_weights(), is_leader)
        else:
            content |= self.checkpoint_content()
        if not self.is_last_step or self.run.settings.keeps_final_optimizer:
            content |= optimizer_state(self.optimizer, self.named_weights(), is_leader)
        self.saver.begin(content, in_background)

    @property
    def is_last_step(self) -> bool:
        return self.step == self.plan.steps

    @property
    def validates(self) -> bool:
        return self.is_last_step or self.step % self.run.settings.val_every == 0

    # Random draws

    def seed_plugins(self, moment: str) -> None:
        """Seed the generators for this moment, so that a resumed run's plug-ins draw the same."""
        if self.run.settings.has_plugins:
            seed_generators(named_seed(self.config.seed, moment))

    def own_draws(self, moment: str) -> AbstractContextManager[None]:
        """Within it all ranks draw alike, and no later draw depends on what they have drawn."""
        return global_seed(named_seed(self.config.seed, moment), self.run.world.device)

    # What is learnt

    def configure_model(self) -> None:
        self.model = build_model(self.run, self.checkpoint)
        spec, strategy = self.model.spec, self.run.settings.layout.strategy
        if strategy == "fsdp" and spec.plugins and not spec.whole:
            self.idle_parameters = IdleParameters(self.model)
        self.objective = objectives.build_objective(self.run, self.model)
        self.states = {"model": PluginState(self.model, "model", self.run.world)}
        if self.objective:
            self.states["objective"] = PluginState(self.objective, "objective", self.run.world)
        if self.checkpoint:
            for state in self.states.values():
                state.load(self.checkpoint)
        elif self.config.source_run:  # only now, so that what its plug-ins learnt is saved again
            load_source(self.model, self.config)
        self.validation = Validation(self.run)

    def build_optimizer(self) -> Optimizer:
        settings, plugin = self.run.settings, self.plan.plugins.get("optim")
        ranks, optim = settings.layout.ranks, self.config.optim
        falls = self.config.param.decay == "falling"
        return build_optimizer(
            self.model, optim, settings.precision, ranks, plugin, self.objective, falls
        )

    def batches(self, steps: range) -> Iterable[Any]:
        return StepBatches.of(self.run, steps)

    def rate_factor(self) -> float:
        """The share of the peak learning rate at this step."""
        schedule = schedule_function(self.config.schedule, self.plan.plugins.get("schedule"))
        if "schedule" not in self.plan.plugins:
            return schedule(self.step, self.plan.steps)
        with self.own_draws(f"{self.step}/rate"):
            return schedule(self.step, self.plan.steps)

    def evaluate(self, validate: bool) -> Record:
        """The figures that are logged beside the step's own, with `val_loss` if it validates."""
        return self.validation.measure(self.model, self.step, validate)

    def checkpoint_content(self) -> Content:
        """What a checkpoint holds beside the progress and the optimiser."""
        is_leader = self.run.world.is_leader
        content = {"spec": self.model.spec.to_dict(), **callbacks.states(self)}
        content["model"] = own_weights(self.model, is_leader)
        if self.objective:
            content["objective"] = own_weights(self.objective, is_leader)
        learnt = {part: state.by_rank() for part, state in self.states.items()}
        if is_leader and any(state for by_rank in learnt.values() for state in by_rank):
            content["state"] = learnt
        return content

    @property
    def tokens(self) -> int:
        """The number of tokens trained on so far."""
        return self.step * self.config.batch.tokens

    @property
    def guess_loss(self) -> float:
        """The loss of a model that has learnt nothing."""
        return math.log(self.plan.model.vocab_size)

    # Setting up and clearing away

    def named_weights(self) -> dict[str, Tensor]:
        return {name.removeprefix("model."): weight for name, weight in self.named_parameters()}

    def configure_optimizers(self) -> Optimizer:
        with self.own_draws("optimizer"):
            self.optimizer = self.build_optimizer()
        if self.checkpoint:
            load_optimizer(self.optimizer, self.named_weights(), self.checkpoint.shards)
            if "training_weights" in self.checkpoint.metadata:
                for name, parameter in self.named_weights().items():
                    load_tensor(parameter, self.checkpoint, "training_weights", name)
            self.checkpoint = None  # which unmaps its files
        return self.optimizer

    def on_train_start(self) -> None:
        self.step_log.show_progress(self.step)
        self.speed.start(self.tokens)

    def on_train_end(self) -> None:
        """Lightning would now copy the weights and the optimiser to the host, on every rank."""
        for optimizer in self.trainer.optimizers:
            optimizer.state.clear()
        self.add_module("model", None)
        self.states, self.idle_parameters = {}, None
