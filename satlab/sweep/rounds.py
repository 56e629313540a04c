"""Run a sweep: tune its arms' rates if it asks for that, record it, and launch its seeds."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from satlab.config.compose import Composer
from satlab.errors import FAILED, counted
from satlab.log import log
from satlab.runs.record import BaseRecord
from satlab.runs.study import study_path
from satlab.runs.sweeps import Intent, Role, Sweep, Tuning, save_sweep
from satlab.runs.task import Task
from satlab.spec.config import BaseConfig
from satlab.spec.plan import AnyPlan, BasePlan, RunPlan
from satlab.sweep.branches import launch_branches, on_trunks
from satlab.sweep.deciding import check_plan, run_until_decided
from satlab.sweep.jobs import Jobs, tuned_arms
from satlab.sweep.launching import launch
from satlab.sweep.tuning import Search, Tune, with_values

UNDER_WAY = {"queued", "running", "waiting"}

ArmKey = tuple[Path, str]  # its study, and the planned job's stand-in for a hash
State = list[BasePlan] | Tuning | None  # of its search


def run_sweep(
    composer: Composer, planned: Jobs[RunPlan], tasks: Sequence[Task[RunPlan]], command: str
) -> tuple[int, Sequence[Task]]:
    """Returns the exit status, and the tasks that were launched at their tuned rates."""
    keys = [(task.study, job.arm) for job, task in zip(planned.jobs, tasks, strict=True)]
    if planned.seeds:  # so that a plan without a comparison costs no tuning trial
        by_key = dict(zip(keys, tasks, strict=True))
        check_plan(sweeps_of(planned, lambda key, _: {"arm_hash": by_key[key].arm_hash}, command))
    states: dict[ArmKey, State] = {}
    outcomes: Counter[str] = Counter()
    if planned.sweep and (tune := planned.sweep.tune):
        untuned, in_place = dict(zip(keys, tasks, strict=True)), tuned_arms(planned)
        tried = {key: task for key, task in untuned.items() if in_place[key[1]] == key[1]}
        states, outcomes = tune_rates(composer, tried, tune)
        for study, arm in untuned.keys() - tried.keys():
            states[study, arm] = source = states[study, in_place[arm]]
            if isinstance(source, Tuning):
                label = tried[study, in_place[arm]].plan.config.label
                states[study, arm] = source.model_copy(update={"carried_from": label})
        tasks = [
            replace(task, plan=with_values(task.plan, found.values, composer.reference))
            if isinstance(found := states[key], Tuning)
            else task
            for key, task in zip(keys, tasks, strict=True)
        ]
        if planned.has_branches:  # Tuning may have set the warm-up anew.
            plans = on_trunks([task.plan for task in tasks])
            tasks = [replace(task, plan=plan) for task, plan in zip(tasks, plans, strict=True)]
    arms = dict(zip(keys, tasks, strict=True))
    sweeps = sweeps_of(
        planned, lambda key, _: role_fields(arms[key], states.get(key), key in states), command
    )
    if states:
        tasks = [
            task for key, task in zip(keys, tasks, strict=True) if isinstance(states[key], Tuning)
        ]
    start = launch_branches if planned.has_branches else launch
    if planned.seeds:
        ended, tasks = run_until_decided(composer, planned.seeds, sweeps, tasks, start)
    else:
        for study, sweep in sweeps.items():
            save_sweep(study, sweep)
        ended = start(composer, tasks) if tasks else Counter()
    if tasks:
        where = where_to_look(tasks[0].plan.config)
        log.info(f"\nRuns: {', '.join(f'{number} {status}' for status, number in ended.items())}.")
        if UNDER_WAY & set(ended):
            log.info(f"To follow them: satlab status {where}")
        log.info(f"To compare them: satlab compare {where}")
        outcomes += ended
    return FAILED if set(outcomes) - {"finished", *UNDER_WAY} else 0, tasks


def where_to_look(config: BaseConfig) -> str:
    keys = [f"study={config.study}"]
    if config.runs_dir != "runs":
        keys.append(f"runs_dir={config.runs_dir}")
    return shlex.join(keys)


def tune_rates(
    composer: Composer, arms: Mapping[ArmKey, Task], tune: Tune
) -> tuple[dict[ArmKey, State], Counter[str]]:
    """Launch rounds of the trials that any arm needs next.

    Returns where each search stands, and how the trials ended.
    """
    searches = {
        key: Search(task.plan, tune, partial(_find, task), composer.reference)
        for key, task in arms.items()
    }
    launched: set[Path] = set()
    outcomes: Counter[str] = Counter()
    while True:
        states = {key: search.next() for key, search in searches.items()}
        trials = [
            replace(arms[key], plan=plan)
            for key, state in states.items()
            if isinstance(state, list)
            for plan in state
        ]
        if not (new := [trial for trial in trials if trial.folder().path not in launched]):
            break
        log.info(f"\nTuning: {counted(len(new), 'trial')} on seed {tune.seed}.")
        launched.update(trial.folder().path for trial in new)
        outcomes += launch(composer, new)
    del outcomes["diverged"]  # which only rules a rate out
    log.info("")
    for key, state in states.items():
        log.info(f"{arms[key].plan.config.label}: {_describe(state, len(tune.grids) == 1)}")
        if state is None:
            outcomes["diverged"] += 1
    if trials:
        log.info(
            f"To follow the trials: satlab status {where_to_look(trials[0].plan.config)}\n"
            "The same command goes on from here."
        )
    return states, outcomes


def _find(arm: Task, trial: BasePlan) -> BaseRecord | None:
    return replace(arm, plan=trial).record()


def _describe(state: State, is_one_key: bool) -> str:
    if state is None:
        return "every trial diverged, so it is not run. Give the tune block lower values."
    if isinstance(state, list):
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


def role_fields(task: Task, state: State, is_tuned: bool) -> dict[str, Any]:
    if not is_tuned or isinstance(state, Tuning):
        return {"arm_hash": task.arm_hash, "tuning": state}
    reason = "its tuning has not ended" if state else "every tuning trial diverged"
    return {"arm_hash": f"untuned-{task.arm_hash}", "held_back": reason}


def record_sweep(
    planned: Jobs[AnyPlan], fields_of: Callable[[ArmKey, int], dict[str, Any]], command: str
) -> None:
    for study, sweep in sweeps_of(planned, fields_of, command).items():
        save_sweep(study, sweep)


def sweeps_of(
    planned: Jobs[AnyPlan], fields_of: Callable[[ArmKey, int], dict[str, Any]], command: str
) -> dict[Path, Sweep]:
    """`fields_of` gives the hash of an arm's seed, and its tuning or why it is held back."""
    intent = planned.sweep.model_dump(include=set(Intent.model_fields)) if planned.sweep else {}
    if planned.seeds:
        intent |= planned.seeds.model_dump(include={"margin", "baseline"}, exclude_none=True)
    roles: defaultdict[Path, dict[str, Role]] = defaultdict(dict)
    for job in planned.asked:
        config = job.plan.config
        study = study_path(config.runs_dir, config.study)
        fields = fields_of((study, job.arm), config.seed)
        role = Role(name=config.label, cell=job.cell, seeds=[], **fields)
        roles[study].setdefault(role.model_dump_json(), role).seeds.append(config.seed)
    return {
        study: Sweep(command=command, roles=list(own.values()), **intent)
        for study, own in roles.items()
    }
