"""What the tuning of two arms lets a verdict say.

A learning rate that is a little off costs the same on every seed, so no number of seeds reveals
it. Where both arms are tuned, the interval allows for what either might still gain. Where they
are not, the verdict speaks only of the rates that ran.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from satlab.runs.tuning import Tuning
from satlab.spec.config import DECAY, RATE_KEYS
from satlab.study.bowl import Bowl, Gain
from satlab.study.differences import model_differences, other_differences
from satlab.study.rate_grid import ends_at_edge, last_chances, solves
from satlab.study.results import BITS, LOSS, PER_TOKEN, SOLVED, Arm, Metric
from satlab.study.statistics import Paired, pair

RISK = 0.025  # that a gain is more than its bound; a study's comparisons share it equally
USUAL_MISS = 2.5  # noises by which the fits of two arms may miss the difference of their seeds


def with_allowances(
    paired: Paired, sides: Sequence[tuple[Tuning, Bowl]], pool: Sequence[Bowl], comparisons: int
) -> Paired:
    """`paired` has the differences in the final loss, and `sides` the arm and its baseline."""
    if not paired.is_testable:
        return paired
    points = [tuning.point(tuning.values or {}) for tuning, _ in sides]
    bowls = [(bowl, point) for (_, bowl), point in zip(sides, points, strict=True)]
    ours, theirs = (float(bowl.loss(np.array([point]))[0]) for bowl, point in bowls)
    # The trials foretell the seeds' difference. If they miss it, they are noisier than they look.
    noise = max(_noise(paired), abs(ours - theirs - paired.mean) / USUAL_MISS)
    down, up = (bowl.gain(point, noise, RISK / comparisons, pool) for bowl, point in bowls)
    return replace(paired, gains=(down, up))


def with_allowances_in(
    metric: Metric, paired: Paired, both: tuple[Arm, Arm], arms: Sequence[Arm], comparisons: int
) -> Paired:
    """Add the allowances of a tuned arm and baseline to their differences in any metric."""
    if not (losses := _paired_losses(both, paired)) or not losses.is_testable:
        return paired
    sides = [(arm.tuning, arm.bowl) for arm in both if arm.tuning and arm.bowl]
    pool = [arm.bowl for arm in arms if arm.bowl]
    gains = []
    for arm, gain in zip(
        both, with_allowances(losses, sides, pool, comparisons).gains, strict=True
    ):
        per_nat = 1.0
        if metric.name == BITS:
            per_nat = fmean(arm.final(BITS).values()) / fmean(arm.final(LOSS).values())
        elif not re.fullmatch(PER_TOKEN, metric.name):
            # No trial has measured this metric, so it gets as many of its standard deviations.
            per_nat = paired.spread / losses.spread
        gains.append(Gain(gain.likely * per_nat, gain.most * per_nat))
    if not metric.better:  # Either arm's gain may then move the difference either way.
        gains = [Gain(*map(max, *gains))] * 2
    ours, theirs = gains
    return replace(paired, gains=(theirs, ours) if metric.better == "higher" else (ours, theirs))


def is_about_tuning(both: tuple[Arm, Arm], metric: Metric) -> bool:
    """Whether better rates could change the verdict. They cannot if they are all that differs."""
    if not both[0].is_recorded or metric.is_of_speed or metric.is_of_inference:
        return False
    tuned = {key for arm in both if arm.tuning for key in arm.tuning.axes}
    keys = {setting.key.replace(".options.", ".") for setting in other_differences(*both)} - tuned
    only_rates = bool(keys) and all(re.fullmatch(RATE_KEYS, key) for key in keys)
    return not only_rates or bool(model_differences(*both))


def why_untuned(both: tuple[Arm, Arm], metric: Metric) -> list[str]:
    """Lists the reasons for which the two cannot be said to have their own best rates."""
    reasons = [reason for arm in both for reason in _faults(arm, both)]
    if metric.axis and not reasons:
        reasons.append("the rates were tuned for the end of the runs, and not for this point")
    return reasons


def why_it_may_catch_up(loser: Arm) -> list[str]:
    """No fit bounds what a better rate would gain on a task. So an arm is only worse if it has
    never solved it: at no rate of the finest grid, and on none of its seeds."""
    if loser.tuning and any(map(solves, loser.tuning.trials)):
        return [f"{loser.label} solved its task in a tuning trial"]
    if any(loser.final(SOLVED).values()):
        return [f"{loser.label} solved its task on some seeds"]
    if loser.tuning and (loser.tuning.waiting or last_chances(loser.tuning)):
        return [f"{loser.label} has not had the trials of the finest grid"]
    return []


def is_at_edge(arm: Arm, both: tuple[Arm, Arm]) -> bool:
    """Whether its loss still falls, by more than the noise, beyond its furthest trials."""
    losses = _paired_losses(both)
    return bool(arm.bowl and arm.bowl.gain_beyond() > (_noise(losses) if losses else 0))


def differ_in_optimiser(both: tuple[Arm, Arm]) -> bool:
    return both[0].config.optim.kind != both[1].config.optim.kind


def _has_decay(arm: Arm) -> bool:
    return arm.config.optim.name != "custom" or bool(arm.config.optim.weight_decay)


def _faults(arm: Arm, both: tuple[Arm, Arm]) -> Iterator[str]:
    if not (tuning := arm.tuning):
        yield f"{arm.label} was not tuned"
    elif tuning.is_carried:
        yield f"{arm.label} has the values of {tuning.started_from}, with no trials of its own"
    elif not arm.bowl and not tuning.is_grid:
        yield f"{arm.label} was tuned by short trials"
    elif tuning.fixed:
        yield f"{arm.label} was not tuned in {' and '.join(tuning.fixed)}"
    elif differ_in_optimiser(both) and DECAY not in tuning.axes and _has_decay(arm):
        yield f"{arm.label} was not tuned in {DECAY}, whose best value differs between optimisers"
    elif is_at_edge(arm, both):
        yield f"the loss of {arm.label} still fell at the edge of its search"
    elif tuning.is_grid and ends_at_edge(tuning):
        yield f"the best trial of {arm.label} lies at the edge of its search"


def _paired_losses(both: tuple[Arm, Arm], like: Paired | None = None) -> Paired | None:
    ours, theirs = (arm.final(LOSS) for arm in both)
    return pair({n: loss for n, loss in ours.items() if not like or n in like.by_seed}, theirs)


def _noise(losses: Paired) -> float:
    """What a seed adds to both arms is no noise for the trials, which all have the same seed."""
    return losses.spread / math.sqrt(2)
