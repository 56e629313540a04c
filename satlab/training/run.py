"""Start, resume or skip a task's run, as one of its ranks."""

from contextlib import ExitStack
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from satlab.errors import SatlabError
from satlab.log import log
from satlab.runs.provenance import current_code
from satlab.runs.record import BaseRecord, Status
from satlab.runs.task import Task

if TYPE_CHECKING:
    from satlab.runtime.world import World


def skip_if_done(task: Task) -> Status | None:
    earlier = None if task.plan.config.fresh else task.record()
    if not earlier or not earlier.is_done:
        return None
    _note_label(task, earlier)
    log.info(f"Skipping {task.folder().path}. {earlier.outcome()}\n{_since(earlier)}")
    return earlier.status


def set_aside_if_asked(task: Task) -> None:
    """Only the holder of the claim may call this."""
    if task.plan.config.fresh and (folder := task.folder()).path.exists():
        log.info(f"Moved the earlier run to {folder.set_aside()}.")


def set_aside_all(tasks: list[Task]) -> list[Task]:
    """Call it before the first job, or a sweep that is cut short would leave old runs as new."""
    for task in tasks:
        if task.plan.config.fresh:
            with task.claim():
                set_aside_if_asked(task)
    return [task.without_fresh() for task in tasks]


def train_run(task: Task, world: "World") -> Status:
    own, held = (task.arm_hash, task.seed), None
    if world.from_leader(lambda: own) != own:
        raise SatlabError(
            "The ranks were given different runs. Give every node the same command, Python and "
            "data. For one run on each task, use a sweep with hydra/launcher=slurm."
        )
    with ExitStack() as stack:
        if world.is_leader:
            held = stack.enter_context(task.claim())
            set_aside_if_asked(task)
        if done := world.from_leader(lambda: skip_if_done(task)):
            return done
        if world.is_leader and (earlier := task.record()):
            _note_label(task, earlier)
            log.info(f"Resuming {task.folder().path}.\n{_since(earlier)}")
        if world.device.type == "cpu":
            _say_why_on_cpu(world)
        record: BaseRecord = resolve_name(task.ENTRY)(task, world, held)
    log.info(f"{record.outcome()} See {task.folder().path}")
    return record.status


def _say_why_on_cpu(world: "World") -> None:
    """Say that the run is on CPUs, where the user may well expect GPUs."""
    from satlab.runtime import gpus  # loads torch

    if gpus.has_idle_gpus():
        log.warning(
            f"WARNING: this trains on the CPU. The machine has GPUs, and {gpus.why_unusable()}"
        )
    elif world.size > 1:
        log.info(f"Note: no GPU is visible, so the {world.size} ranks are CPU processes.")


def _note_label(task: Task, earlier: BaseRecord) -> None:
    if earlier.arm != task.plan.config.label:
        log.info(f"This run exists as {earlier.arm}, and keeps that label.")


def _since(record: BaseRecord) -> str:
    same = record.code.source_sha256 == current_code(record.command).source_sha256
    change = "has not changed" if same else "has changed"
    return (
        f"satlab's training code {change} since it started. "
        "Add fresh=true to set it aside and start again."
    )
