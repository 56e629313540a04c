"""Whether an arm's gap to its baseline grows or shrinks with compute.

Each seed gives one slope, since a seed's runs at several sizes are not independent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from satlab.study.ladders.ladder import Pair
from satlab.study.scaling import MIN_POINTS, fit_law
from satlab.study.statistics import ALPHA, Judgement, Paired, judge

Direction = Literal["grows", "shrinks", "unresolved"]
# A compute multiple that keeps this share of its logarithm over a ladder counts as constant.
KEPT_SHARE = 0.9


@dataclass(frozen=True)
class Multiple:
    """The compute that the baseline needs for the arm's loss, over the arm's own."""

    by_rung: list[float]
    slope: Paired  # of its logarithm, for ten times the compute

    @property
    def trend(self) -> Literal["rises", "falls", "unresolved"]:
        if self.slope.p_value() >= ALPHA:
            return "unresolved"
        return "rises" if self.slope.mean > 0 else "falls"


@dataclass(frozen=True)
class Trend:
    pair: Pair
    pooled: Judgement  # the mean gap over the rungs
    slope: Judgement  # of the gap, for ten times the compute
    direction: Direction  # of the gap's size
    is_crossing: bool
    multiple: Multiple | None

    @property
    def fits_constant_multiple(self) -> bool:
        """A constant advantage in compute also gives a gap that shrinks."""
        if self.direction != "shrinks" or self.is_crossing or not self.multiple:
            return False
        first, last = (abs(math.log(self.multiple.by_rung[end])) for end in (0, -1))
        return self.multiple.trend == "unresolved" or last >= KEPT_SHARE * first


def find_trends(pairs: Sequence[Pair], margin: float | None = None) -> list[Trend]:
    """The slopes are one family for Holm's correction, and the pooled gaps another."""
    pairs = [pair for pair in pairs if pair.arm.seeds and len(set(_decades(pair))) > 1]
    pooled = [
        Paired({seed: float(np.mean(pair.gaps(seed))) for seed in pair.arm.seeds}, margin)
        for pair in pairs
    ]
    slopes = [_slopes(pair, {seed: pair.gaps(seed) for seed in pair.arm.seeds}) for pair in pairs]
    return [
        Trend(pair, gap, slope, *_direction(pair, slope), _multiple(pair))
        for pair, gap, slope in zip(pairs, judge(pooled), judge(slopes), strict=True)
    ]


def _decades(pair: Pair) -> list[float]:
    return [math.log10(rung.scale.flops) for rung in pair.baseline.rungs]


def _slopes(pair: Pair, by_seed: dict[int, list[float]]) -> Paired:
    at = _decades(pair)
    return Paired({seed: float(np.polyfit(at, own, 1)[0]) for seed, own in by_seed.items()})


def _direction(pair: Pair, slope: Judgement) -> tuple[Direction, bool]:
    """A slope says what the gap's size does only together with the gap's sign at either end.

    The ends are the measured ones, since a line through a fading gap would overshoot zero.
    """
    if slope.outcome not in ("lower", "higher"):
        return "unresolved", False
    sign = math.copysign(1, slope.paired.mean)
    ends = {
        seed: (-sign * pair.gaps(seed)[0], sign * pair.gaps(seed)[-1]) for seed in pair.arm.seeds
    }
    first, last = (Paired({seed: both[end] for seed, both in ends.items()}) for end in (0, 1))
    began_apart, ends_apart = first.interval()[0] > 0, last.interval()[0] > 0
    is_crossing = began_apart and ends_apart
    growth = Paired({seed: after - before for seed, (before, after) in ends.items()})
    if is_crossing and growth.p_value() >= ALPHA:
        return "unresolved", True
    if growth.mean > 0:
        return "grows" if ends_apart else "unresolved", is_crossing
    return "shrinks" if began_apart else "unresolved", is_crossing


def _multiple(pair: Pair) -> Multiple | None:
    """It uses a fit of both, so what the law misses cancels."""
    ours, theirs = ([rung.scale.flops for rung in side.rungs] for side in pair)
    if len(set(theirs)) < MIN_POINTS:
        return None
    logs = {}
    for seed in pair.arm.seeds:
        own = fit_law(ours, [rung.losses[seed] for rung in pair.arm.rungs])
        base = fit_law(theirs, [rung.losses[seed] for rung in pair.baseline.rungs])
        multiples = [base.flops(float(own.loss(flops))) / flops for flops in ours]
        if not all(0 < multiple < 1e6 for multiple in multiples):
            return None
        logs[seed] = np.log(multiples).tolist()
    return Multiple(np.exp(np.mean(list(logs.values()), axis=0)).tolist(), _slopes(pair, logs))
