"""Give each arm the same search for its learning rate, or for any other numbers."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Generic

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, model_validator

from satlab.errors import SatlabError, counted
from satlab.log import log
from satlab.runs.job import ArmKey, Job, RunKey
from satlab.runs.record import BaseRecord
from satlab.runs.study import study_path, where_to_look
from satlab.runs.sweeps import Tuning
from satlab.spec.checks import validate
from satlab.spec.config import Arch, Budget, Fraction, NonNegative, RunConfig, Seed
from satlab.spec.plan import AnyPlan, BasePlan, RunPlan, make_plan
from satlab.sweep.rounds import Rounds

MAX_EXTENSIONS = 4
RATE = "optim.lr"
# Trials with other values of these would not be comparable.
UNTUNABLE = ("data", "tokenizer", "budget", "seed", "seq_len", "size", "match", "facts")

Values = Mapping[str, float]
References = Callable[[str], Arch]
# The trials that a search needs next, or its result, or None if every trial has diverged.
SearchState = Sequence[BasePlan] | Tuning | None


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
        return Tune.model_validate({key: value for key, value in self if key not in keys})


@dataclass(frozen=True)
class Search(Generic[AnyPlan]):
    """Tunes an arm's keys one after another, holding the others at their best values so far.

    The keys that are still to come are at their middle values. A search keeps no state but
    the trials' run folders, so it can resume from them.
    """

    plan: AnyPlan
    tune: Tune
    find: Callable[[AnyPlan], BaseRecord | None]
    # Needed to solve the model again when a tuned key changes its shape.
    references: References | None = None
    _trials: dict[str, AnyPlan] = field(default_factory=dict)

    def next(self) -> list[AnyPlan] | Tuning | None:
        """The trials that are needed now, or else the result. None if every trial diverged."""
        values = {key: grid[len(grid) // 2] for key, grid in self.tune.grids.items()}
        for key, grid in self.tune.grids.items():
            if len({self.trial(values | {key: at}).arm_hash("") for at in grid}) < len(grid):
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
            records = list(map(self.find, plans))
            done = [record for record in records if record and record.is_done]
            if len(done) < len(plans):
                return [plan for plan, own in zip(plans, records, strict=True) if own not in done]
            trials = [(value, record.val_loss) for value, record in zip(grid, done, strict=True)]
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
        if key != RATE and all(isinstance(at, int) for at in grid):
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


@dataclass
class Trials:
    """The searches of several arms, side by side."""

    arms: Mapping[ArmKey, Job]
    tune: Tune
    references: References
    states: dict[ArmKey, SearchState] = field(default_factory=dict)

    def rounds(self) -> Rounds:
        searches = {
            key: Search(job.plan, self.tune, partial(_record_of, job), self.references)
            for key, job in self.arms.items()
        }
        asked: set[RunKey] = set()
        while True:
            self.states = {key: search.next() for key, search in searches.items()}
            trials = [
                replace(self.arms[key], plan=plan)
                for key, state in self.states.items()
                if isinstance(state, list)
                for plan in state
            ]
            if not (new := [trial for trial in trials if trial.key not in asked]):
                break
            log.info(f"\nTuning: {counted(len(new), 'trial')} on seed {self.tune.seed}.")
            asked.update(trial.key for trial in new)
            yield new
        log.info("")
        for key, state in self.states.items():
            label = self.arms[key].plan.config.label
            log.info(f"{label}: {_describe(state, len(self.tune.grids) == 1)}")
        if trials:
            log.info(
                f"To follow the trials: satlab status {where_to_look(trials[0].plan.config)}\n"
                "The same command goes on from here."
            )


def _record_of(arm: Job, trial: BasePlan) -> BaseRecord | None:
    return replace(arm, plan=trial).record()


def _describe(state: SearchState, is_one_key: bool) -> str:
    if state is None:
        return "every trial diverged, so it is not run. Give the tune block lower values."
    if not isinstance(state, Tuning):
        values = (plan.config.label.rpartition("=")[2] for plan in state)
        return (
            f"waits for the trials at {', '.join(values)}." if is_one_key else "waits for trials."
        )
    sentences = []
    for stage in state.stages:
        losses = (
            f"{at:g}: {'diverged' if loss is None else f'{loss:.4f}'}" for at, loss in stage.trials
        )
        sentences.append(f"{stage.key}={stage.rate:g} ({', '.join(losses)}).")
        if stage.is_at_edge:
            sentences.append("That is still at the edge of the search.")
    return " ".join(sentences)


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
