"""A distillation's scored runs, in groups that share a teacher, a text and a way of decoding."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from satlab.distill.records import DistillRecord, Score, saved_scores
from satlab.distill.spec.students import Students, students_of
from satlab.errors import SatlabError
from satlab.runs.folder import RunFolder
from satlab.runs.study import list_runs
from satlab.runs.sweeps import Sweep


@dataclass(frozen=True)
class Result:
    label: str
    folder: RunFolder
    record: DistillRecord
    score: Score
    claim: str | None

    @cached_property
    def students(self) -> list[Students]:
        return students_of(self.record.definition)

    @property
    def family(self) -> str:
        """A name that students share if they differ only in size."""
        control = {"finetune": ", fine-tuned", "scratch": ", from scratch"}
        return " + ".join(map(_kind, self.students)) + control.get(self.record.stage, "")

    @cached_property
    def unexplained(self) -> dict[int, float]:
        """A fit's share of unexplained variance, by layer."""
        last = next(iter(self.folder.metrics.read(most=2)[-1:]), {})
        shares = (key.partition("/") for key in last if key.startswith("unexplained/"))
        return {int(layer): last[f"{name}/{layer}"] for name, _, layer in shares}


def _kind(student: Students) -> str:
    by_site = {"encoder": student.method.upper(), "decoder": "self-attention", "cross": "causal"}
    name = by_site[student.site]
    if student.form == "mean":
        name = "mean"
    elif student.sees_future:
        name = "paper's"
    return f"{student.site} ({name})"


def load_results(study: Path, sweeps: Sequence[Sweep]) -> tuple[list[list[Result]], list[str]]:
    """Returns the groups, each with any teacher first, and a note on each run that is in none."""
    roles = [(role, sweep) for sweep in reversed(sweeps) for role in sweep.roles]
    labels = list(dict.fromkeys(role.label for role, _ in roles))
    order = {role.arm_hash: labels.index(role.label) for role, _ in reversed(roles)}
    claims = {
        role.arm_hash: sweep.claims.get(role.label) or sweep.claims.get(role.name)
        for role, sweep in reversed(roles)
    }
    groups: defaultdict[str, list[Result]] = defaultdict(list)
    notes = []
    for folder in list_runs(study):
        if folder.read_any_record().command != "distill":
            raise SatlabError(
                f"{folder.path} is not a run of `satlab distill`. Move it to another study."
            )
        record = folder.read_record_as(DistillRecord)
        scores = saved_scores(folder) if record.status == "finished" else {}
        for key, score in scores.items():
            groups[key].append(
                Result(record.arm, folder, record, score, claims.get(record.arm_hash))
            )
        if not scores:
            state = "not scored yet" if record.status == "finished" else record.status
            notes.append(
                f"{record.arm}, seed {record.seed}: {state}. {record.reason or ''}".strip()
            )

    def rank(result: Result) -> tuple[bool, int, str, int]:
        return (
            bool(result.students),
            order.get(result.record.arm_hash, len(roles)),
            result.label,
            result.record.seed,
        )

    ordered = [_told_apart(sorted(group, key=rank)) for group in groups.values()]
    return sorted(ordered, key=lambda group: (rank(group[0]), group[0].score.key)), notes


def _told_apart(group: list[Result]) -> list[Result]:
    uses = Counter((result.label, result.record.seed) for result in group)
    shared = {label for (label, _), count in uses.items() if count > 1}
    return [
        replace(result, label=f"{result.label}-{result.record.arm_hash}")
        if result.label in shared
        else result
        for result in group
    ]
