"""Simulate tuned studies whose truth is known, through satlab's own search and verdicts.

Only the training is made up. Each arm's loss is a bowl over the logarithms of its rates, whose best
values lie at random within 1.5 doublings of the default. satlab is told neither the bowl nor the
noise. docs/measurements.md has the result.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from satlab.errors import counted
from satlab.runs.tuning import Axis, Tuning, Values
from satlab.study.allowance import with_allowances
from satlab.study.bowl import Array, Bowl, bowl_of
from satlab.study.statistics import DECIDED, MIN_SEEDS, Judgement, Paired, judge_look, planned_level
from satlab.sweep import search

MAX_SEEDS, LEVEL = 12, 4.0
EFFECT = 3  # standard deviations of a paired difference
KEYS = ("optim.lr", "optim.adam_lr")


class Regime(NamedTuple):
    half: float  # the cost of half the best rate, in nats
    twice: float
    noise: float  # of a run

    def lopsided(self, u: Array) -> float:
        tilt = math.log(self.twice / self.half) / 2
        factors = np.exp(tilt * np.tanh(u) / math.tanh(1))
        return float(math.sqrt(self.half * self.twice) * (u**2 * factors).sum())


REGIMES = {"124M": Regime(0.007, 0.019, 0.0014), "1M": Regime(0.02, 0.035, 0.007)}
# Each gives the loss above the best, at u doublings from the best rates. None is divergence.
Shape = Callable[[Regime, Array], float | None]
SHAPES: dict[str, Shape] = {
    "lopsided": Regime.lopsided,
    "flat floor": lambda regime, u: regime.lopsided(np.sign(u) * np.maximum(0, abs(u) - 1)),
    "cliff": lambda regime, u: None if u[0] > 0.25 else regime.lopsided(u),
    "blow-up": lambda regime, u: 0.5 * (1 + u[0]) if u[0] > 0.25 else regime.lopsided(u),
    "slope to a cliff": lambda regime, u: None if u[0] > 0 else -regime.half * u[0],
    "interacting": lambda regime, u: regime.lopsided(np.array([u[0] + 0.7 * u[1], 0.7 * u[1]])),
    "idle key": lambda regime, u: regime.lopsided(u[:1]),
    "V": lambda regime, u: float(np.where(u > 0, regime.twice * u, -regime.half * u).sum()),
}


class Case(NamedTuple):
    name: str
    keys: int = 1
    shape: str = "lopsided"
    trial_noise: tuple[float, ...] = (1, 1)  # for each arm, as a multiple of its seeds' noise
    seed_shift: float = 0  # the standard deviation of a seed's own best rate, in doublings


CASES = (
    Case("One key"),
    Case("Two keys", 2),
    Case("A flat floor", 1, "flat floor"),
    Case("Divergence just past the best rate", 1, "cliff"),
    Case("The same, with two keys", 2, "cliff"),
    Case("A blow-up that finishes", 1, "blow-up"),
    Case("A straight slope to divergence", 1, "slope to a cliff"),
    Case("A sharp V", 1, "V"),
    Case("Two keys that interact", 2, "interacting"),
    Case("A second key that does nothing", 2, "idle key"),
    Case("Each seed has its own best rate", seed_shift=0.25),
    Case("Trials ten times as noisy", trial_noise=(10, 10)),
    Case("The same, with two keys", 2, trial_noise=(10, 10)),
    Case("Only one arm's trials ten times as noisy", trial_noise=(1, 10)),
    Case("Five arms, with trials ten times as noisy", trial_noise=(10,) * 5),
)


@dataclass(eq=False)
class Arm:
    case: Case
    regime: Regime
    draws: np.random.Generator
    best: Array
    level: float
    trial_noise: float
    tuning: Tuning
    losses: list[float | None] = field(default_factory=list)
    runs: int = 0

    def __post_init__(self) -> None:
        self.trial_shift = self.draws.normal(0, self.case.seed_shift)

    def train(self, values: Values, noise: float, shift: float) -> float | None:
        self.runs += 1
        u = np.log2(list(values.values())) - self.best - shift
        height = SHAPES[self.case.shape](self.regime, u)
        return None if height is None else self.level + height + self.draws.normal(0, noise)

    def train_trials(self) -> None:
        noise = self.regime.noise * self.trial_noise
        for trial in self.tuning.waiting:
            trial.loss = self.train(trial.values, noise, self.trial_shift)
            trial.status = "diverged" if trial.loss is None else "finished"

    def tune(self, is_guided: bool = False) -> None:
        while trials := search.first_trials(self.tuning, is_guided):
            self.tuning.trials += trials
            self.train_trials()
        self.tuning.values = search.best_values(self.tuning)

    def improve(self, judgement: Judgement, side: int, has_seeds_left: bool) -> bool:
        before = self.tuning.values
        has_changed = search.improve(self.tuning, "", judgement, side, has_seeds_left)
        self.train_trials()
        if self.tuning.values != before:
            self.losses = []
        return has_changed

    def add_seeds(self, count: int) -> None:
        assert self.tuning.values
        while len(self.losses) < count:
            shift = self.draws.normal(0, self.case.seed_shift)
            self.losses.append(self.train(self.tuning.values, self.regime.noise, shift))


class Outcome(NamedTuple):
    verdicts: list[str]
    runs: int
    trials: int


def simulate(case: Case, regime: Regime, effect: float, draws: np.random.Generator) -> Outcome:
    """Run one study until it is decided. `effect` is in standard deviations of a difference."""
    arms: list[Arm] = []
    keys = (KEYS[0], "optim.weight_decay") if case.shape == "idle key" else KEYS
    start: Values | None = dict.fromkeys(keys[: case.keys], 1.0)
    for noise in case.trial_noise:
        assert start
        level = LEVEL - bool(arms) * effect * regime.noise * math.sqrt(2)
        best = draws.uniform(-1.5, 1.5, case.keys)
        arms.append(Arm(case, regime, draws, best, level, noise, _tuning_from(start)))
        arms[-1].tune()
        start = arms[0].tuning.values
    verdicts = decide([(arm, arms[0]) for arm in arms[1:]], arms)
    return Outcome(verdicts, sum(a.runs for a in arms), sum(len(a.tuning.trials) for a in arms))


def decide(pairs: list[tuple[Arm, Arm]], arms: list[Arm]) -> list[str]:
    """Add trials or seeds round by round, as a sweep does, and return each pair's outcome."""
    level, seeds = planned_level(MIN_SEEDS, MAX_SEEDS, len(pairs)), dict.fromkeys(pairs, MIN_SEEDS)
    changed = set(arms)
    bowls: dict[Arm, Bowl] = {}
    while True:
        bowls |= {arm: bowl for arm in arms if arm in changed and (bowl := bowl_of(arm.tuning))}
        judgements = {}
        for both in pairs:
            for arm in both:
                arm.add_seeds(seeds[both])
            losses = enumerate(zip(both[0].losses, both[1].losses, strict=False))
            gaps = {seed: ours - theirs for seed, (ours, theirs) in losses if ours and theirs}
            fits = [(arm.tuning, bowls[arm]) for arm in both]
            paired = with_allowances(Paired(gaps or {0: 0.0}), fits, [*bowls.values()], len(pairs))
            judgements[both] = judge_look(paired, level, MIN_SEEDS)
        changed, before = set(), dict(seeds)
        for both, judgement in judgements.items():
            has_seeds_left = seeds[both] < MAX_SEEDS
            for side in judgement.blocking_sides():
                if both[side] not in changed and both[side].improve(
                    judgement, side, has_seeds_left
                ):
                    changed.add(both[side])
            if judgement.outcome not in DECIDED and has_seeds_left and not changed & set(both):
                seeds[both] += 1
        if not changed and seeds == before:
            return [judgement.outcome for judgement in judgements.values()]


