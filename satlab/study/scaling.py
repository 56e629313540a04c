"""How an arm's loss, and its gap to its baseline, change with compute over the sizes that ran.

A seed's runs at several sizes are not independent. So each seed gives one fit or one slope, and
intervals are over seeds, as the verdicts' are.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Literal, NamedTuple

import numpy as np

from satlab.study.differences import same_validation
from satlab.study.failures import Failures
from satlab.study.laws import (
    EXPONENTS,
    MIN_POINTS,
    MIN_RANGE,
    LadderPair,
    Law,
    Rung,
    fit_by_seed,
    log_multiples,
)
from satlab.study.results import LOSS, Arm, Seed
from satlab.study.statistics import ALPHA, Judgement, Paired, Rule, judge, strictest
from satlab.study.verdicts import Comparison, Verdict

Direction = Literal["grows", "shrinks", "unresolved"]
# A compute multiple that keeps this share of its logarithm over a ladder counts as constant.
KEPT_SHARE = 0.9


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class ScalingFit:
    """One series' law in compute for each seed, or the reason why it has none."""

    name: str
    arms: list[Arm]  # by compute
    laws: dict[int, Law]  # by seed
    refusal: str | None

    @property
    def is_at_bound(self) -> bool:
        """Whether any fit ends at a bound, where the seeds would look as if they agreed."""
        return any(
            law.floor == 0 or not EXPONENTS[1] < law.exponent < EXPONENTS[-2]
            for law in self.laws.values()
        )

    def estimate(self, parameter: str) -> Estimate:
        mean, interval = estimate(
            {seed: getattr(law, parameter) for seed, law in self.laws.items()}
        )
        return Estimate(
            mean,
            (max(0.0, interval[0]), interval[1]) if interval and not self.is_at_bound else None,
        )


class Multiple(NamedTuple):
    """The compute that a baseline needs for an arm's loss, over the arm's own."""

    arm: Arm
    baseline: str
    ratio: Estimate | None
    is_extrapolated: bool


@dataclass(frozen=True)
class Scaling:
    """The law in compute of each series, and the multiples of compute that follow from them."""

    fits: list[ScalingFit]
    multiples: list[Multiple]

    @property
    def notes(self) -> Iterator[str]:
        for fit in self.fits:
            if fit.refusal:
                yield f"{fit.name} has no scaling fit: {fit.refusal}."
            elif fit.is_at_bound:
                yield f"The fit of {fit.name} ends at a bound, so its parameters have no interval."


def fit_scaling(comparison: Comparison) -> Scaling:
    """Fit the final validation loss of each series whose runs satlab has recorded."""
    results = comparison.results
    if not results.is_recorded:
        return Scaling([], [])
    fits = [_fit_series(name, arms) for name, arms in results.series.items()]
    pairs = [(v.arm, v.baseline) for v in comparison.verdicts if v.is_comparable]
    multiples = []
    for own, base in permutations((fit for fit in fits if fit.laws), 2):
        compared = {arm for arm, baseline in pairs if baseline in base.arms}
        same_tokens = own.arms[0].record.val_fingerprint == base.arms[0].record.val_fingerprint
        if not same_tokens or not compared.issuperset(own.arms):
            continue
        for arm in own.arms:
            ratio = estimate_multiple(own.laws, base.laws, arm.flops)
            within = ratio and base.arms[0].flops <= ratio.mean * arm.flops <= base.arms[-1].flops
            multiples.append(Multiple(arm, base.name, ratio, not within))
    return Scaling(fits, multiples)


def rung_of(arm: Arm, metric: str) -> Rung:
    assert arm.scale
    return Rung(arm.scale, arm.final(metric))


def series_obstacle(arms: Sequence[Arm]) -> str | None:
    """Says why no one law can describe these recorded arms, if that is so."""
    if len({(arm.record.params, arm.flops) for arm in arms}) < len(arms):
        return "several of its arms have the same size and budget"
    if not all(same_validation(arm, arms[0])[0] for arm in arms):
        return "its runs are scored on different tokens"
    return None


def _fit_series(name: str, arms: list[Arm]) -> ScalingFit:
    rungs = [rung_of(arm, LOSS) for arm in arms]
    seeds = sorted(set.intersection(*(set(rung.losses) for rung in rungs)))
    laws, refusal = {}, None
    if (points := len({arm.flops for arm in arms})) < MIN_POINTS:
        refusal = f"it has {points} sizes or budgets, and a fit needs {MIN_POINTS}"
    elif obstacle := series_obstacle(arms):
        refusal = obstacle
    elif arms[-1].flops < MIN_RANGE * arms[0].flops:
        refusal = f"its largest run has less than {MIN_RANGE} times the compute of its smallest"
    elif not seeds:
        refusal = "no seed has finished at every size or budget"
    else:
        laws = fit_by_seed(rungs, seeds)
        if not all(law.scale > 0 for law in laws.values()):
            laws, refusal = {}, "its loss does not fall with compute"
    return ScalingFit(name, arms, laws, refusal)


