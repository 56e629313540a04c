"""What happens after each optimiser step: measure, validate, log, save, and stop if need be."""

import time
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from satlab.runs.metrics import Record
from satlab.runtime import hardware
from satlab.runtime.signals import stop
from satlab.spec.memory import GB
from satlab.training.divergence import DivergenceWatch
from satlab.training.job import Job
from satlab.training.peak_flops import peak_flops
from satlab.training.progress import Progress
from satlab.training.saving import Saver
from satlab.training.state import own_state
from satlab.training.trainee import StepResult, Trainee
from satlab.training.wandb_log import WandbLog


class Supervisor(Callback):
    """One callback, because the order matters: a step is logged before it is saved.

    Every rank runs it, and decides from the figures that `measure` has shared, so all act alike.
    """

    def __init__(
        self,
        job: Job,
        module: Trainee,
        progress_so_far: dict[str, Any],
        saver: Saver,
        mirror: WandbLog | None,
    ) -> None:
        self.job, self.module, self.saver, self.mirror = job, module, saver, mirror
        self.watch = DivergenceWatch(**progress_so_far.get("divergence", {}))
        self.train_seconds: float = progress_so_far.get("train_seconds", 0.0)
        self.peak_flops = peak_flops(job.world.device, job.settings.precision)
        self.tokens_at_start = self.tokens_before = module.tokens
        self.progress: Progress | None = None

    def on_train_start(self, *_: Any) -> None:
        self.progress = Progress(self.module.step, self.job.plan.steps)
        self.began = self.step_began = self.last_saved = time.monotonic()

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.progress:
            self.progress.close()
        # Lightning would now copy all of this to the host's memory, on every rank.
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
        self.module.add_module("model", None)

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.on_train_end(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.module.result is None or self.progress is None:
            return
        plan, run, step = self.job.plan, self.job.record, self.module.step
        record, last = self.measure(self.module.result), step == plan.steps
        reason = self.watch.check_step(
            record["train_loss"], record["grad_norm"], self.module.guess_loss
        )
        validate = not reason and (last or step % self.job.settings.val_every == 0)
        if validate or reason or step == 1 or step % plan.config.log_every == 0:
            record |= self.module.probe(validate)
            self.publish(record)
        self.progress.update(record)
        if last and not reason:
            reason = self.watch.check_final(record["val_loss"])

        run.step, run.tokens = step, record["tokens"]
        if not self.is_saving:
            self.saver.advance()
        if not reason and (last or self.is_stopping or self.checkpoint_is_due(step)):
            self.save(trainer)
        if reason:
            self.saver.finish()
            run.status, run.reason = "diverged", f"At step {step}, {reason}."
        elif last:
            run.finish(record)
        elif self.is_stopping:
            run.status = "interrupted"
        if run.status != "running":
            self.job.save_record()
            trainer.should_stop = True
        self.step_began = time.monotonic()

    def measure(self, result: StepResult) -> Record:
        world = self.job.world
        losses, norms, peaks, signals, unsaved, saving = world.gather(
            *torch.stack((result.loss, result.grad_norm)).tolist(),
            hardware.peak_memory(world.device),
            stop.signal,
            time.monotonic() - self.last_saved,
            self.saver.is_busy(),
        )
        now = time.monotonic()  # after the lines above have waited for the GPU
        seconds = now - self.step_began
        self.is_stopping, self.is_saving = any(signals), any(saving)
        self.unsaved_seconds = unsaved[0]
        stop.signal = stop.signal or int(max(signals))
        self.train_seconds += seconds
        tokens = self.module.tokens
        speed, self.tokens_before = (tokens - self.tokens_before) / seconds, tokens
        overall_speed = (tokens - self.tokens_at_start) / (now - self.began)
        record = {
            "step": result.step,
            "tokens": tokens,
            "train_loss": sum(losses),
            "lr": result.lr,
            "grad_norm": norms[0],
            "tokens_per_second": speed,
            "end_to_end_tokens_per_second": overall_speed,
            "train_seconds": self.train_seconds,
            "peak_memory_gb": max(peaks) / GB,
        }
        if flops := self.module.flops_per_token:
            # A float, since W&B and many JSON readers hold integers only up to 2**63.
            record["flops"] = float(tokens * flops)
            if self.peak_flops:
                record["mfu"] = speed * flops / self.peak_flops / len(losses)
                record["end_to_end_mfu"] = record["mfu"] * overall_speed / speed
        return record

    def publish(self, record: Record) -> None:
        if self.job.claim:
            self.job.claim.check()
            self.job.folder.metrics.append(record)
        if self.mirror:
            self.mirror.log(record)

    def checkpoint_is_due(self, step: int) -> bool:
        every = self.job.plan.config.checkpoint
        by_step = every.every_steps is not None and step % every.every_steps == 0
        by_time = every.every_minutes and self.unsaved_seconds >= 60 * every.every_minutes
        return by_step or bool(by_time) or step == self.module.pinned_step

    def save(self, trainer: Trainer) -> None:
        job, module, step = self.job, self.module, self.module.step
        goes_on = step < job.plan.steps or module.can_be_extended
        optimizer = trainer.optimizers[0] if goes_on else None
        content = {
            "step": step,
            "arm_hash": job.record.arm_hash,
            "seed": job.record.seed,
            "progress": {"divergence": asdict(self.watch), "train_seconds": self.train_seconds},
            **module.own_facts(),
            **own_state(module.model, optimizer, job.world.place.is_leader),
        }
        if job.claim:
            job.claim.check()
        self.saver.begin(content, in_background=step < job.plan.steps and not self.is_stopping)
        self.last_saved = time.monotonic()
