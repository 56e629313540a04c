"""`budget.seconds`: time the arms in turn on one device, and give each the steps that fit."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from satlab.errors import SatlabError
from satlab.files import digest
from satlab.launch.cluster import outer_rank
from satlab.launch.launcher import Launcher
from satlab.log import log
from satlab.runs.job import Job, Turn, by_study
from satlab.runs.record import BaseRecord, Pace
from satlab.runs.timings import Timing, read_timings, work_key, write_timings
from satlab.spec.config import Budget, Logger
from satlab.spec.plan import RunPlan
from satlab.sweep.jobs import PlannedSweep
from satlab.sweep.roles import baselines_of
from satlab.sweep.rounds import UNDER_WAY, run_rounds

ROUNDS, MOST_JOBS = 6, 5  # Another job of rounds follows while the error is above the wanted one.
MOST_STEPS = 1000  # of a turn, which ends sooner once it has had enough time
WANTED_ERROR, MOST_ERROR = 0.03, 0.1
SCRATCH = ".timing"
ALIKE = ("devices", "num_nodes", "compile", "kernels")

Records = dict[str, list[BaseRecord]]  # of each arm's turns


def time_arms(planned: PlannedSweep[RunPlan], launcher: Launcher) -> bool:
    """Store a timing for each arm that lacks one. Returns False while that job is in a queue."""
    for study, jobs in by_study(_timed_jobs(planned)).items():
        stored = read_timings(study)
        arms = {_work_of(job): job for job in jobs}
        if new := [key for key in arms if key not in stored]:
            # One arm that was timed before carries the scale over, so that its steps can stay.
            anchors = [key for key in arms if key in stored][:1]
            records = _measure(study, {key: arms[key] for key in (*anchors, *new)}, launcher)
            if not records:
                return False
            write_timings(study, _timings(records, stored) | read_timings(study))
    return True


def with_timed_steps(planned: PlannedSweep[RunPlan]) -> PlannedSweep[RunPlan]:
    """An arm that has not been timed keeps the steps that stand in for its own."""
    timed = by_study(_timed_jobs(planned))
    timings = {study: read_timings(study) for study in timed}
    arms = {job.arm_key: job for job in planned.jobs}
    baselines = baselines_of(planned) if timed else {}

    def step_seconds(job: Job[RunPlan]) -> float:
        timing = timings[job.study].get(_work_of(job))
        return timing.step_seconds if timing else math.nan

    def with_steps(job: Job[RunPlan]) -> Job[RunPlan]:
        if not _needs_steps(job):
            return job
        if (seconds := job.plan.config.budget.seconds) == "baseline":
            baseline = arms[baselines[job.arm_key]]
            seconds = baseline.plan.steps * step_seconds(baseline)
        assert isinstance(seconds, float)
        if math.isnan(fitting := seconds / step_seconds(job)):
            return job
        plan = replace(job.plan, steps=math.floor(round(fitting, 6)), is_timed=True)
        _check_steps(plan, step_seconds(job))
        return replace(job, plan=plan)

    return replace(planned, jobs=list(map(with_steps, planned.jobs)))


def _needs_steps(job: Job[RunPlan]) -> bool:
    return bool(job.plan.config.budget.seconds) and not job.plan.is_timed


def _work_of(job: Job[RunPlan]) -> str:
    return work_key(job.plan.definition(""))


def _timed_jobs(planned: PlannedSweep[RunPlan]) -> list[Job[RunPlan]]:
    """The jobs with a budget in seconds, after the baselines whose time any of them gets."""
    jobs = [job for job in planned.jobs if _needs_steps(job)]
    if not jobs:
        return []
    if (outer := outer_rank()) and outer.size > 1:
        raise SatlabError(
            "budget.seconds cannot time the arms under torchrun or srun. Start it by itself, "
            "with trainer.devices or hydra/launcher=slurm."
        )
    if planned.has_branches:
        raise SatlabError("branch: true needs budgets in steps or tokens, and not in seconds.")
    arms, baselines = {job.arm_key: job for job in planned.jobs}, baselines_of(planned)
    for job in [job for job in jobs if job.plan.config.budget.seconds == "baseline"]:
        if job.arm_key not in baselines or _needs_steps(arms[baselines[job.arm_key]]):
            raise SatlabError(
                f"{job.plan.config.label} has budget.seconds=baseline, which needs a baseline in "
                "the same sweep with a budget in steps, tokens, FLOPs or bytes."
            )
        jobs.insert(0, arms[baselines[job.arm_key]])
    for key in ALIKE:
        if len({getattr(job.plan.config.trainer, key) for job in jobs}) > 1:
            raise SatlabError(f"Arms that get equal time must have the same trainer.{key}.")
    return jobs


def _check_steps(plan: RunPlan, step_seconds: float) -> None:
    config = plan.config
    if not plan.steps:
        raise SatlabError(
            f"A step of {config.label} takes {step_seconds:.3g} s, which is more than "
            f"budget.seconds={config.budget.seconds}. Raise that, or lower batch.tokens."
        )
    if config.data.name == "fineweb_edu" and plan.tokens > (config.data.max_tokens or math.inf):
        raise SatlabError(
            f"{config.label} can read {plan.tokens:,} tokens in its time, and only "
            f"{config.data.max_tokens:,} are prepared. Raise data.max_tokens."
        )


def _measure(study: Path, arms: Mapping[str, Job[RunPlan]], launcher: Launcher) -> Records | None:
    """Returns the records of each arm's turns, or None while a job of them is in a queue."""
    scratch = study / SCRATCH / digest(list(arms))[:10]
    records: Records = {key: [] for key in arms}
    for first in range(0, MOST_JOBS * ROUNDS, ROUNDS):
        turns = [
            (key, _turn(arms[key], scratch, number))
            for number in range(first, first + ROUNDS)
            for key in (reversed(list(arms)) if number % 2 else arms)
        ]
        if not _take_turns([turn for _, turn in turns], launcher):
            return None
        for key, turn in turns:
            records[key].append(turn.folder().read_any_record())
        if _faults(records) or _errors(records).max() <= WANTED_ERROR:
            break
    shutil.rmtree(study / SCRATCH, ignore_errors=True)
    return records


