"""`satlab train --dry-run`: list the jobs and their cost. Prepares and writes nothing."""

from collections import defaultdict

from tabulate import tabulate

from satlab.data.cache import corpus_folder
from satlab.data.manifest import Manifest
from satlab.errors import counted
from satlab.runs.record import BaseRecord
from satlab.runs.sweeps import Tuning
from satlab.runs.task import Task
from satlab.spec.plan import RunPlan
from satlab.sweep.device_hours import Pace, assumed_pace, explain, measured_pace
from satlab.sweep.tuning import References, Search, Tune, with_values
from satlab.training.extension import check_extension

HEADERS = ["arm", "seed", "nodes x devices", "steps", "tokens", "FLOPs", "device hours", "state"]


def dry_run(plans: list[RunPlan], tune: Tune | None, references: References) -> str:
    rows, total, left = [], [0, 0], [0, 0]
    hours_left: defaultdict[tuple[str, str], float] = defaultdict(float)
    jobs = _with_tuning(plans, tune, references) if tune else [(p, *_state(p)) for p in plans]
    for plan, state, steps_left in jobs:
        config, flops = plan.config, plan.counts.flops_per_token
        for sums, steps in ((total, plan.steps), (left, steps_left)):
            sums[0] += steps * config.batch.tokens
            sums[1] += steps * config.batch.tokens * flops
        devices = f"{config.trainer.num_nodes or 1} x {config.trainer.devices or 'auto'}"
        sizes = [f"{plan.steps:,}", f"{plan.tokens:,}", f"{plan.tokens * flops:.3g}"]
        pace = _pace(plan)
        if steps_left:
            hours_left[pace.device, explain(pace)] += pace.hours(steps_left * config.batch.tokens)
        hours = _figure(pace.hours(plan.tokens))
        rows.append([config.label, str(config.seed), devices, *sizes, hours, state])
    table = tabulate(
        rows, HEADERS, disable_numparse=True, colalign=("left", *["right"] * 6, "left")
    )
    estimates = "".join(
        f"Estimate: {_figure(hours)} device hours are left on the {device}, {basis}.\n"
        for (device, basis), hours in hours_left.items()
    )
    if tune and any(state == "after tuning" for _, state, _ in jobs):
        estimates += (
            "Tuning adds trials for each further key, and where a best value is at an edge.\n"
        )
    return (
        f"{table}\n\n{estimates}{counted(len(jobs), 'job')}: {total[0]:,} tokens, "
        f"{total[1]:.3g} FLOPs. Left to do: {left[0]:,} tokens, {left[1]:.3g} FLOPs."
    )


def _pace(plan: RunPlan) -> Pace:
    task = _task(plan)
    return (task and measured_pace(task.study, task.arm_hash)) or assumed_pace(plan)


def _figure(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def _with_tuning(
    plans: list[RunPlan], tune: Tune, references: References
) -> list[tuple[RunPlan, str, int]]:
    """The trials that are needed next, and then the runs. Later trials cannot be foreseen."""
    trials, runs, states = [], [], {}
    for plan in plans:
        if (arm := (plan.config.study, plan.config.label)) not in states:
            states[arm] = state = Search(plan, tune, _record, references).next()
            trials += state if isinstance(state, list) else []
        if isinstance(state := states[arm], Tuning):
            runs.append((plan, *_state(with_values(plan, state.values, references))))
        else:
            runs.append((plan, "after tuning", plan.steps))
    return [*((trial, *_state(trial)) for trial in trials), *runs]


def _task(plan: RunPlan) -> Task[RunPlan] | None:
    if not (folder := corpus_folder(plan.config)).exists():
        return None
    fingerprint = Manifest.read(folder).fingerprint(plan.config.data.weights, "train", "val")
    return Task(plan, folder, fingerprint)


def _record(plan: RunPlan) -> BaseRecord | None:
    return task.record() if (task := _task(plan)) else None


def _state(plan: RunPlan) -> tuple[str, int]:
    """The run's state in words, and the number of steps that are left."""
    if not (task := _task(plan)):
        return "data not prepared", plan.steps
    record = None if plan.config.fresh else task.record()
    if record is None and plan.config.extend:
        inherited = check_extension(task).step
        return f"new, from step {inherited:,}", plan.steps - inherited
    if record is None:
        return "new", plan.steps
    if record.is_done:
        return record.status, 0
    return f"saved at step {record.checkpoint_step:,}", plan.steps - record.checkpoint_step
