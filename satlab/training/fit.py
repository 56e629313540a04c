"""Train a run from its newest checkpoint until it ends, and record how it ended."""

from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.nn.attention import sdpa_kernel

from satlab.errors import SatlabError, summarise
from satlab.log import log
from satlab.model.draws import global_seed
from satlab.model.softmax import WITHOUT_CUDNN
from satlab.runs.claims import LostClaim
from satlab.runs.folder import REMEDY
from satlab.runtime import hardware
from satlab.runtime.checkpoints import Checkpoint, load_latest
from satlab.runtime.signals import is_caused_by_stop, stop
from satlab.training.active_run import ActiveRun
from satlab.training.lightning_trainer import trainer_for
from satlab.training.module import TrainingModule

WITHOUT_COMPILING = (
    "The run resumes with trainer.compile=false or, if FlexAttention is at fault, with "
    "trainer.kernels=torch. Neither changes a result."
)


def fit(run: ActiveRun, module_type: type[TrainingModule]) -> None:
    """Afterwards, `run.record` and run.json say how far it came."""
    world = run.world
    # Training seeds the generators at every step, and the caller gets its own states back.
    with stop.deferred(), global_seed(run.plan.config.seed, world.device):
        module = _restore(run, module_type)
        if world.watchdog:
            world.watchdog.on_fault = lambda fault: _mark_failed(run, fault)
        try:
            module.step_log.open()
            if module.step == run.plan.steps:
                _finish_from_metrics(run)
            else:
                _train(run, module)
        except (KeyboardInterrupt, SystemExit):  # Lightning turns the first into the second
            _mark_interrupted(run)
            raise KeyboardInterrupt from None
        except Exception as error:
            cause = _as_memory_fault(run, error) or error
            if is_caused_by_stop(cause):
                _mark_interrupted(run)
            if isinstance(cause, TorchDynamoException):
                cause.add_note(WITHOUT_COMPILING)
            fault = world.watchdog.announce(cause)[0] if world.watchdog else summarise(cause)
            _mark_failed(run, fault)
            module.saver.salvage()
            raise cause from cause.__cause__
        finally:
            module.saver.close()
            module.step_log.close()


def _restore(run: ActiveRun, module_type: type[TrainingModule]) -> TrainingModule:
    path, record = run.world.from_leader(lambda: _rewind(run)), run.record
    module = module_type(run, Checkpoint(path) if path else None)
    record.status, record.reason = "running", None
    record.step, record.tokens = module.step, module.tokens
    record.checkpoint_step = module.step  # a kill can come between a checkpoint and its record
    run.save_record()
    log.info(f"{f'From step {module.step} on' if module.step else 'On'} {run.settings}.")
    return module


def _rewind(run: ActiveRun) -> Path | None:
    """Find the checkpoint to go on from, and drop the metrics after it."""
    checkpoint = load_latest(run.folder.checkpoints)
    if checkpoint:
        checkpoint.check_owner(run.folder, run.record)
    elif run.record.checkpoint_step:
        raise SatlabError(
            f"The checkpoint of step {run.record.checkpoint_step} is missing from "
            f"{run.folder.checkpoints}. {REMEDY}"
        )
    run.folder.metrics.rewind(checkpoint.step if checkpoint else 0)
    return checkpoint.path if checkpoint else None


def _train(run: ActiveRun, module: TrainingModule) -> None:
    if run.world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(run.world.device)
    else:
        hardware.keep_freed_memory()
    with (
        sdpa_kernel(WITHOUT_CUDNN) if run.settings.avoids_cudnn else nullcontext(),
        trainer_for(module) as trainer,
    ):
        trainer.fit(module, module.batches(range(module.step, run.plan.steps)))
    if run.record.status == "running":
        raise SatlabError(
            f"A callback stopped the run at step {module.step} of {run.plan.steps}. Every run "
            "must spend its whole budget, so remove that callback."
        )


def _finish_from_metrics(run: ActiveRun) -> None:
    """Finish a run that was killed between its last checkpoint and its last record."""
    records = run.world.from_leader(lambda: run.folder.metrics.read()[-1:])
    if not records or records[0]["step"] != run.plan.steps:
        raise SatlabError(
            f"{run.folder.metrics.path} lacks the last step. "
            "Delete the newest checkpoint to redo it."
        )
    run.record.finish(records[0])
    run.save_record()


def _mark_failed(run: ActiveRun, reason: str) -> None:
    """The watchdog exits after this, perhaps before the main thread has saved another status."""
    if run.record.status == "running":
        run.record.status, run.record.reason = "failed", reason
    with suppress(OSError, LostClaim):  # the disk may be full, and the first error says so
        run.save_record()


def _mark_interrupted(run: ActiveRun) -> None:
    if run.record.status == "running":
        run.record.status = "interrupted"
        run.save_record()


def _as_memory_fault(run: ActiveRun, error: Exception) -> SatlabError | None:
    cause = error.__cause__ or error  # in a plug-in's code, the error has become a message
    on_cpu = isinstance(cause, RuntimeError) and "DefaultCPUAllocator" in str(cause)
    if not on_cpu and not isinstance(cause, torch.OutOfMemoryError | MemoryError):
        return None
    micro = run.settings.layout.micro
    return SatlabError(f"Out of memory at batch.micro={micro}. {run.settings.memory_remedy}")
