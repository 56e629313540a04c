"""Simulate studies whose truth is known, and count how often their verdicts are false.

Each comparison gets seeds until it is decided, as a sweep gives them, or three with `--fixed`.
docs/measurements.md has the result.
"""

import argparse
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import stats
from tabulate import tabulate

from satlab.study.statistics import MIN_SEEDS, Paired, judge, planned_level

MAX_SEEDS = 12
Noise = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]  # of mean 0 and variance 1
NOISES: dict[str, Noise] = {
    "normal": lambda draws, shape: draws.standard_normal(shape),
    "heavy tails": lambda draws, shape: draws.standard_t(3, shape) / np.sqrt(3),
    "skewed": lambda draws, shape: draws.exponential(size=shape) - 1,
    "one run in 20 is far worse": lambda draws, shape: (
        (draws.standard_normal(shape) + 10 * ((draws.random(shape) < 0.05) - 0.05)) / np.sqrt(5.75)
    ),
}


class Case(NamedTuple):
    name: str
    effects: Sequence[float]  # each arm's true difference from the baseline
    spreads: Sequence[float] = ()  # of each arm's own noise; by default the baseline's
    margin: float | None = None
    noise: str = "normal"


# The baseline's noise has this spread, so that a difference of two such arms has a spread of 1.
SPREAD = 0.5**0.5
CASES = (
    Case("No difference", [0]),
    Case("No difference, six arms", [0] * 6),
    Case("No difference, six unequal spreads", [0] * 6, [0.1, 0.3, 1, 2, 4, 7]),
    Case("An effect of 1.5", [1.5]),
    Case("An effect of 2", [2]),
    Case("An effect of 3", [3]),
    Case("Effects of 0, 2 and 3", [0, 2, 3]),
    Case("No difference, margin 2", [0], margin=2),
    Case("At the margin of 2", [2], margin=2),
    Case("At the margin of 1, three arms", [1, -1, 1], margin=1),
    Case("Heavy tails", [0], noise="heavy tails"),
    Case("Heavy tails, six unequal spreads", [0] * 6, [0.1, 0.3, 1, 2, 4, 7], noise="heavy tails"),
    Case("Skewed alike", [0], noise="skewed"),
    Case("Skewed, one arm 10 times as noisy", [0], [7], noise="skewed"),
    Case("Rare bad runs in a noisier arm", [0], [7], noise="one run in 20 is far worse"),
)


class Outcomes(NamedTuple):
    """Each array is [studies, arms]."""

    seeds: np.ndarray
    low: np.ndarray
    high: np.ndarray
    differences: np.ndarray  # with a last dimension for every seed that could have been used


def simulate(case: Case, studies: int, seed: int = 0) -> Outcomes:
    draws, arms = np.random.default_rng(seed), len(case.effects)
    spreads = np.array([SPREAD, *(case.spreads or [SPREAD] * arms)])[:, None]
    noise = NOISES[case.noise](draws, (studies, arms + 1, MAX_SEEDS)) * spreads
    differences = noise[:, 1:] - noise[:, :1] + np.array(case.effects)[:, None]
    level = planned_level(MIN_SEEDS, MAX_SEEDS, arms)
    seeds, low, high = (np.zeros((studies, arms)) for _ in range(3))
    is_open = np.ones((studies, arms), bool)
    for n in range(MIN_SEEDS, MAX_SEEDS + 1):
        seen = differences[..., :n]
        half = stats.t.isf(level / 2, n - 1) * seen.std(-1, ddof=1) / np.sqrt(n)
        seeds[is_open] = n
        low[is_open], high[is_open] = ((seen.mean(-1) + side * half)[is_open] for side in (-1, 1))
        is_open &= (low <= 0) & (high >= 0) & ~_is_equivalent(low, high, case.margin)
    return Outcomes(seeds, low, high, differences)


def _is_equivalent(low: np.ndarray, high: np.ndarray, margin: float | None) -> np.ndarray:
    return (low <= 0) & (high >= 0) & (np.maximum(-low, high) < (margin or 0))


def summary(case: Case, studies: int) -> dict[str, float]:
    (seeds, low, high, _), truth = simulate(case, studies), np.array(case.effects)
    equivalent = _is_equivalent(low, high, case.margin)
    false = (low > 0) & (truth <= 0) | (high < 0) & (truth >= 0)
    false |= equivalent & (abs(truth) >= (case.margin or 0))
    right = ((low > 0) | (high < 0) | equivalent) & ~false
    decidable = (truth != 0) | bool(case.margin)
    return {
        "false": false.any(1).mean(),
        "coverage": ((low <= truth) & (truth <= high)).all(1).mean(),
        "power": right[:, decidable].mean() if decidable.any() else np.nan,
        "seeds": seeds.mean(),
    }


# For studies with three seeds: each arm's true difference, in margins, and the noise of a run.
FIXED_TRUTHS: list[list[float]] = [
    [0] * 4,
    [1],
    [1] * 4,
    [0, 1],
    [0, 0, 1, -1],
    [0, 9, 9],
    [0.3, 1],
]
FIXED_NOISES = (0.1, 0.3, 1)


def simulate_fixed(truths: Sequence[float], noise: float, studies: int) -> tuple[float, float]:
    """Returns the shares of intervals that cover, and of studies with any false verdict."""
    draws, covered, mistaken = np.random.default_rng(0), [], []
    for _ in range(studies):
        baseline, *arms = draws.normal(0, noise, (len(truths) + 1, 3)) + draws.normal(0, 5, 3)
        gaps = (arm + truth - baseline for arm, truth in zip(arms, truths, strict=True))
        family = judge([Paired(dict(enumerate(own)), margin=1) for own in gaps])
        wrong = False
        for judged, truth in zip(family, truths, strict=True):
            interval = judged.interval
            assert interval
            covered.append(interval[0] < truth < interval[1])
            is_false = {"lower": truth >= 0, "higher": truth <= 0, "equivalent": abs(truth) >= 1}
            wrong |= is_false.get(judged.outcome, False)
        mistaken.append(wrong)
    return float(np.mean(covered)), float(np.mean(mistaken))


def print_fixed(studies: int) -> None:
    rows = [
        [str(truths), noise, *(f"{share:.1%}" for share in simulate_fixed(truths, noise, studies))]
        for truths, noise in product(FIXED_TRUTHS, FIXED_NOISES)
    ]
    headers = ["Truths", "Noise", "Intervals that cover", "Any false verdict"]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


def print_sequential(studies: int) -> None:
    rows = []
    for case in CASES:
        found = summary(case, studies)
        shares = (found[key] for key in ("false", "coverage", "power"))
        cells = ["" if np.isnan(share) else f"{share:.1%}" for share in shares]
        rows.append([case.name, *cells, f"{found['seeds']:.1f}"])
    headers = ["Truth", "Any false verdict", "All intervals hold", "Right verdicts", "Mean seeds"]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="three seeds for every comparison")
    parser.add_argument("--studies", type=int, help="100,000 by default, or 4,000 with --fixed")
    arguments = parser.parse_args()
    if arguments.fixed:
        print_fixed(arguments.studies or 4000)
    else:
        print_sequential(arguments.studies or 100_000)


if __name__ == "__main__":
    main()
