"""Give each fit the learning rate that is best on a grid of short trials.

A distillation has many fits and no verdict, so it does without the whole runs that `train` uses.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from satlab.distill.spec.plan import DistillPlan
from satlab.errors import SatlabError, counted
from satlab.log import log
from satlab.runs.job import ArmKey, Job, RunKey
from satlab.runs.tuning import Axis, Trial, Tuning
from satlab.spec.config import RATE
from satlab.sweep.jobs import PlannedSweep
from satlab.sweep.rounds import Rounds
from satlab.sweep.tune_block import Tune, with_values
from satlab.sweep.tuning import describe, read_trial, trial_job

MAX_EXTENSIONS = 4
SHARE = 0.2  # of a fit's steps, unless the block has its own


def check_tune(planned: PlannedSweep[DistillPlan]) -> None:
    if (tune := planned.tune) and tune.grids.keys() - {RATE}:
        raise SatlabError("Only `satlab train` can tune other keys than optim.lr.")


def tuning_rounds(fits: Mapping[ArmKey, Job], tune: Tune, tunings: dict[ArmKey, Tuning]) -> Rounds:
    """Fills `tunings`, which follow from the trials' run folders alone."""
    asked: set[RunKey] = set()
    while fits:
        tunings |= {key: _search(fit, tune) for key, fit in fits.items()}
        trials = [_job(fits[key], trial, tune) for key in fits for trial in tunings[key].waiting]
        if not (new := [job for job in trials if job.key not in asked]):
            log.info("")
            for key, fit in fits.items():
                log.info(describe(fit.plan.config.label, tunings[key]))
            break
        log.info(f"\nTuning: {counted(len(new), 'trial')} on seed {tune.seed}.")
        asked.update(job.key for job in new)
        yield new


def is_at_edge(tuning: Tuning) -> bool:
    rates = [trial.values[RATE] for trial in tuning.trials]
    return bool(tuning.values and rates) and tuning.values in (
        {RATE: min(rates)},
        {RATE: max(rates)},
    )


def _search(fit: Job, tune: Tune) -> Tuning:
    """While the best rate lies at an edge, the grid grows there by its last ratio."""
    grid = list(tune.grids.get(RATE, [fit.plan.config.optim.lr]))
    if len(grid) == 1:
        grid = [grid[0] / 2, grid[0], grid[0] * 2]
    tuning = Tuning(axes={RATE: Axis(start=grid[1], step=2)}, seed=tune.seed)
    for extensions_left in range(MAX_EXTENSIONS, -1, -1):
        tuning.trials = [Trial(values={RATE: rate}, is_short=True) for rate in grid]
        for trial in tuning.trials:
            read_trial(trial, _job(fit, trial, tune))
        if tuning.waiting:
            break
        best = min(tuning.trials, key=lambda trial: math.inf if trial.loss is None else trial.loss)
        rate = best.values[RATE]
        if grid[0] < rate < grid[-1] or not extensions_left:
            tuning.values = None if best.loss is None else best.values
            break
        neighbour = grid[1] if rate == grid[0] else grid[-2]
        grid = sorted([*grid, float(f"{rate * rate / neighbour:.6g}")])
    return tuning


def _job(fit: Job, trial: Trial, tune: Tune) -> Job:
    at_rate = replace(fit, plan=with_values(fit.plan, trial.values))
    return trial_job(at_rate, trial.values, tune.seed, tune.budget_share or SHARE)
