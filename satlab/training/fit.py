"""Train a job from its newest checkpoint until it ends, and record how it ended."""

from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.nn.attention import sdpa_kernel

from satlab.errors import SatlabError, summarise
from satlab.model.softmax import WITHOUT_CUDNN
from satlab.runs.claims import LostClaim
from satlab.runs.folder import REMEDY
from satlab.runtime import hardware
from satlab.runtime.checkpoints import Checkpoint, load_latest
from satlab.runtime.signals import is_caused_by_stop, stop
from satlab.training.job import Job
from satlab.training.lightning_trainer import trainer_for
from satlab.training.saving import Saver
from satlab.training.supervisor import Supervisor
from satlab.training.trainee import Trainee
from satlab.training.wandb_log import WandbLog

WITHOUT_COMPILING = (
    "The run resumes with trainer.compile=false or, if FlexAttention is at fault, with "
    "trainer.kernels=torch. Neither changes a result."
)


def fit(job: Job, kind: type[Trainee]) -> None:
    """Afterwards, `job.record` and run.json say how far it came."""
    record, world, mirror = job.record, job.world, None
    with stop.deferred():
        module, progress = _restore(job, kind)
        saver = Saver(job, module.pinned_step)
        if world.watchdog:
            world.watchdog.on_fault = lambda fault: _mark_failed(job, fault)
        try:
            if job.plan.config.logger.name == "wandb" and world.place.is_leader:
                mirror = WandbLog(job.folder, job.plan.config, record)
                mirror.begin_training()
            if module.step == job.plan.steps:
                _finish_from_metrics(job)
            else:
                _train(job, module, Supervisor(job, module, progress, saver, mirror))
        except (KeyboardInterrupt, SystemExit):  # Lightning turns the first into the second
            if record.status == "running":
                record.status = "interrupted"
                job.save_record()
            raise KeyboardInterrupt from None
        except Exception as error:
            cause = _as_memory_fault(module, error) or error
            if is_caused_by_stop(cause) and record.status == "running":
                record.status = "interrupted"
                job.save_record()
            if isinstance(cause, TorchDynamoException):
                cause.add_note(WITHOUT_COMPILING)
            fault = world.watchdog.announce(cause)[0] if world.watchdog else summarise(cause)
            _mark_failed(job, fault)
            saver.salvage()
            raise cause from cause.__cause__
        finally:
            saver.close()
            if mirror:
                mirror.finish(record.status)


def _restore(job: Job, kind: type[Trainee]) -> tuple[Trainee, dict[str, object]]:
    path, record = job.world.from_leader(lambda: _rewind(job)), job.record
    checkpoint = Checkpoint(path) if path else None
    module = kind(job, checkpoint)
    record.status, record.reason = "running", None
    record.step, record.tokens = module.step, module.tokens
    record.checkpoint_step = module.step  # a kill can come between a checkpoint and its record
    job.save_record()
    print(f"{f'From step {module.step} on' if module.step else 'On'} {job.settings}.", flush=True)
    return module, checkpoint.facts["progress"] if checkpoint else {}


def _rewind(job: Job) -> Path | None:
    """Find the checkpoint to go on from, and drop the metrics after it."""
    checkpoint = load_latest(job.folder.checkpoints)
    if checkpoint:
        checkpoint.check_owner(job.folder, job.record)
    elif job.record.checkpoint_step:
        raise SatlabError(
            f"The checkpoint of step {job.record.checkpoint_step} is missing from "
            f"{job.folder.checkpoints}. {REMEDY}"
        )
    job.folder.metrics.rewind(checkpoint.step if checkpoint else 0)
    return checkpoint.path if checkpoint else None


def _train(job: Job, module: Trainee, supervisor: Supervisor) -> None:
    if job.world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(job.world.device)
    else:
        hardware.keep_freed_memory()
    with (
        sdpa_kernel(WITHOUT_CUDNN) if module.avoids_cudnn else nullcontext(),
        trainer_for(module, supervisor) as trainer,
    ):
        trainer.fit(module, module.passes(range(module.step, job.plan.steps)))


def _finish_from_metrics(job: Job) -> None:
    """For a run that was killed between its last checkpoint and its last record."""
    records = job.world.from_leader(lambda: job.folder.metrics.read()[-1:])
    if not records or records[0]["step"] != job.plan.steps:
        raise SatlabError(
            f"{job.folder.metrics.path} lacks the last step. "
            "Delete the newest checkpoint to redo it."
        )
    job.record.finish(records[0])
    job.save_record()


def _mark_failed(job: Job, reason: str) -> None:
    if job.record.status == "running":
        job.record.status, job.record.reason = "failed", reason
        with suppress(OSError, LostClaim):  # the disk may be full, and the first error says so
            job.save_record()


def _as_memory_fault(module: Trainee, error: Exception) -> SatlabError | None:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    if not on_cpu and not isinstance(error, torch.OutOfMemoryError | MemoryError):
        return None
    micro = module.job.settings.layout.micro
    return SatlabError(f"Out of memory at batch.micro={micro}. {module.memory_remedy()}")
