"""Group a study's runs into arms, by hash and never by label."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from satlab.errors import SatlabError
from satlab.runs.folder import RunFolder
from satlab.runs.ledger import begun_seeds
from satlab.runs.record import BaseRecord, RunRecord
from satlab.runs.study import list_runs
from satlab.runs.sweeps import Role, Sweep, Tuning
from satlab.spec.config import RunConfig


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    record: RunRecord


@dataclass(frozen=True, eq=False)
class Arm:
    label: str  # unique in its study
    runs: list[Run]  # by seed
    roles: list[Role] = field(default_factory=list)  # from the newest sweep to the oldest
    begun: Collection[int] = ()  # the seeds that have had a folder in this study

    @property
    def first(self) -> RunRecord:
        """The first seed's record, for what all the arm's runs have in common."""
        return self.runs[0].record

    @cached_property
    def config(self) -> RunConfig:
        return self.runs[0].folder.read_config()

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.record.status == "finished"]

    @property
    def statuses(self) -> dict[int, str]:
        """Each seed's status, with those that were planned or begun and that have no folder."""
        planned = {seed: "not started" for role in self.roles for seed in role.seeds}
        planned |= dict.fromkeys(self.begun, "removed")
        return dict(sorted((planned | {r.record.seed: r.record.status for r in self.runs}).items()))

    @property
    def has_plugins(self) -> bool:
        return bool(self.first.definition["model"].get("plugins"))

    @property
    def audit_gap(self) -> str | None:
        """Why its parts cannot be relied on, if no run has passed the audit."""
        audits = [run.record.audit for run in self.runs if run.record.audit]
        if faults := [audit.fault for audit in audits if audit.fault]:
            return f"{self.label} failed the audit. {faults[0]}"
        if any(audit.outcome == "passed" for audit in audits):
            return None
        if any(audit.outcome == "partial" for audit in audits):
            return f"{self.label} was not audited in full, but only in some of its layers."
        return f"{self.label} was not audited, since it was trained with audit=false."

    @property
    def tuning(self) -> Tuning | None:
        return next((role.tuning for role in self.roles if role.tuning), None)

    @property
    def trials(self) -> Tuning | None:
        """Its tuning, unless that was carried up from a smaller arm."""
        return self.tuning if self.tuning and not self.tuning.carried_from else None

    @property
    def tokens(self) -> int:
        """The number of tokens in a whole run."""
        return self.first.steps * int(self.first.definition["batch_tokens"])

    @property
    def flops(self) -> float:
        return float(self.tokens * self.first.counted_flops)


def unique_labels(records: Sequence[BaseRecord]) -> dict[str, str]:
    """Each arm's label, by its hash. A label that arms share gets the hash added."""
    labels = {one.arm_hash: one.arm for one in sorted(records, key=lambda one: -one.seed)}
    uses = Counter(labels.values())
    return {key: label if uses[label] == 1 else f"{label}-{key}" for key, label in labels.items()}


def _check_against_metrics(folder: RunFolder, record: RunRecord) -> None:
    """A finished run has written its final losses twice, and an edit seldom changes both."""
    if record.status != "finished":
        return
    last = next(iter(folder.metrics.read(most=2)[-1:]), {})
    for key in ("step", "val_loss", "val_bits_per_byte"):
        if last.get(key) != getattr(record, key):
            raise SatlabError(
                f"{folder.path} contradicts itself: run.json has {key} {getattr(record, key)}, and "
                f"the last line of metrics.jsonl has {last.get(key)}. Restore the edited file."
            )


def load_arms(study: Path, sweeps: Sequence[Sweep] = ()) -> list[Arm]:
    """A damaged run stops the comparison: leaving it out could change the answer."""
    by_hash: defaultdict[str, dict[int, Run]] = defaultdict(dict)
    faults: list[str] = []
    for folder in list_runs(study):
        try:
            record = folder.read_record()
            _check_against_metrics(folder, record)
        except SatlabError as error:
            faults.append(f"{error} To compare without it, move its folder out of the study.")
            continue
        run = Run(folder, record)
        twin = by_hash[record.arm_hash].setdefault(record.seed, run)
        if twin is not run:
            faults.append(
                f"{twin.folder.path} and {folder.path} are the same run. Move one out of the study."
            )
    if faults:
        raise SatlabError(*faults)
    records = [run.record for runs in by_hash.values() for run in runs.values()]
    if any(record.causal_flops for record in records):  # One study counts FLOPs in one way.
        for record in records:
            record.causal_flops = True
    groups = [[runs[seed] for seed in sorted(runs)] for runs in by_hash.values()]
    labels = unique_labels([runs[0].record for runs in groups])
    arms, roles = [], [role for sweep in reversed(sweeps) for role in sweep.roles]
    begun = begun_seeds(study)
    for runs in groups:
        arm_hash = runs[0].record.arm_hash
        own = [role for role in roles if role.arm_hash == arm_hash]
        arms.append(Arm(labels[arm_hash], runs, own, begun.get(arm_hash, ())))
    return sorted(arms, key=lambda arm: roles.index(arm.roles[0]) if arm.roles else len(roles))