def estimate(by_seed: dict[int, float]) -> Estimate:
    paired = Paired(by_seed)
    return Estimate(paired.mean, paired.interval() if len(by_seed) > 1 else None)


def estimate_multiple(
    arm: Mapping[Seed, Law], baseline: Mapping[Seed, Law], flops: float
) -> Estimate | None:
    """Returns the geometric mean of the seeds' compute multiples at one budget, if in reach."""
    if not (logs := log_multiples(arm, baseline, [flops])):
        return None
    return estimate_ratio({seed: log for seed, (log,) in logs.items()})


def estimate_ratio(logs: dict[int, float]) -> Estimate:
    mean, interval = estimate(logs)
    return Estimate(
        float(np.exp(mean)), interval and (float(np.exp(interval[0])), float(np.exp(interval[1])))
    )


@dataclass(frozen=True)
class MultipleTrend:
    """The compute multiple at each rung of a ladder, and how it changes along them."""

    by_rung: list[float]
    slope: Paired  # of its logarithm, for ten times the compute

    @property
    def trend(self) -> Literal["rises", "falls", "unresolved"]:
        if self.slope.p_value() >= ALPHA:
            return "unresolved"
        return "rises" if self.slope.mean > 0 else "falls"


@dataclass(frozen=True)
class Trend:
    """Whether an arm's gap to its baseline grows or shrinks with compute."""

    pair: LadderPair
    pooled: Judgement  # the mean gap over the rungs
    slope: Judgement  # of the gap, for ten times the compute
    direction: Direction  # of the gap's size
    is_crossing: bool
    multiple: MultipleTrend | None
    failures: Failures

    @property
    def fits_constant_multiple(self) -> bool:
        """Whether a constant advantage in compute would explain the shrinking gap."""
        if self.direction != "shrinks" or self.is_crossing or not self.multiple:
            return False
        first, last = (abs(math.log(self.multiple.by_rung[end])) for end in (0, -1))
        return self.multiple.trend == "unresolved" or last >= KEPT_SHARE * first


def find_trends(
    pairs: Sequence[LadderPair],
    verdicts: Mapping[tuple[str, str], Sequence[Verdict]],
    pending: int = 0,
) -> list[Trend]:
    """Test each pair's trend. The slopes are one family for Holm, and the pooled gaps another.

    `verdicts` has those of each pair's rungs, by the names of its two sides. `pending` counts
    the further trends that the study has tried.
    """
    pairs = [pair for pair in pairs if pair.arm.seeds and len(set(_decades(pair))) > 1]
    margin = next((verdict.margin for own in verdicts.values() for verdict in own), None)
    failures = []
    pooled, slopes = [], []
    for pair in pairs:
        rungs = verdicts.get((pair.arm.name, pair.baseline.name), ())
        failures.append(Failures.joined([verdict.failures for verdict in rungs]))
        # Under a plan, a trend takes only the first round, whose number of seeds was fixed.
        rules = (verdict.paired.rule for verdict in rungs if verdict.paired)
        rule = strictest(Rule(alpha=own.alpha) if own.kind == "planned" else own for own in rules)
        gaps = {seed: pair.gaps(seed) for seed in pair.arm.seeds}
        # A slope is a weighted sum of the gaps, as their mean is.
        offsets = np.array(_decades(pair)) - np.mean(_decades(pair))
        means = {seed: float(np.mean(own)) for seed, own in gaps.items()}
        gains = pair.gains([1 / len(offsets)] * len(offsets))
        pooled.append(Paired(means, margin, gains=gains, rule=rule))
        gains = pair.gains((offsets / (offsets @ offsets)).tolist())
        slopes.append(replace(_slopes(pair, gaps), gains=gains, rule=rule))
    judged = judge(pooled, pending), judge(slopes, pending)
    return [
        Trend(pair, gap, slope, *_direction(pair, slope), _multiple_trend(pair), own)
        for pair, gap, slope, own in zip(pairs, *judged, failures, strict=True)
    ]


def _decades(pair: LadderPair) -> list[float]:
    return [math.log10(rung.scale.flops) for rung in pair.baseline.rungs]


def _slopes(pair: LadderPair, by_seed: dict[int, list[float]]) -> Paired:
    at = _decades(pair)
    return Paired({seed: float(np.polyfit(at, own, 1)[0]) for seed, own in by_seed.items()})


def _direction(pair: LadderPair, slope: Judgement) -> tuple[Direction, bool]:
    """Returns whether the gap's size grows or shrinks, and whether the gap changes sign.

    A slope tells that only together with the gap's sign at either end.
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


def _multiple_trend(pair: LadderPair) -> MultipleTrend | None:
    if len({rung.scale.flops for rung in pair.baseline.rungs}) < MIN_POINTS:
        return None
    own, base = (fit_by_seed(side.rungs, pair.arm.seeds) for side in pair)
    if not (logs := log_multiples(own, base, [rung.scale.flops for rung in pair.arm.rungs])):
        return None
    return MultipleTrend(np.exp(np.mean(list(logs.values()), axis=0)).tolist(), _slopes(pair, logs))
