"""A t-test that may be repeated after every seed, and stopped as soon as it decides.

Every look uses one level, as in Pocock's design. It is set so that the intervals of all looks
hold at once. A verdict is read off the interval, so it can only be false if an interval fails.
"""

from functools import cache

import numpy as np
from scipy import stats

from satlab.study.statistics import ALPHA, Judgement, Outcome, Paired

MIN_SEEDS = 3
SAMPLES, QUANTILES, REFINEMENTS = 40_000, 64, 3
# The simulation's error is about 0.3% of the level, which this share leaves room for.
SAFETY = 0.99


@cache
def level_of_each_look(min_seeds: int, max_seeds: int, alpha: float = ALPHA) -> float:
    """The level at which equal arms fail any look, from `min_seeds` on, with chance `alpha`."""
    looks = np.arange(min_seeds, max_seeds + 1)
    if len(looks) == 1:
        return alpha
    # NumPy promises to keep this generator's stream.
    draws = np.random.RandomState(0).standard_normal((SAMPLES, max_seeds))
    level = alpha / len(looks) ** 0.7
    for _ in range(REFINEMENTS):
        level = alpha / (len(looks) * _share_of_first_failures(draws, looks, level))
    return max(SAFETY * level, alpha / len(looks))


def _share_of_first_failures(draws: np.ndarray, looks: np.ndarray, level: float) -> float:
    """The chance that any look fails, over the sum of each one's chance.

    Plain simulation would see too few failures at a small level. So each sample is made to fail one
    look, and weighs 1 / (the number of looks that it fails), as in arXiv 1710.06965.
    """
    tails = (np.arange(QUANTILES) + 0.5) / QUANTILES * level / 2
    limits = _cosine(stats.t.isf(level / 2, looks - 1), looks)
    shares = []
    for seeds, rows in zip(looks, np.array_split(draws, len(looks)), strict=True):
        # A t-statistic is a function of the angle between the sample and (1, ..., 1).
        cosine = np.resize(_cosine(stats.t.isf(tails, seeds - 1), seeds), (len(rows), 1))
        first = rows[:, :seeds] - rows[:, :seeds].mean(1, keepdims=True)
        first *= np.sqrt(1 - cosine**2) / np.linalg.norm(first, axis=1, keepdims=True)
        length = np.linalg.norm(rows[:, :seeds], axis=1, keepdims=True)
        sample = np.hstack((length * (first + cosine / np.sqrt(seeds)), rows[:, seeds:]))
        sums, squares = (np.cumsum(one, axis=1)[:, looks - 1] for one in (sample, sample**2))
        failures = (sums**2 > limits**2 * looks * squares).sum(1)
        shares.append(np.mean(1 / np.maximum(failures, 1)))
    return float(np.mean(shares))


def _cosine(t: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    return t / np.sqrt(seeds - 1 + t**2)


def judge_look(paired: Paired, level: float, min_seeds: int) -> Judgement:
    outcome: Outcome
    if len(paired.by_seed) < min_seeds:
        outcome = "too few seeds"
    elif not paired.is_testable:
        outcome = "no variation"
    else:
        low, high = paired.interval(level)
        if low > 0 or high < 0:
            outcome = "lower" if high < 0 else "higher"
        elif paired.margin and -paired.margin < low and high < paired.margin:
            outcome = "equivalent"
        else:
            outcome = "unresolved"
    return Judgement(paired, outcome, level, p_holm=None, is_sequential=True)