def _take_turns(turns: Sequence[Turn], launcher: Launcher) -> bool:
    """They are one job, so that they get one device. Returns whether that has ended."""
    *earlier, last = turns
    if last.status() == "finished":
        return True
    job = replace(last, turns=tuple(turn.with_config(fresh=True) for turn in earlier))
    (status,) = run_rounds(iter([[job]]), launcher).values()
    if status in UNDER_WAY:
        log.info("Once that job has ended, the same command goes on.")
    elif status != "finished":
        raise SatlabError("The arms could not be timed, so none was trained.")
    return status == "finished"


def _turn(arm: Job[RunPlan], scratch: Path, number: int) -> Turn:
    turn = Turn(
        replace(arm.plan, steps=MOST_STEPS), arm.data, arm.fingerprint, compiles_on=arm.compiles_on
    )
    return turn.with_config(
        seed=number,
        budget=Budget(steps=MOST_STEPS),
        runs_dir=str(scratch.parent),
        study=scratch.name,
        logger=Logger(name="none"),
        callbacks={},
        audit=False,
        fresh=False,
    )


def _paces(records: Records) -> list[list[Pace]]:
    return [[turn.pace for turn in own if turn.pace] for own in records.values()]


def _faults(records: Records) -> list[str]:
    paces = list(chain(*_paces(records)))
    faults = {fault for pace in paces for fault in pace.faults}
    if len({pace.device for pace in paces}) > 1:
        faults.add("the device changed")
    return sorted(faults)


def _log_seconds(records: Records) -> NDArray[np.float64]:
    return np.log([[pace.step_seconds for pace in own] for own in _paces(records)])


def _errors(records: Records) -> NDArray[np.float64]:
    """A machine's speed drifts, so an arm's error is that of its time over the first arm's."""
    from scipy import stats  # takes a second to load

    logs = _log_seconds(records)
    return np.asarray(stats.t.ppf(0.975, logs.shape[1] - 1) * stats.sem(logs - logs[0], axis=1))


def _timings(records: Records, stored: Mapping[str, Timing]) -> dict[str, Timing]:
    if faults := _faults(records):
        raise SatlabError(
            f"While the arms were timed, {' and '.join(faults)}. Such times give no verdict, so "
            "nothing was trained. Put that right, and repeat the command."
        )
    if (errors := _errors(records)).max() > MOST_ERROR:
        raise SatlabError(
            f"The arms' times are only known to within {errors.max():.0%} of each other, so "
            "nothing was trained. Repeat the command when the machine is quiet."
        )
    seconds, device = np.exp(_log_seconds(records).mean(axis=1)), _paces(records)[0][0].device
    sitting = 1 + max((timing.sitting for timing in stored.values()), default=0)
    if anchor := stored.get(next(iter(records))):
        if anchor.device != device:
            raise SatlabError(
                f"The study's arms were timed on {anchor.device}, and this is {device}. Add the "
                "new arms there, or give a new study."
            )
        seconds *= anchor.step_seconds / seconds[0]
        errors, sitting = np.hypot(errors, anchor.error), anchor.sitting
    timings = {}
    for (key, own), step_seconds, error in zip(records.items(), seconds, errors, strict=True):
        log.info(f"A step of {own[0].arm} takes {step_seconds:.4g} s on {device}.")
        timings[key] = Timing(
            step_seconds=step_seconds, error=error, device=device, sitting=sitting
        )
    return timings
