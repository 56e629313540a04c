"""Forecast a larger run, with an interval that rests on a test of the whole procedure.

The test leaves out the largest size, chooses a law and fits it without that size, and predicts it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import brentq

from satlab.study.ladders import laws
from satlab.study.ladders.ladder import Ladder, Pair, Rung, Scale
from satlab.study.ladders.laws import Kind, Prediction
from satlab.study.scaling import MIN_RANGE
from satlab.study.statistics import Paired

MAX_HELD_OUT_ERROR = 0.05
MAX_EXTRAPOLATION, MAX_WIDENING = 1e4, 300  # in compute, and in parameters
MAX_MULTIPLE = 1e3
# A law's error grows faster than the distance. `python -m benchmarks.ladders` tests these two.
ERROR_MARGIN, ERROR_GROWTH = 1.5, 1.5


class Range(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Difference:
    baseline: str
    target: Scale  # which follows from the runs that both arms have
    baseline_target: Scale
    nats: Range
    held_out_error: float  # in nats
    at_largest: float  # the plain alternative to a forecast
    at_largest_error: float  # of that alternative, in the same test
    multiple: tuple[float | None, float | None, float | None]  # of compute, and its interval


@dataclass(frozen=True)
class Forecast:
    ladder: Ladder
    target: Scale
    law: Kind
    predict: Prediction
    loss: Range
    held_out_error: float  # as a fraction of the loss
    differences: list[Difference]


class _Procedure(NamedTuple):
    law: Kind
    tested_law: Kind  # as chosen without the largest size


def _choose(ladders: Sequence[Ladder], targets: Mapping[str, Scale]) -> _Procedure:
    if all(laws.is_on_path(one, targets[one.name]) for one in ladders):
        smaller = [one.without_largest() for one in ladders]
        return _Procedure(laws.choose(ladders), laws.choose(smaller))
    return _Procedure("parameters and tokens", "parameters and tokens")


def refusal(ladder: Ladder, target: Scale) -> str | None:
    """Why the ladder cannot carry this forecast."""
    if not ladder.seeds:
        return "no seed has finished at every size"
    if (sizes := len(ladder.sizes)) <= laws.FITTED_SIZES:
        return f"it has {sizes} sizes, and needs {laws.FITTED_SIZES} to fit and one more to test"
    first, last = ladder.rungs[0], ladder.rungs[-1]
    if not ladder.has_sizes and target.params != last.scale.params:
        return "its runs have one size of model, and so say nothing about another"
    if last.scale.flops < MIN_RANGE * first.scale.flops:
        return f"its largest run has less than {MIN_RANGE} times the compute of its smallest"
    if not 0 < last.loss < first.loss or min(rung.loss for rung in ladder.rungs) <= 0:
        return "its loss is not positive and falling with compute"
    if (beyond := target.flops / last.scale.flops) > MAX_EXTRAPOLATION:
        return f"the target has {beyond:,.0f} times the compute of its largest run"
    if (wider := (target.params or 1) / (ladder.largest[0].scale.params or 1)) > MAX_WIDENING:
        return f"the target has {wider:,.0f} times the parameters of its largest run"
    can_leave_path = laws.can_fit(ladder.without_largest(), "parameters and tokens")
    if not can_leave_path and not laws.is_on_path(ladder, target):
        return (
            f"the target has {math.exp(ladder.off_path(target)):.3g} times the tokens that its "
            "runs lead to at that size. That takes several budgets for each size"
        )
    if target.flops < first.scale.flops:
        return "the target is smaller than its smallest run"
    return None


def make_forecasts(
    ladders: Sequence[Ladder], pairs: Sequence[Pair], target_of: Callable[[Ladder], Scale]
) -> tuple[list[Forecast], dict[str, str]]:
    """The forecasts, and by arm or pair the reason for each that is refused."""
    targets = {one.name: target_of(one) for one in ladders}
    refused = {one.name: why for one in ladders if (why := refusal(one, targets[one.name]))}
    if not all(
        laws.is_on_path(one, targets[one.name]) for one in ladders if one.name not in refused
    ):
        for one in ladders:
            if not laws.can_fit(one.without_largest(), "parameters and tokens"):
                refused.setdefault(one.name, "another arm needs a law that its runs cannot fit")
    if not (able := [one for one in ladders if one.name not in refused]):
        return [], refused
    procedure = _choose(able, targets)
    errors = {one.name: laws.relative_error(one, procedure.tested_law) for one in able}
    for name, error in errors.items():
        if error > MAX_HELD_OUT_ERROR:
            refused[name] = f"its smaller sizes miss the loss of its largest by {error:.1%}"
    sound = []
    for pair in (one for one in pairs if not any(side.name in refused for side in one)):
        if why := _refusal_of_pair(pair, target_of):
            name = f"The difference of {pair.arm.name} from {pair.baseline.name}"
            refused[name] = f"on the runs that both arms have, {why}"
        else:
            sound.append(pair)
    forecasts = []
    for ladder in (one for one in able if one.name not in refused):
        target, predict = targets[ladder.name], laws.fit(ladder, procedure.law)
        residuals = _residuals(ladder, predict)
        noise = _noise(_by_seed(ladder, procedure.law, target))
        if noise is None:
            noise = _noise_of_one_seed(ladder, procedure.law, target, residuals)
        missed = [*laws.held_out_errors(ladder, procedure.tested_law), *residuals]
        error = max(*map(abs, missed), errors[ladder.name] * predict(target))
        error += _noise_of_test(ladder, procedure.tested_law)
        loss = _range(predict(target), noise, error, _reach(ladder, target))
        differences = [_difference(one, target_of) for one in sound if one.arm.name == ladder.name]
        forecasts.append(
            Forecast(ladder, target, procedure.law, predict, loss, errors[ladder.name], differences)
        )
    return forecasts, refused


def _refusal_of_pair(pair: Pair, target_of: Callable[[Ladder], Scale]) -> str | None:
    if not pair.arm.rungs:
        return "it has no size at all"
    own, base = (refusal(side, target_of(side)) for side in pair)
    return own or base


def _difference(pair: Pair, target_of: Callable[[Ladder], Scale]) -> Difference:
    targets = {side.name: target_of(side) for side in pair}
    procedure = _choose(pair, targets)
    own_target, base_target = (targets[side.name] for side in pair)
    own, base = (laws.fit(side, procedure.law) for side in pair)
    ours, theirs = (_by_seed(side, procedure.law, targets[side.name]) for side in pair)
    noise = _noise({seed: ours[seed] - theirs[seed] for seed in ours})

    rungs = list(zip(pair.arm.rungs, pair.baseline.rungs, strict=True))
    held_out = [both for both in rungs if both[1] in pair.baseline.largest]
    own_test, base_test = (laws.fit(side.without_largest(), procedure.tested_law) for side in pair)
    missed = [own_test(a.scale) - base_test(b.scale) - (a.loss - b.loss) for a, b in held_out]
    unfitted = np.subtract(_residuals(pair.arm, own), _residuals(pair.baseline, base))
    error = max(map(abs, [*missed, *unfitted]))
    if noise is None:
        noise = _noise_of_one_seed(pair.baseline, procedure.law, base_target, unfitted.tolist())
    reach = _reach(pair.baseline, base_target)
    nats = _range(own(own_target) - base(base_target), noise, error, reach)

    before = [a.loss - b.loss for a, b in rungs if (a, b) not in held_out][-1]
    value, high, low = (_multiple(base, base_target, gap, own_target.flops) for gap in nats)
    return Difference(
        pair.baseline.name,
        own_target,
        base_target,
        nats,
        fmean(map(abs, missed)),
        rungs[-1][0].loss - rungs[-1][1].loss,
        fmean(abs(a.loss - b.loss - before) for a, b in held_out),
        (value, low, high),
    )


def _by_seed(ladder: Ladder, law: Kind, target: Scale) -> dict[int, float]:
    return {seed: laws.fit(ladder.with_seeds([seed]), law)(target) for seed in ladder.seeds}


def _noise(by_seed: dict[int, float]) -> float | None:
    """Half of the seeds' 95% interval."""
    if len(by_seed) < 2:
        return None
    low, high = Paired(by_seed).interval()
    return (high - low) / 2


