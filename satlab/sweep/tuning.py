"""Give each arm the same search for its learning rate, or for any other numbers."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Generic

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, model_validator

from satlab.errors import SatlabError
from satlab.runs.record import BaseRecord
from satlab.runs.study import study_path
from satlab.runs.sweeps import Tuning
from satlab.spec.checks import validate
from satlab.spec.config import Arch, Budget, Fraction, NonNegative, RunConfig, Seed
from satlab.spec.plan import AnyPlan, RunPlan, make_plan

MAX_EXTENSIONS = 4
RATE = "optim.lr"
# Trials with other values of these would not be comparable.
UNTUNABLE = ("data", "tokenizer", "budget", "seed", "seq_len", "size", "match", "facts")

Values = Mapping[str, float]
References = Callable[[str], Arch]


def _has_an_interior(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(set(values)) < 3:
        raise ValueError("it needs at least three values, so that the best can lie inside")
    return tuple(sorted(set(values)))


Whole = Annotated[int, Field(strict=True, ge=0)]
Grid = Annotated[tuple[Whole | NonNegative, ...], AfterValidator(_has_an_interior)]


class Tune(BaseModel):
    """Every key but these three is a key of the config, with the values to try."""

    model_config = ConfigDict(frozen=True, extra="allow")
    __pydantic_extra__: dict[str, Grid]

    seed: Seed = 100
    budget_share: Annotated[Fraction, Field(gt=0)] = 0.2
    carry: StrictBool = False  # tune each arm's smallest run alone, and use its values for all

    @property
    def grids(self) -> dict[str, tuple[float, ...]]:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _has_keys(self) -> "Tune":
        if not self.grids:
            raise ValueError("it needs a key to tune, such as optim.lr")
        if 0 in self.grids.get(RATE, ()):
            raise ValueError("every optim.lr must be above 0")
        if refused := [key for key in self.grids if key.partition(".")[0] in UNTUNABLE]:
            raise ValueError(f"{refused[0]} changes the task, so it belongs in the grid")
        return self

    def without(self, keys: set[str]) -> "Tune | None":
        if not self.grids.keys() - keys:
            return None
        return Tune.model_validate({key: one for key, one in self if key not in keys})


@dataclass(frozen=True)
class Search(Generic[AnyPlan]):
    """One key at a time, with the best values so far and the later keys at their middle ones.

    A search keeps no state but the trials' run folders, so it can resume from them.
    """

    plan: AnyPlan
    tune: Tune
    find: Callable[[AnyPlan], BaseRecord | None]
    references: References | None = None  # which any key but the rate needs
    _trials: dict[str, AnyPlan] = field(default_factory=dict)

    def next(self) -> list[AnyPlan] | Tuning | None:
        """The trials that are needed now, or else the result. None if every trial diverged."""
        values = {key: grid[len(grid) // 2] for key, grid in self.tune.grids.items()}
        for key, grid in self.tune.grids.items():
            if len({self.trial(values | {key: one}).arm_hash("") for one in grid}) < len(grid):
                raise SatlabError(
                    f"{key} changes nothing for {self.plan.config.label}, so the arms would not "
                    "be tuned with equal effort. Take it out of the tune block."
                )
        stages = []
        for key in values:
            if not isinstance(found := self._search(key, values), Tuning):
                return found
            stages.append(found)
            values[key] = found.rate
        return stages[0].model_copy(update={"further": stages[1:]})

    def _search(self, key: str, others: Values) -> list[AnyPlan] | Tuning | None:
        grid = list(self.tune.grids[key])
        while True:
            plans = [self.trial({**others, key: value}) for value in grid]
            pairs = [(plan, self.find(plan)) for plan in plans]
            if missing := [plan for plan, one in pairs if not one or not one.is_done]:
                return missing
            trials = [(at, one.val_loss) for at, (_, one) in zip(grid, pairs, strict=True) if one]
            best, loss = min(trials, key=lambda trial: math.inf if trial[1] is None else trial[1])
            is_spent = len(grid) == len(self.tune.grids[key]) + MAX_EXTENSIONS
            if is_spent or (further := self._beyond(key, others, grid, best)) is None:
                steps = plans[grid.index(best)].steps
                found = Tuning(key=key, rate=best, trials=trials, seed=self.tune.seed, steps=steps)
                return None if loss is None else found
            grid = sorted([*grid, further])

    def _beyond(self, key: str, others: Values, grid: list[float], best: float) -> float | None:
        """The next value past the edge at which the best lies, if the config allows one."""
        if grid[0] < best < grid[-1] or best == 0:
            return None
        value = float(f"{best * best / (grid[1] if best == grid[0] else grid[-2]):.6g}")
        if key != RATE and all(isinstance(one, int) for one in grid):
            value = round(value)
        with suppress(SatlabError):
            self.trial({**others, key: value})
            return None if value in grid else value
        return None

    def trial(self, values: Values) -> AnyPlan:
        """A trial belongs to a study of its own, inside the study's folder."""
        name = ",".join(f"{key}={value:g}" for key, value in values.items())
        if name not in self._trials:
            plan = with_values(self.plan, values, self.references)
            config, steps = plan.config, max(1, round(self.tune.budget_share * plan.steps))
            changes = {
                "arm": f"{config.label},{name}",
                "seed": self.tune.seed,
                "fresh": False,
                "budget": Budget(steps=steps),
                "runs_dir": str(study_path(config.runs_dir, config.study)),
                "study": f"{config.study}-tuning",
            }
            self._trials[name] = replace(
                plan, config=config.model_copy(update=changes), steps=steps
            )
        return self._trials[name]


def with_values(plan: AnyPlan, values: Values, references: References | None = None) -> AnyPlan:
    """Any key but the rate may change the model or its steps, so the run is then planned anew."""
    if set(values) == {RATE}:
        optim = plan.config.optim.model_copy(update={"lr": float(values[RATE])})
        return replace(plan, config=plan.config.model_copy(update={"optim": optim}))
    if not isinstance(plan, RunPlan) or not references:
        raise SatlabError("Only `satlab train` can tune other keys than optim.lr.")
    raw = plan.config.model_dump(mode="json")
    for key, value in values.items():
        *sections, name = key.split(".")
        owner: Any = raw
        for section in sections:
            if not isinstance(owner := owner.get(section), dict):
                raise SatlabError(f"The tune block names {key}, which is not a key of the config.")
        owner[name] = value
    config = validate(raw, RunConfig)
    if "batch.tokens" in values and config.budget.steps:
        raise SatlabError("To tune batch.tokens, give budget.tokens and not budget.steps.")
    replanned: Any = make_plan(config, references(config.match.reference))
    hashes = {plugin.name: plugin.source_sha256 for plugin in plan.all_plugins}  # as in its study
    return replanned.with_plugins(lambda own: replace(own, source_sha256=hashes[own.name]))