def trials_on_a_ladder(regime: Regime, keys: int, draws: np.random.Generator) -> float:
    """Returns the mean trials of an arm at a later size, in a ladder of five sizes and two arms.

    Each size's best rates lie up to half a doubling below those of the size before.
    """
    case, start = Case("", keys), dict.fromkeys(KEYS[:keys], 1.0)
    sizes: list[list[Arm]] = []
    for _ in range(5):
        arms: list[Arm] = []
        for side in (0, 1):
            best = draws.uniform(-1.5, 1.5, keys)
            if sizes:
                below = sizes[-1][side]
                best, start = below.best - draws.uniform(0, 0.5, keys), below.tuning.values or {}
            level = LEVEL - side * EFFECT * regime.noise * math.sqrt(2)
            arms.append(Arm(case, regime, draws, best, level, 1, _tuning_from(start)))
            arms[-1].tune(is_guided=bool(sizes))
            start = arms[0].tuning.values or {}
        sizes.append(arms)
    decide([(arm, base) for base, arm in sizes], [arm for arms in sizes for arm in arms])
    return fmean(len(arm.tuning.trials) for arms in sizes[1:] for arm in arms)


def _tuning_from(start: Values) -> Tuning:
    return Tuning(axes={key: Axis(start=value, step=2) for key, value in start.items()}, seed=100)


def measure(case: Case, regime: Regime, studies: int) -> tuple[float, float, float]:
    """Returns the share of studies of equal arms with a false verdict, the share of those with an
    effect that find it, and the mean runs that these take."""
    draws = np.random.default_rng(0)
    equal, unequal = (
        [simulate(case, regime, effect, draws) for _ in range(studies)] for effect in (0, EFFECT)
    )
    return (
        fmean(bool({"lower", "higher"}.intersection(outcome.verdicts)) for outcome in equal),
        fmean(verdict == "lower" for outcome in unequal for verdict in outcome.verdicts),
        fmean(outcome.runs for outcome in unequal),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400, help="for each figure")
    parser.add_argument("--rows", type=int, nargs="*", default=range(len(CASES)), help="from 0")
    arguments = parser.parse_args()
    print(f"Each cell has {' and '.join(REGIMES)}.\n| Truth | False verdicts | Found | Runs |")
    for case in (CASES[row] for row in arguments.rows):
        measured = [measure(case, regime, arguments.studies) for regime in REGIMES.values()]
        cells = [
            ", ".join(format(figures[column], form) for figures in measured)
            for column, form in enumerate((".1%", ".1%", ".1f"))
        ]
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)
    for keys, (name, regime) in product((1, 2) if 0 in arguments.rows else (), REGIMES.items()):
        draws, ladders = np.random.default_rng(0), range(arguments.studies // 20 + 1)
        trials = fmean(trials_on_a_ladder(regime, keys, draws) for _ in ladders)
        print(f"{name}, {counted(keys, 'key')}: {trials:.1f} trials at each later size.")


if __name__ == "__main__":
    main()
