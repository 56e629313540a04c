"""`satlab train --dry-run`: list the jobs and their cost. Prepares and writes nothing."""

from collections import defaultdict
from pathlib import Path

from tabulate import tabulate

from satlab.config.compose import Composer
from satlab.data.cache import corpus_folder
from satlab.data.manifest import Manifest
from satlab.errors import counted
from satlab.runs.record import BaseRecord
from satlab.runs.sweeps import Tuning
from satlab.runs.task import Task
from satlab.spec.plan import RunPlan
from satlab.sweep.branches import inherited_steps
from satlab.sweep.carrying import family_of
from satlab.sweep.device_hours import Pace, assumed_pace, explain, measured_pace
from satlab.sweep.jobs import Jobs, tuned_arms
from satlab.sweep.stored_runs import data_of_study
from satlab.sweep.tuning import References, Search, Tune, with_values
from satlab.training.extension import check_extension

HEADERS = ["arm", "seed", "nodes x devices", "steps", "tokens", "FLOPs", "device hours", "state"]
# Finding a corpus hashes its files, so one dry run does that once for all its jobs.
_corpora: dict[str, tuple[Path, str] | None] = {}


def dry_run(planned: Jobs[RunPlan], plans: list[RunPlan], composer: Composer) -> str:
    """`plans` are those of the jobs, after any `extend`."""
    _corpora.clear()
    tune = planned.sweep.tune if planned.sweep else None
    rows, total, left = [], [0, 0], [0, 0]
    hours_left: defaultdict[tuple[str, str], float] = defaultdict(float)
    if tune:
        jobs = _with_tuning(planned, plans, tune, composer.reference)
    else:
        jobs = [(plan, *_state(plan)) for plan in plans]
    inherited = inherited_steps(plans) if planned.has_branches else []
    inherited = [0] * (len(jobs) - len(inherited)) + inherited  # The trials come first.
    for (plan, state, all_left), shared in zip(jobs, inherited, strict=True):
        own_steps = plan.steps - shared
        steps_left, branch = min(all_left, own_steps), f", from step {shared:,}" if shared else ""
        config, flops = plan.config, plan.flops_per_token
        for sums, steps in ((total, own_steps), (left, steps_left)):
            sums[0] += steps * config.batch.tokens
            sums[1] += steps * config.batch.tokens * flops
        devices = f"{config.trainer.num_nodes or 1} x {config.trainer.devices or 'auto'}"
        sizes = [
            f"{plan.steps:,}",
            f"{plan.tokens:,}",
            f"{own_steps * config.batch.tokens * flops:.3g}",
        ]
        pace = _pace(plan)
        if steps_left:
            hours_left[pace.device, explain(pace)] += pace.hours(steps_left * config.batch.tokens)
        hours = _figure(pace.hours(own_steps * config.batch.tokens))
        rows.append([config.label, str(config.seed), devices, *sizes, hours, state + branch])
    table = tabulate(
        rows, HEADERS, disable_numparse=True, colalign=("left", *["right"] * 6, "left")
    )
    estimates = "".join(
        f"Estimate: the jobs left need {_figure(hours)} device hours on the {device}, {basis}.\n"
        for (device, basis), hours in hours_left.items()
    )
    if tune and any(state == "after tuning" for _, state, _ in jobs):
        estimates += (
            "Tuning adds trials for each further key, and where a best value is at an edge.\n"
        )
    if planned.sweep and (size := planned.sweep.forecast):
        share = total[1] / _flops_at_size(planned, composer, size)
        estimates += f"This costs {share:.2%} of training the same arms and seeds at {size}.\n"
    return (
        f"{table}\n\n{estimates}{counted(len(jobs), 'job')}: {total[0]:,} tokens, "
        f"{total[1]:.3g} FLOPs. Left to do: {left[0]:,} tokens, {left[1]:.3g} FLOPs."
    )


def _flops_at_size(planned: Jobs[RunPlan], composer: Composer, name: str) -> float:
    """Each arm and seed counts once, at that size's default budget and with this context."""
    from satlab.sweep.targets import counts_at_size  # loads SciPy

    size = composer.size(name, "forecast")
    arms = {
        (family_of(job.plan.config.label, job.cell), job.plan.config.seed): job.plan.config
        for job in planned.asked
    }
    per_token = (counts_at_size(composer, config, size)[1] for config in arms.values())
    return size.preset.budget_tokens * sum(per_token)


def _pace(plan: RunPlan) -> Pace:
    task = _task(plan)
    return (task and measured_pace(task.study, task.arm_hash)) or assumed_pace(plan)


def _figure(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def _with_tuning(
    planned: Jobs[RunPlan], plans: list[RunPlan], tune: Tune, references: References
) -> list[tuple[RunPlan, str, int]]:
    """The trials that are needed next, and then the runs. Later trials cannot be foreseen."""
    trials, runs, states = [], [], {}
    in_place = tuned_arms(planned)
    by_arm = {job.arm: plan for job, plan in zip(planned.jobs, plans, strict=True)}
    for job, plan in zip(planned.jobs, plans, strict=True):
        if (arm := (plan.config.study, in_place[job.arm])) not in states:
            states[arm] = state = Search(by_arm[arm[1]], tune, _record, references).next()
            trials += state if isinstance(state, list) else []
        if isinstance(state := states[arm], Tuning):
            runs.append((plan, *_state(with_values(plan, state.values, references))))
        else:
            runs.append((plan, "after tuning", plan.steps))
    return [*((trial, *_state(trial)) for trial in trials), *runs]


def _task(plan: RunPlan) -> Task[RunPlan] | None:
    config = plan.config
    key = config.model_dump_json(include={*config.DATA_KEYS, "cache_dir", "runs_dir", "study"})
    if key not in _corpora:
        _corpora[key] = None
        if kept := data_of_study(config):
            _corpora[key] = kept.folder, kept.fingerprint
        elif (folder := corpus_folder(config)).exists():
            manifest = Manifest.read(folder)
            _corpora[key] = folder, manifest.fingerprint(config.data.weights, "train", "val")
    return Task(plan, *found) if (found := _corpora[key]) else None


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
