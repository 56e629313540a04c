"""Give each arm the same search for its learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Generic

from pydantic import Field, field_validator

from satlab.runs.record import BaseRecord
from satlab.runs.study import study_path
from satlab.runs.sweeps import Tuning
from satlab.spec.config import Budget, Fraction, Positive, Section, Seed
from satlab.spec.plan import AnyPlan

MAX_EXTENSIONS = 4


class Tune(Section):
    rates: Annotated[tuple[Positive, ...], Field(alias="optim.lr")]
    seed: Seed = 100
    budget_share: Annotated[Fraction, Field(gt=0)] = 0.2

    @field_validator("rates")
    @classmethod
    def _has_an_interior(cls, rates: tuple[float, ...]) -> tuple[float, ...]:
        if len(set(rates)) < 3:
            raise ValueError("it needs three rates or more, so that the best can lie inside")
        return tuple(sorted(set(rates)))


@dataclass(frozen=True)
class Search(Generic[AnyPlan]):
    """A search keeps no state but the trials' run folders, so it can resume from them."""

    plan: AnyPlan
    tune: Tune
    find: Callable[[AnyPlan], BaseRecord | None]

    def next(self) -> list[AnyPlan] | Tuning | None:
        """The trials that are needed now, or else the result. None if every trial diverged."""
        rates = list(self.tune.rates)
        while True:
            records = [self.find(self.trial(rate)) for rate in rates]
            pairs = list(zip(rates, records, strict=True))
            if missing := [self.trial(rate) for rate, one in pairs if not one or not one.is_done]:
                return missing
            trials = [(rate, one.val_loss) for rate, one in pairs if one]
            best, loss = min(trials, key=lambda trial: math.inf if trial[1] is None else trial[1])
            if rates[0] < best < rates[-1] or len(rates) == len(self.tune.rates) + MAX_EXTENSIONS:
                found = Tuning(rate=best, trials=trials, seed=self.tune.seed, steps=self._steps)
                return None if loss is None else found
            neighbour = rates[1] if best == rates[0] else rates[-2]
            rates = sorted([*rates, float(f"{best * best / neighbour:.6g}")])

    def trial(self, rate: float) -> AnyPlan:
        """A trial belongs to a study of its own, inside the study's folder."""
        config = self.plan.config
        changes = {
            "arm": f"{config.label},optim.lr={rate:g}",
            "seed": self.tune.seed,
            "fresh": False,
            "budget": Budget(steps=self._steps),
            "runs_dir": str(study_path(config.runs_dir, config.study)),
            "study": f"{config.study}-tuning",
        }
        shorter = replace(self.plan, config=config.model_copy(update=changes), steps=self._steps)
        return at_rate(shorter, rate)

    @property
    def _steps(self) -> int:
        return max(1, round(self.tune.budget_share * self.plan.steps))


def at_rate(plan: AnyPlan, rate: float) -> AnyPlan:
    optim = plan.config.optim.model_copy(update={"lr": rate})
    return replace(plan, config=plan.config.model_copy(update={"optim": optim}))
