"""Budgets that share one trunk: each run takes over the next shorter one's steps before its decay.

A branch is the same run as one trained from the start, so it has the same hash.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from satlab.errors import SatlabError, counted
from satlab.files import digest
from satlab.log import log
from satlab.runs.job import Job
from satlab.spec.plan import RunPlan
from satlab.spec.schedules import decay_start, warmup_steps
from satlab.sweep.rounds import Rounds


def trunk_of(plan: RunPlan) -> tuple[str, float]:
    """Runs are on one trunk if they take the same steps up to the shorter one's decay."""
    return _recipe(plan), warmup_steps(plan.config.schedule, plan.steps)


def _as_asked(plan: RunPlan) -> tuple[str, float | None]:
    return _recipe(plan), plan.config.schedule.warmup


def _recipe(plan: RunPlan) -> str:
    """All but the warm-up and what follows from the budget."""
    config, shared = plan.config, plan.definition("")
    del shared["steps"], shared["schedule"]["warmup"]
    shared.get("facts", {}).pop("per_tokens", None)
    sized: Any = {"max_tokens": True, "sources": {"__all__": {"max_tokens"}}}
    data = config.data.model_dump(exclude=sized)
    return digest([shared, data, config.tokenizer.model_dump(), config.runs_dir, config.study])


def on_trunks(plans: Sequence[RunPlan]) -> list[RunPlan]:
    """Give a trunk's runs the shortest one's steps of warm-up, and the longest one's data."""
    if other := next((plan for plan in plans if plan.config.schedule.name != "wsd"), None):
        raise SatlabError(
            f"branch: true needs schedule=wsd, and {other.config.label} has "
            f"schedule={other.config.schedule.name}, whose every step depends on the budget."
        )
    trunks = defaultdict(list)
    for plan in sorted(plans, key=lambda plan: plan.steps):
        trunks[_as_asked(plan)].append(plan)
    changed = []
    for plan in plans:
        shortest, longest = (trunks[_as_asked(plan)][end] for end in (0, -1))
        warmup = shortest.config.schedule.warmup
        if plan.steps > shortest.steps:
            warmup = warmup_steps(shortest.config.schedule, shortest.steps) / plan.steps
        shared = {
            "schedule": plan.config.schedule.model_copy(update={"warmup": warmup}),
            "data": longest.config.data,
            "facts": longest.config.facts,
        }
        changed.append(replace(plan, config=plan.config.model_copy(update=shared)))
    return changed


def parents_of(plans: Sequence[RunPlan]) -> list[int | None]:
    """For each plan, the number of the next shorter one on its trunk and with its seed."""
    parents: list[int | None] = [None] * len(plans)
    last: dict[object, int] = {}
    for number in sorted(range(len(plans)), key=lambda number: plans[number].steps):
        key = trunk_of(plans[number]), plans[number].config.seed
        parents[number], last[key] = last.get(key), number
    return parents


def inherited_steps(plans: Sequence[RunPlan]) -> list[int]:
    parents = (None if number is None else plans[number] for number in parents_of(plans))
    return [decay_start(plan.config.schedule, plan.steps) if plan else 0 for plan in parents]


def branch_rounds(jobs: Sequence[Job[RunPlan]], earlier: Sequence[Job[RunPlan]]) -> Rounds:
    """A run comes in the round after its parent's, since it needs that run's checkpoint.

    The `earlier` runs have had their round, and may be parents too.
    """
    runs = [*earlier, *jobs]
    parents, waiting = parents_of([job.plan for job in runs]), {*range(len(earlier), len(runs))}
    while True:
        ready = {}
        for number in sorted(waiting):
            if (parent := parents[number]) in waiting:
                continue
            # A run that diverged may have done so only in its decay.
            if parent is None or (status := runs[parent].status()) == "diverged":
                ready[number] = runs[number]
            elif status == "finished":
                folder = runs[parent].folder().path
                ready[number] = runs[number].with_config(extend=str(folder.absolute()))
        if not ready:
            break
        yield list(ready.values())
        waiting -= ready.keys()
    if waiting:
        longer = counted(len(waiting), "longer run")
        log.info(f"\n{longer} must wait. The same command goes on from here.")
