"""How much of a difference's uncertainty comes from the validation text, and how much from seeds.

The differences form a table of seeds by stretches of text. A two-way analysis of variance splits
it into what a seed adds everywhere, what a stretch adds on every seed, and the rest.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from satlab.runs.evaluations import saved_findings
from satlab.runs.record import Stretches
from satlab.study.arms import Arm, Run
from satlab.study.comparison import Row
from satlab.study.metric import Metric


class Errors(NamedTuple):
    """The standard errors of a mean difference."""

    seeds: float  # on which its interval rests
    text: float  # which further seeds would not lower

    @property
    def text_share(self) -> float:
        return self.text**2 / (self.text**2 + self.seeds**2)


def errors_of(row: Row) -> Errors | None:
    """Only a difference in the final validation loss has them, and only from two seeds on."""
    if row.metric != Metric(direction=row.metric.direction) or not row.paired:
        return None
    seeds = list(row.paired.by_seed)
    ours, theirs = _stretches(row.arm, seeds), _stretches(row.baseline, seeds)
    if not row.paired.is_testable or not all([*ours, *theirs]):
        return None
    variance = text_variance(ours, theirs)
    if variance is None:
        return None
    return Errors(row.paired.spread / math.sqrt(len(seeds)), math.sqrt(variance))


def text_variance(
    arm: Sequence[Sequence[Stretches]], baseline: Sequence[Sequence[Stretches]]
) -> float | None:
    """The variance of the mean difference over other texts. Each side is by seed, then source."""
    variance = 0.0
    for number, source in enumerate(arm[0]):
        if len(source.tokens) < 2:
            return None
        ours, theirs = (np.array([run[number].nats for run in side]) for side in (arm, baseline))
        variance += source.weight**2 * _between_stretches(ours - theirs, np.array(source.tokens))
    return variance


def _between_stretches(nats: NDArray[np.float64], tokens: NDArray[np.int64]) -> float:
    seeds, stretches = nats.shape
    # Stretches may differ in their scored tokens, so each counts by its nats beyond its share.
    excess = (nats - nats.sum(1, keepdims=True) * tokens / tokens.sum()) / tokens.mean()
    shared = excess.mean(0)
    noise = np.sum((excess - shared) ** 2) / ((seeds - 1) * (stretches - 1))
    return max(0.0, float(shared.var(ddof=1) - noise / seeds)) / stretches


def _stretches(arm: Arm, seeds: Sequence[int]) -> list[list[Stretches]]:
    runs = {run.record.seed: run for run in arm.runs}
    return [runs[seed].record.val_stretches or _evaluated(runs[seed]) for seed in seeds]


def _evaluated(run: Run) -> list[Stretches]:
    """`satlab eval` supplies them for a run that did not record any."""
    finding = saved_findings(run.folder, run.record.steps).get("loss", {})
    return [Stretches.model_validate(one) for one in finding.get("stretches", ())]
