"""Differences paired by seed, and their verdicts as one family."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

import numpy as np
from scipy import stats

ALPHA = 0.05
POWER = 0.8
MAX_SEEDS = 1000

Outcome = Literal[
    "lower", "higher", "equivalent", "unresolved", "one seed", "too few seeds", "no variation"
]
DECIDED = ("lower", "higher", "equivalent")


@dataclass(frozen=True)
class Paired:
    by_seed: dict[int, float]  # arm minus baseline
    margin: float | None = None
    slack: float = 0.0  # an error that all seeds may share, so that no number of them removes it

    @property
    def mean(self) -> float:
        return fmean(self.by_seed.values())

    @property
    def spread(self) -> float:
        """0 for one seed."""
        return stdev(self.by_seed.values()) if len(self.by_seed) > 1 else 0.0

    @property
    def is_testable(self) -> bool:
        """Equal differences, as of a coarse accuracy, say nothing about the noise."""
        return self.spread > 1e-9 * abs(self.mean)

    def p_value(self) -> float:
        return 2 * self._beyond(max(0, abs(self.mean) - self.slack)) if self.is_testable else 1.0

    def p_equivalent(self) -> float:
        """The larger of two one-sided tests', against the margin on either side."""
        return self._beyond(self.margin - abs(self.mean) - self.slack) if self.margin else 1.0

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        seeds = len(self.by_seed)
        half = float(stats.t.isf(alpha / 2, seeds - 1)) * self.spread / math.sqrt(seeds)
        return self.mean - half - self.slack, self.mean + half + self.slack

    def seeds_needed(self, alpha: float) -> int | None:
        """The seeds that give 80% power, if the mean and the spread are as they look now."""
        seeds = np.arange(len(self.by_seed) + 1, MAX_SEEDS + 1)
        t, error = stats.t(seeds - 1), self.spread / np.sqrt(seeds)
        power = stats.nct.sf(
            t.isf(alpha / 2), seeds - 1, max(0, abs(self.mean) - self.slack) / error
        )
        if self.margin:
            gaps = (self.margin - self.slack - self.mean, self.margin - self.slack + self.mean)
            power = np.maximum(power, sum(t.cdf(gap / error - t.isf(alpha)) for gap in gaps) - 1)
        return next(iter(seeds[power >= POWER].tolist()), None)

    def _beyond(self, distance: float) -> float:
        seeds = len(self.by_seed)
        return float(stats.t.sf(distance / self.spread * math.sqrt(seeds), seeds - 1))


@dataclass(frozen=True)
class Judgement:
    paired: Paired
    outcome: Outcome
    alpha: float  # at which it was tested
    p_holm: float | None
    is_sequential: bool = False

    @property
    def interval(self) -> tuple[float, float] | None:
        """The interval has the test's level, so it excludes zero exactly when the outcome does."""
        if not self.paired.is_testable or self.outcome == "too few seeds":
            return None
        return self.paired.interval(self.alpha)

    @property
    def shown_alpha(self) -> float:
        """Two one-sided tests show equivalence with an interval of twice their level."""
        return self.alpha * (2 if self.outcome == "equivalent" and not self.is_sequential else 1)

    @property
    def shown_interval(self) -> tuple[float, float] | None:
        """The interval that the outcome rests on."""
        return self.paired.interval(self.shown_alpha) if self.interval else None

    @property
    def seeds_needed(self) -> int | None:
        return self.paired.seeds_needed(self.alpha) if self.outcome == "unresolved" else None


def pair(
    arm: Mapping[int, float], baseline: Mapping[int, float], margin: float | None = None
) -> Paired | None:
    seeds = sorted(arm.keys() & baseline.keys())
    return Paired({seed: arm[seed] - baseline[seed] for seed in seeds}, margin) if seeds else None


def judge(family: Sequence[Paired], pending: int = 0) -> list[Judgement]:
    """Holm's procedure on paired t-tests. Those that it leaves are tested for equivalence, at the
    level at which it stopped. `pending` counts the family's comparisons that have no seeds yet."""
    p_values, judgements = [one.p_value() for one in family], {}
    left, p_holm = len(family) + pending, 0.0
    for rank, number in enumerate(sorted(range(len(family)), key=p_values.__getitem__)):
        one, alpha = family[number], ALPHA / left
        p_holm = max(p_holm, min(1.0, p_values[number] * (len(family) + pending - rank)))
        outcome: Outcome
        if not one.is_testable:
            outcome = "one seed" if len(one.by_seed) == 1 else "no variation"
        elif p_holm < ALPHA:
            outcome, left = "lower" if one.mean < 0 else "higher", left - 1
        else:
            outcome = "equivalent" if one.p_equivalent() < alpha else "unresolved"
        judgements[number] = Judgement(one, outcome, alpha, p_holm if one.is_testable else None)
    return [judgements[number] for number in range(len(family))]
