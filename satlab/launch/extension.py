"""Extend a warm-up, stable, decay run: a longer run that shares its steps up to the decay."""

import shutil
from dataclasses import replace

from satlab.errors import SatlabError
from satlab.runs.folder import RunFolder, open_run
from satlab.runs.job import Job
from satlab.runs.record import Parent, RunRecord
from satlab.spec.config import Schedule
from satlab.spec.plan import RunPlan
from satlab.spec.schedules import decay_start, warmup_steps


def extend_plan(plan: RunPlan) -> RunPlan:
    """The longer run keeps the shorter one's steps of warm-up, which are now a smaller share."""
    if not (config := plan.config).extend:
        return plan
    parent, schedule = _parent(plan)
    if plan.steps <= parent.steps:
        raise SatlabError(
            f"{config.extend} took {parent.steps:,} steps, or {parent.tokens:,} tokens. "
            "Give a larger budget.steps, budget.tokens or budget.flops."
        )
    if config.schedule.name != "wsd" or config.schedule.warmup != schedule.warmup:
        raise SatlabError("An extension keeps its warm-up. Change only schedule.decay or .floor.")
    warmup = warmup_steps(schedule, parent.steps) / plan.steps
    longer = config.schedule.model_copy(update={"warmup": warmup})
    if decay_start(longer, plan.steps) < (start := decay_start(schedule, parent.steps)):
        raise SatlabError(
            f"schedule.decay={longer.decay} would begin before step {start}, from which the run "
            "is extended. Lower it."
        )
    label = config.label
    if label == parent.arm:
        label = f"{label.partition(',budget.steps=')[0]},budget.steps={plan.steps}"
    return replace(plan, config=config.model_copy(update={"schedule": longer, "arm": label}))


def check_extension(job: Job[RunPlan]) -> Parent:
    parent, schedule = _parent(job.plan)
    if changed := [key for key in job.differences(parent) if key not in ("steps", "schedule")]:
        raise SatlabError(
            f"An extension changes only the budget and the decay. This differs from "
            f"{job.plan.config.extend} in: {', '.join(changed)}."
        )
    return Parent(arm_hash=parent.arm_hash, step=decay_start(schedule, parent.steps))


def inherit(job: Job[RunPlan], folder: RunFolder, record: RunRecord) -> None:
    """Begin a new run with its parent's checkpoint and metrics."""
    from satlab.checks.objective import check_shared_steps  # these load torch
    from satlab.runtime.checkpoints import load_step

    source, start = open_run(str(job.plan.config.extend)), check_extension(job)
    parent = source.read_record()
    if "objective" in job.plan.plugins:
        check_shared_steps(job.plan, parent.steps, start.step)
    if (checkpoint := load_step(source.checkpoints, start.step)) is None:
        raise SatlabError(
            f"{source.path} has no intact checkpoint of step {start.step}, where its decay began. "
            "Finish that run first, or restore the checkpoint."
        )
    checkpoint.check_owner(source, parent)
    folder.checkpoints.mkdir()
    copy = shutil.copytree if checkpoint.path.is_dir() else shutil.copyfile
    copy(checkpoint.path, folder.checkpoints / checkpoint.path.name)
    shutil.copyfile(source.metrics.path, folder.metrics.path)
    folder.metrics.rewind(start.step)
    # The checkpoint may itself have been inherited.
    record.extended_from = start.model_copy(update={"arm_hash": checkpoint.metadata["arm_hash"]})
    record.checkpoint_step = start.step
    record.code, record.resumed_with = parent.code, parent.resumed_with
    record.kernels, record.plugin_libraries = parent.kernels, parent.plugin_libraries


def _parent(plan: RunPlan) -> tuple[RunRecord, Schedule]:
    parent = open_run(str(plan.config.extend)).read_record()
    if (name := parent.definition["schedule"]["name"]) != "wsd":
        raise SatlabError(
            f"{plan.config.extend} has a {name} schedule, whose every step depends on the "
            "budget. Only a run with schedule=wsd can be extended."
        )
    return parent, Schedule.model_validate(parent.definition["schedule"])
