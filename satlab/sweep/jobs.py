"""Expand a command line, and the sweep file that it names, into distinct, labelled jobs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

from satlab.config.compose import COMPOSE_ERRORS, Composer
from satlab.config.overrides import Override, take_text, text_override
from satlab.errors import SatlabError
from satlab.files import digest
from satlab.spec.plan import AnyPlan, RunPlan
from satlab.sweep.file import SweepFile, find_sweep, read_sweep
from satlab.sweep.layering import Combination, from_command, from_sweep


@dataclass(frozen=True)
class PlannedJob(Generic[AnyPlan]):
    overrides: tuple[Override, ...]
    swept: dict[str, str]
    plan: AnyPlan

    @property
    def cell(self) -> dict[str, str]:
        """The swept values that neither its label nor its seed gives."""
        implied = ("seed",) if self.plan.config.arm else ("seed", "arch")
        return {key: value for key, value in self.swept.items() if key not in implied}

    @cached_property
    def arm(self) -> str:
        """A stand-in for the arm's hash before the data is prepared."""
        config = self.plan.config
        return self.plan.arm_hash(digest(config.model_dump(include=config.DATA_KEYS)))


@dataclass(frozen=True)
class Jobs(Generic[AnyPlan]):
    jobs: list[PlannedJob[AnyPlan]]
    is_sweep: bool
    notes: list[str]
    asked: list[PlannedJob[AnyPlan]]  # with the duplicates, under the labels that they were given
    sweep: SweepFile | None


def plan_jobs(composer: Composer, arguments: Sequence[str], multirun: bool) -> Jobs[RunPlan]:
    return expand(composer, composer.plan, arguments, multirun)


def expand(
    composer: Composer,
    plan: Callable[[Sequence[Override]], AnyPlan],
    arguments: Sequence[str],
    multirun: bool,
) -> Jobs[AnyPlan]:
    """Every job is validated and matched here, before any of them starts."""
    sweep_name, arguments = take_text(arguments, "sweep")
    command, faults = composer.parse(arguments)
    faults += _configure_hydra(composer, [one for one in command if one.key.startswith("hydra")])
    command = [one for one in command if not one.key.startswith("hydra")]
    is_sweep = multirun or sweep_name is not None
    if not is_sweep:
        faults += [
            f"{one.key} has several values. Add -m to sweep over them, or write a list as [a,b]."
            for one in command
            if len(one.choices) > 1
        ]
    try:
        combinations, sweep = _combine(composer, sweep_name, command)
    except SatlabError as error:
        raise SatlabError(*faults, *error.faults) from None
    jobs = []
    for overrides, swept, _ in combinations:
        try:
            jobs.append(PlannedJob(overrides, swept, plan(overrides)))
        except SatlabError as error:
            faults += error.faults
    if faults:
        raise SatlabError(*faults)
    distinct = _label(_drop_duplicates(jobs))
    notes = [note for combination in combinations for note in combination.notes]
    kept = {job.arm: job for job in distinct}
    first_names: dict[str, str] = {}
    for job in jobs:
        if first_names.setdefault(job.arm, _name(job)) != _name(job):
            label = kept[job.arm].plan.config.label
            notes.append(f"{_name(job)} is the same arm as {label}, so it is trained once.")
    if sweep and (tune := sweep.tune):
        if any(one.key == "optim.lr" for one in command):
            notes.append("optim.lr is given, so it is not tuned.")
            sweep = sweep.model_copy(update={"tune": None})
        elif any(job.plan.config.seed == tune.seed for job in jobs):
            raise SatlabError(
                f"Seed {tune.seed} picks the rates, and so would flatter them in the "
                "comparison. Use other seeds, or another seed in the sweep's tune block."
            )
    return Jobs(distinct, is_sweep, list(dict.fromkeys(notes)), jobs, sweep)


def _combine(
    composer: Composer, sweep_name: str | None, command: list[Override]
) -> tuple[list[Combination], SweepFile | None]:
    if sweep_name is None:
        return list(from_command(composer, command)), None
    path = find_sweep(sweep_name)
    sweep = read_sweep(path)
    if sweep.command != composer.command.name:
        raise SatlabError(
            f"{path} is a sweep for `satlab {sweep.command}`. Its key `command` says so."
        )
    return list(from_sweep(composer, path, sweep, command)), sweep


def _configure_hydra(composer: Composer, overrides: list[Override]) -> list[str]:
    faults = []
    for override in overrides:
        if len(override.choices) > 1:
            faults.append(f"{override.key} applies to the whole sweep. Give it one value.")
        try:
            composer.compose(override.choices[:1])
            composer.hydra_overrides.append(override.choices[0])
        except COMPOSE_ERRORS as error:
            faults.append(composer.explain(override, composer.compose([], with_hydra=True), error))
    return faults


def _drop_duplicates(jobs: list[PlannedJob[AnyPlan]]) -> list[PlannedJob[AnyPlan]]:
    """The jobs come in order of seed, so that a study that is cut short still has pairs."""
    distinct: dict[tuple[str, str, str, int], PlannedJob[AnyPlan]] = {}
    for job in jobs:
        config = job.plan.config
        distinct.setdefault((config.runs_dir, config.study, job.arm, config.seed), job)
    return sorted(distinct.values(), key=lambda job: job.plan.config.seed)


def _name(job: PlannedJob[AnyPlan], keys: Sequence[str] | None = None) -> str:
    """The job's label and the swept values of `keys`, by default all that its label leaves open."""
    shown = [key for key in job.cell if keys is None or key in keys]
    return ",".join([job.plan.config.label, *(f"{key}={job.swept[key]}" for key in shown)])


def _label(jobs: list[PlannedJob[AnyPlan]]) -> list[PlannedJob[AnyPlan]]:
    """Add to each label the swept overrides that tell it from its namesakes."""
    values: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for job in jobs:
        for key, value in job.swept.items():
            values[job.plan.config.label, key].add(value)
    labelled = []
    for job in jobs:
        label = _name(
            job, [key for key in job.swept if len(values[job.plan.config.label, key]) > 1]
        )
        if label != job.plan.config.label:
            plan = replace(job.plan, config=job.plan.config.model_copy(update={"arm": label}))
            overrides = (
                *(one for one in job.overrides if one.key != "arm"),
                text_override("arm", label),
            )
            job = replace(job, overrides=overrides, plan=plan)
        labelled.append(job)
    return labelled
