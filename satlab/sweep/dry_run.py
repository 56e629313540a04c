"""`satlab train --dry-run`: list the jobs and their cost. Prepares and writes nothing."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from satlab.config.compose import Composer
from satlab.data.cache import corpus_folder
from satlab.data.manifest import Manifest
from satlab.errors import SatlabError, counted
from satlab.launch.extension import check_extension
from satlab.runs.folder import RECORD_FILE, RunFolder
from satlab.runs.job import Job
from satlab.runs.record import BaseRecord
from satlab.runs.sweeps import Tuning
from satlab.spec.plan import RunPlan
from satlab.sweep.branches import inherited_steps
from satlab.sweep.jobs import PlannedSweep, family_of, tuned_arms
from satlab.sweep.stored_runs import data_of_study
from satlab.sweep.tuning import References, Search, Tune, with_values

H100_FLOPS, ASSUMED_MFU = 989e12, 0.4
HEADERS = ["arm", "seed", "nodes x devices", "steps", "tokens", "FLOPs", "device hours", "state"]
# Finding a corpus hashes its files, so one dry run does that once for all its jobs.
_corpora: dict[str, tuple[Path, str] | None] = {}


class Pace(NamedTuple):
    device: str
    tokens_per_device_second: float
    is_measured: bool

    def hours(self, tokens: int) -> float:
        return tokens / self.tokens_per_device_second / 3600


def dry_run(planned: PlannedSweep[RunPlan], composer: Composer) -> str:
    _corpora.clear()
    plans = [job.plan for job in planned.jobs]
    tune = planned.sweep.tune if planned.sweep else None
    rows, total, left = [], [0, 0], [0, 0]
    hours_left: defaultdict[tuple[str, str], float] = defaultdict(float)
    if tune:
        jobs = _with_tuning(planned, tune, composer.reference)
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
            hours_left[pace.device, _basis(pace)] += pace.hours(steps_left * config.batch.tokens)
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
    summary = (
        f"{table}\n\n{estimates}{counted(len(jobs), 'job')}: {total[0]:,} tokens, "
        f"{total[1]:.3g} FLOPs. Left to do: {left[0]:,} tokens, {left[1]:.3g} FLOPs."
    )
    if seeds := planned.seeds:
        each = sum(plan.flops for plan in plans) / seeds.min
        most = min(each * seeds.max, seeds.flops or math.inf)
        summary += f"\nWith every seed that it may add, its runs take {most:.3g} FLOPs."
    return summary


def _flops_at_size(planned: PlannedSweep[RunPlan], composer: Composer, name: str) -> float:
    """Each arm and seed counts once, at that size's default budget and with this context."""
    from satlab.sweep.targets import counts_at_size  # loads SciPy

    size = composer.size(name, "forecast")
    arms = {(family_of(job), job.seed): job.plan.config for job in planned.asked}
    per_token = (counts_at_size(composer, config, size)[1] for config in arms.values())
    return size.preset.budget_tokens * sum(per_token)


def _pace(plan: RunPlan) -> Pace:
    if (job := _job(plan)) and (measured := _measured_pace(job.study, job.arm_hash)):
        return measured
    return Pace("H100", ASSUMED_MFU * H100_FLOPS / plan.counts.flops_per_token_causal, False)


def _measured_pace(study: Path, arm_hash: str) -> Pace | None:
    """The pace of the arm's median finished run, with its compiling, validation and saving."""
    paces = []
    for record_file in study.glob(f"[!.]*-{arm_hash}/{RECORD_FILE}"):
        folder = RunFolder(record_file.parent)
        try:
            record, logged = folder.read_record(), folder.metrics.read(most=2)
        except SatlabError:
            continue  # `satlab status` reports a damaged run
        # After a move, the record does not say on which hardware the last step ran.
        if record.status != "finished" or record.resumed_on or not logged:
            continue
        if speed := logged[-1].get("end_to_end_tokens_per_second"):
            machine = record.hardware
            paces.append(Pace(machine["name"], speed / machine["devices"] / machine["nodes"], True))
    return sorted(paces)[len(paces) // 2] if paces else None


def _basis(pace: Pace) -> str:
    if pace.is_measured:
        return "at the end-to-end speed of the arms' finished runs in this study"
    return (
        f"assuming {ASSUMED_MFU:.0%} of its {H100_FLOPS / 1e12:.0f} TFLOP/s in bf16, end to end. "
        "This is not measured, and models below 130M parameters take much longer"
    )


def _figure(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def _with_tuning(
    planned: PlannedSweep[RunPlan], tune: Tune, references: References
) -> list[tuple[RunPlan, str, int]]:
    """The trials that are needed next, and then the runs. Later trials cannot be foreseen."""
    trials, runs, states = [], [], {}
    in_place = tuned_arms(planned)
    by_arm = {job.arm: job.plan for job in planned.jobs}
    for job in planned.jobs:
        plan = job.plan
        if (arm := (plan.config.study, in_place[job.arm])) not in states:
            states[arm] = state = Search(by_arm[arm[1]], tune, _record, references).next()
            trials += state if isinstance(state, list) else []
        if isinstance(state := states[arm], Tuning):
            runs.append((plan, *_state(with_values(plan, state.values, references))))
        else:
            runs.append((plan, "after tuning", plan.steps))
    return [*((trial, *_state(trial)) for trial in trials), *runs]


def _job(plan: RunPlan) -> Job[RunPlan] | None:
    config = plan.config
    key = config.model_dump_json(include={*config.DATA_KEYS, "cache_dir", "runs_dir", "study"})
    if key not in _corpora:
        _corpora[key] = None
        if kept := data_of_study(config):
            _corpora[key] = kept.folder, kept.fingerprint
        elif (folder := corpus_folder(config)).exists():
            manifest = Manifest.read(folder)
            _corpora[key] = folder, manifest.fingerprint(config.data.weights, "train", "val")
    return Job(plan, *found) if (found := _corpora[key]) else None


def _record(plan: RunPlan) -> BaseRecord | None:
    return job.record() if (job := _job(plan)) else None


def _state(plan: RunPlan) -> tuple[str, int]:
    """The run's state in words, and the number of steps that are left."""
    if not (job := _job(plan)):
        return "data not prepared", plan.steps
    record = None if plan.config.fresh else job.record()
    if record is None and plan.config.extend:
        inherited = check_extension(job).step
        return f"new, from step {inherited:,}", plan.steps - inherited
    if record is None:
        return "new", plan.steps
    if record.is_done:
        return record.status, 0
    return f"saved at step {record.checkpoint_step:,}", plan.steps - record.checkpoint_step
