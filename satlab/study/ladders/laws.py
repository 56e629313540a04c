"""Fit a ladder's losses by a law in compute, or in parameters and tokens, and test the fit."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from statistics import fmean
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, nnls

from satlab.study.ladders.ladder import Ladder, Scale
from satlab.study.scaling import fit_law

Kind = Literal["parameters and tokens", "compute"]
Prediction = Callable[[Scale], float]

FITTED_SIZES = 3
FITTED_NUMBERS: dict[Kind, int] = {"compute": 3, "parameters and tokens": 5}
# Within this factor in tokens, runs lie on one path. Then the terms of the law in parameters and
# tokens cannot be told apart, and the law in compute says nothing of runs beside the path.
PATH_WIDTH = math.log(1.5)
HUBER_DELTA = 1e-3
STARTING_EXPONENTS = (0.05, 0.1, 0.2, 0.35, 0.6, 1.0)


def fit(ladder: Ladder, kind: Kind) -> Prediction:
    """Fit the means over the seeds."""
    losses = [rung.loss for rung in ladder.rungs]
    if kind == "parameters and tokens":
        return _fit_parameters_and_tokens([rung.scale for rung in ladder.rungs], np.array(losses))
    law = fit_law([rung.scale.flops for rung in ladder.rungs], losses)
    return lambda scale: float(law.loss(scale.flops))


def _fit_parameters_and_tokens(scales: Sequence[Scale], losses: NDArray[np.float64]) -> Prediction:
    """loss = E + A / N^alpha + B / D^beta, by Huber's loss on its logarithm (arXiv 2203.15556)."""
    counts = np.array([(scale.params, scale.tokens) for scale in scales], np.float64)
    unit = np.exp(np.log(counts).mean(0))

    def terms(exponents: Sequence[float], at: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.column_stack((np.ones(len(at)), (at / unit) ** -np.array(exponents)))

    def errors(law: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.log(terms(law[3:].tolist(), counts) @ law[:3] / losses)

    # For given exponents the rest is linear, which makes a grid of starts cheap.
    starts = {
        one: nnls(terms(one, counts), losses) for one in product(STARTING_EXPONENTS, repeat=2)
    }
    exponents = min(starts, key=lambda one: starts[one][1])
    law = least_squares(
        errors,
        [*np.maximum(starts[exponents][0], 1e-6), *exponents],
        bounds=(0, [np.inf] * 3 + [2, 2]),
        loss="huber",
        f_scale=HUBER_DELTA,
        ftol=1e-12,
        gtol=1e-14,
    ).x
    return lambda scale: float(
        terms(law[3:], np.array([[scale.params, scale.tokens]]))[0] @ law[:3]
    )


def can_fit(ladder: Ladder, kind: Kind) -> bool:
    if len(ladder.sizes) < FITTED_SIZES:
        return False
    if kind == "compute":
        return True
    offsets = [ladder.off_path(rung.scale) for rung in ladder.rungs]
    return len(offsets) > 5 and max(offsets) - min(offsets) >= PATH_WIDTH


def is_on_path(ladder: Ladder, target: Scale) -> bool:
    offsets = [ladder.off_path(rung.scale) for rung in ladder.rungs]
    return min(offsets) - PATH_WIDTH <= ladder.off_path(target) <= max(offsets) + PATH_WIDTH


def choose(ladders: Sequence[Ladder]) -> Kind:
    """The law that best predicts the largest size from the others, where there are enough of them.

    All arms get one kind of law, so that what it misses cancels in their differences.
    """
    kinds: list[Kind] = ["parameters and tokens", "compute"]
    able = [kind for kind in kinds if all(can_fit(one, kind) for one in ladders)]
    smaller = [one.without_largest() for one in ladders]
    testable = [kind for kind in able if all(can_fit(one, kind) for one in smaller)]

    def error(kind: Kind) -> float:
        return fmean(relative_error(one, kind) for one in ladders)

    return min(testable, key=error) if len(testable) > 1 else able[0]


def held_out_errors(ladder: Ladder, kind: Kind) -> list[float]:
    """Predicted minus true, for each rung of the largest size, from a fit that has not seen it."""
    predict = fit(ladder.without_largest(), kind)
    return [predict(rung.scale) - rung.loss for rung in ladder.largest]


def relative_error(ladder: Ladder, kind: Kind) -> float:
    errors = zip(held_out_errors(ladder, kind), ladder.largest, strict=True)
    return fmean(abs(error) / rung.loss for error, rung in errors)