def _noise_of_one_seed(ladder: Ladder, law: Kind, target: Scale, residuals: list[float]) -> float:
    """Half of a regression's 95% interval, which takes the scatter about the law for the noise."""
    freedom = max(1, len(residuals) - laws.FITTED_NUMBERS[law])
    scatter = math.sqrt(sum(one**2 for one in residuals) / freedom)
    forecast, shifts = laws.fit(ladder, law)(target), []
    for at, rung in enumerate(ladder.rungs):
        rungs = list(ladder.rungs)
        rungs[at] = Rung(rung.scale, {0: rung.loss + scatter})
        shifts.append(laws.fit(replace(ladder, rungs=rungs), law)(target) - forecast)
    return float(stats.t.ppf(0.975, freedom)) * math.hypot(*shifts)


def _noise_of_test(ladder: Ladder, law: Kind) -> float:
    """The held-out error's standard error. By luck, the seeds may hide that much of it."""
    errors = {n: fmean(laws.held_out_errors(ladder.with_seeds([n]), law)) for n in ladder.seeds}
    return Paired(errors).spread / math.sqrt(len(errors))


def _residuals(ladder: Ladder, predict: Prediction) -> list[float]:
    return [predict(rung.scale) - rung.loss for rung in ladder.rungs]


def _reach(ladder: Ladder, target: Scale) -> float:
    """How far the target lies beyond the ladder, in units of how far the test reached."""
    smaller = ladder.without_largest()

    def along(count: Callable[[Scale], float]) -> float:
        most, most_tested, most_fitted = (
            max(count(rung.scale) for rung in rungs)
            for rungs in (ladder.rungs, ladder.largest, smaller.rungs)
        )
        tested = math.log(most_tested / most_fitted)
        return math.log(count(target) / most) / max(tested, math.log(1.25))

    # A larger model is far from the ladder even if it trains on few tokens.
    return max(along(lambda scale: scale.flops), along(lambda scale: scale.params or 1))


def _range(value: float, noise: float, error: float, reach: float) -> Range:
    """The noise, widened by the law's error as it may have grown at the target."""
    half = noise + ERROR_MARGIN * error * max(1.0, reach) ** ERROR_GROWTH
    return Range(value, value - half, value + half)


def _multiple(base: Prediction, target: Scale, gap: float, own_flops: float) -> float | None:
    """The compute at which the baseline has moved by `gap`, over the arm's, if in reach."""
    wanted, bound = base(target) + gap, math.log(MAX_MULTIPLE)

    def excess(logarithm: float) -> float:
        return base(target.times(math.exp(logarithm))) - wanted

    if not excess(-bound) > 0 > excess(bound):
        return None
    return math.exp(brentq(excess, -bound, bound)) * target.flops / own_flops
