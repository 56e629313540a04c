"""Read two arms at a point between their records, without taking the reading's error for a gap."""

from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from satlab.study.arms import Arm, Run
from satlab.study.metric import Metric

# The curvature near a point is only estimated, so its effect is taken this many times.
CAUTION = 2

Points = dict[float, float]  # the metric, by the amount of tokens or FLOPs


class Readings(NamedTuple):
    ours: dict[int, float]  # by seed
    theirs: dict[int, float]
    slack: float  # how far interpolation may have moved their mean difference


def read_both(metric: Metric, arm: Arm, baseline: Arm) -> Readings:
    """A straight line lies above a loss curve, and more so the further its records are apart.

    So both runs are read from the records that they share, where they have such on both sides.
    Their errors then nearly cancel. What is left is estimated from the next record.
    """
    ours, theirs = metric.values(arm), metric.values(baseline)
    if not metric.axis or not (amount := metric.amount):
        return Readings(ours, theirs, 0.0)
    runs, errors = [{run.record.seed: run for run in side.runs} for side in (arm, baseline)], []
    for seed in ours.keys() & theirs.keys():
        own, other = (_points(metric, side[seed]) for side in runs)
        if not (amount in own and amount in other):
            shared = own.keys() & other.keys()
            if len(shared) > 1 and min(shared) < amount < max(shared):
                gaps = {at: own[at] - other[at] for at in shared}
                theirs[seed] = _linear({at: other[at] for at in shared}, amount)
                ours[seed] = theirs[seed] + _linear(gaps, amount)
                errors.append(_error(gaps, amount))
            else:
                errors.append(sum(abs(_error(one, amount)) for one in (own, other)))
    return Readings(ours, theirs, CAUTION * abs(fmean(errors)) if errors else 0.0)


def _points(metric: Metric, run: Run) -> Points:
    per_token = run.record.counted_flops if metric.axis == "flops" else 1
    records = run.folder.metrics.read(metric.name)
    return {r["tokens"] * per_token: r[metric.name] for r in records if r[metric.name] is not None}


def _arrays(points: Points) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    along, values = np.array(sorted(points.items()), np.float64).T
    return along, values


def _linear(points: Points, amount: float) -> float:
    return float(np.interp(amount, *_arrays(points)))


def _error(points: Points, amount: float) -> float:
    """How far the straight line is from a parabola through one more record, on the worse side."""
    along, values = _arrays(points)
    after = int(np.searchsorted(along, amount))
    if after in (0, len(along)) or along[after] == amount:
        return 0.0
    slopes = np.diff(values) / np.diff(along)
    product = (amount - along[after - 1]) * (along[after] - amount)
    if len(along) == 2:  # The curve is taken to bend by as much as it falls.
        return float(abs(slopes[0]) * product / (along[1] - along[0]))
    bends = np.diff(slopes) / (along[2:] - along[:-2])
    return float(max(bends[max(0, after - 2) : after], key=abs) * product)
