"""Fit loss = floor + scale * FLOPs^-exponent over an arm's sizes or budgets.

Each seed has a fit of its own, and intervals are over seeds, as the verdicts' are.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize_scalar, nnls

from satlab.study.arms import Arm
from satlab.study.comparison import Comparison
from satlab.study.metric import Metric
from satlab.study.statistics import Paired

MIN_POINTS = 4  # one more than the law has parameters
MIN_RANGE = 4
EXPONENTS = np.geomspace(0.005, 2, 40)
RECIPE = {
    "arch", "match", "param", "data", "tokenizer", "optim", "schedule", "objective",
    "mask_documents", "z_loss",
}  # fmt: skip
WITH_SIZE = {"optim": {"lr", "adam_lr"}, "data": {"max_tokens", "workers"}}
# Branches share their steps of warm-up, which are then another share of each budget.
WITH_BUDGET = WITH_SIZE | {"schedule": {"warmup"}}

Array = NDArray[np.float64]


class Law(NamedTuple):
    floor: float
    scale: float  # the loss above the floor at `unit` FLOPs
    exponent: float
    unit: float
    residual: float  # root mean square

    def loss(self, flops: ArrayLike) -> Array:
        return (
            self.floor + self.scale * (np.asarray(flops, np.float64) / self.unit) ** -self.exponent
        )

    def flops(self, loss: float) -> float:
        """Infinite for a loss that it never reaches."""
        if loss <= self.floor:
            return np.inf
        with np.errstate(over="ignore"):
            return float(
                self.unit * np.float64(self.scale / (loss - self.floor)) ** (1 / self.exponent)
            )


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Curve:
    name: str
    arms: list[Arm]  # by compute
    laws: dict[int, Law]  # by seed
    refusal: str | None

    @property
    def is_at_bound(self) -> bool:
        """Seeds that are all held at one bound would look as if they agreed."""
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


class Equivalence(NamedTuple):
    arm: Arm
    baseline: str
    ratio: Estimate | None  # the baseline's compute for the arm's loss, over the arm's
    is_extrapolated: bool


@dataclass(frozen=True)
class Scaling:
    curves: list[Curve]
    equivalences: list[Equivalence]


def fit_law(flops: Sequence[float], losses: Sequence[float]) -> Law:
    """Least squares. For a given exponent, the other two are linear, and not negative."""
    amounts = np.array(flops, np.float64)
    unit = float(np.exp(np.log(amounts).mean()))

    def solve(exponent: float) -> tuple[Array, float]:
        columns = np.column_stack((np.ones(len(flops)), (amounts / unit) ** -exponent))
        return nnls(columns, np.array(losses))

    best = int(np.argmin([solve(exponent)[1] for exponent in EXPONENTS]))
    bounds = EXPONENTS[max(0, best - 1)], EXPONENTS[min(len(EXPONENTS) - 1, best + 1)]
    exponent = minimize_scalar(lambda x: solve(x)[1] ** 2, bounds=bounds, options={"xatol": 1e-9}).x
    (floor, scale), norm = solve(exponent)
    return Law(float(floor), float(scale), float(exponent), unit, norm / len(flops) ** 0.5)


def estimate(by_seed: dict[int, float]) -> Estimate:
    paired = Paired(by_seed)
    return Estimate(paired.mean, paired.interval() if len(by_seed) > 1 else None)


def compute_ratio(arm: dict[int, Law], baseline: dict[int, Law], flops: float) -> Estimate | None:
    """The ratio uses both fits, so what the law misses cancels. It is None if the baseline's fit
    never gets there."""
    seeds = sorted(arm.keys() & baseline.keys())
    ratios = [baseline[seed].flops(float(arm[seed].loss(flops))) / flops for seed in seeds]
    if not seeds or not all(0 < ratio < 1e6 for ratio in ratios):
        return None
    mean, interval = estimate(dict(zip(seeds, np.log(ratios).tolist(), strict=True)))
    return Estimate(
        float(np.exp(mean)), interval and (float(np.exp(interval[0])), float(np.exp(interval[1])))
    )


def fit_scaling(comparison: Comparison) -> Scaling:
    curves = [_fit_curve(name, arms) for name, arms in series_of(comparison.arms)]
    pairs = [(row.arm, row.baseline) for row in comparison.rows if row.is_comparable]
    equivalences = []
    for curve, base in permutations((one for one in curves if one.laws), 2):
        compared = {arm for arm, baseline in pairs if baseline in base.arms}
        same_tokens = curve.arms[0].first.val_fingerprint == base.arms[0].first.val_fingerprint
        for arm in curve.arms if same_tokens and compared.issuperset(curve.arms) else ():
            ratio = compute_ratio(curve.laws, base.laws, arm.flops)
            within = ratio and base.arms[0].flops <= ratio.mean * arm.flops <= base.arms[-1].flops
            equivalences.append(Equivalence(arm, base.name, ratio, not within))
    return Scaling(curves, equivalences)


def series_of(arms: Sequence[Arm]) -> Iterator[tuple[str, list[Arm]]]:
    """Arms of one name and recipe, at several sizes or budgets."""
    series: dict[tuple[str, str], list[Arm]] = {}
    for key, own in _by_recipe(arms, WITH_BUDGET).items():
        has_twins = len({arm.flops for arm in own}) < len(own)
        series |= _by_recipe(own, WITH_SIZE) if has_twins else {key: own}
    ladders = {key: own for key, own in series.items() if len({arm.flops for arm in own}) > 1}
    uses = Counter(name for name, _ in ladders)
    for (name, _), own in ladders.items():
        own.sort(key=lambda arm: arm.flops)
        yield name if uses[name] == 1 else f"{own[0].label} and larger", own


def _by_recipe(arms: Sequence[Arm], free: dict[str, set[str]]) -> dict[tuple[str, str], list[Arm]]:
    found = defaultdict(list)
    for arm in arms:
        name = arm.roles[0].name if arm.roles else arm.first.arm.partition(",")[0]
        found[name, arm.config.model_dump_json(include=RECIPE, exclude=free)].append(arm)
    return found


def series_obstacle(arms: Sequence[Arm]) -> str | None:
    """Why no one law can describe these arms."""
    if len({(arm.first.params, arm.flops) for arm in arms}) < len(arms):
        return "several of its arms have the same size and budget"
    texts = {(a.first.val_fingerprint, a.first.definition.get("mask_documents")) for a in arms}
    return "its runs are scored on different tokens" if len(texts) > 1 else None


def _fit_curve(name: str, arms: list[Arm]) -> Curve:
    losses = [Metric().values(arm) for arm in arms]
    seeds = sorted(set.intersection(*map(set, losses)))
    flops = [arm.flops for arm in arms]
    laws, refusal = {}, None
    if (points := len(set(flops))) < MIN_POINTS:
        refusal = f"it has {points} sizes or budgets, and a fit needs {MIN_POINTS}"
    elif obstacle := series_obstacle(arms):
        refusal = obstacle
    elif flops[-1] < MIN_RANGE * flops[0]:
        refusal = f"its largest run has less than {MIN_RANGE} times the compute of its smallest"
    elif not seeds:
        refusal = "no seed has finished at every size or budget"
    else:
        laws = {seed: fit_law(flops, [own[seed] for own in losses]) for seed in seeds}
        if not all(law.scale > 0 for law in laws.values()):
            laws, refusal = {}, "its loss does not fall with compute"
    return Curve(name, arms, laws, refusal)
