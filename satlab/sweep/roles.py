"""What a sweep records in study.json: its intent, and each arm's place in it."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from satlab.runs.job import Job
from satlab.runs.sweeps import Intent, Role, Sweep, Tuning
from satlab.spec.plan import AnyPlan
from satlab.sweep.jobs import PlannedSweep
from satlab.sweep.tuning import SearchState


def sweeps_of(
    planned: PlannedSweep[AnyPlan],
    fields_of: Callable[[Job[AnyPlan]], dict[str, Any]],
    command: str,
) -> dict[Path, Sweep]:
    """`fields_of` gives a planned job's hash, and its tuning or why it is held back."""
    intent = planned.sweep.model_dump(include=set(Intent.model_fields)) if planned.sweep else {}
    if planned.seeds:
        intent |= planned.seeds.model_dump(include={"margin", "baseline"}, exclude_none=True)
    roles: defaultdict[Path, dict[str, Role]] = defaultdict(dict)
    for job in planned.asked:
        role = Role(name=job.plan.config.label, cell=job.cell, seeds=[], **fields_of(job))
        roles[job.study].setdefault(role.model_dump_json(), role).seeds.append(job.seed)
    return {
        study: Sweep(command=command, roles=list(own.values()), **intent)
        for study, own in roles.items()
    }


def tuned_fields(job: Job, state: SearchState) -> dict[str, Any]:
    if isinstance(state, Tuning):
        return {"arm_hash": job.arm_hash, "tuning": state}
    reason = "its tuning has not ended" if state else "every tuning trial diverged"
    return {"arm_hash": f"untuned-{job.arm_hash}", "held_back": reason}
