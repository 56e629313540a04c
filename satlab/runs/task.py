"""A run to be trained, as it is handed to another process or put in a queue."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Generic, Self

from satlab.runs.claims import PATIENCE_SECONDS, Claim, claim
from satlab.runs.folder import RunFolder, locate_run, run_key
from satlab.runs.record import BaseRecord
from satlab.runs.study import study_path
from satlab.spec.plan import SomePlan


@dataclass(frozen=True)
class Task(Generic[SomePlan]):
    # The function that each rank calls. It is named and not imported, since Lightning takes
    # seconds to load, which bad input and a skipped run should not wait for.
    ENTRY: ClassVar[str] = "satlab.training.start:train_language_model"

    plan: SomePlan
    data: Path  # held on to, so that a job in a queue is not affected by a change of the source
    fingerprint: str
    memory_share: float = 1.0  # of each device, where jobs share one
    claim_patience: float = PATIENCE_SECONDS
    host_share: float = 1.0  # of the host's memory, where jobs run side by side

    @property
    def title(self) -> str:
        return f"{self.plan.config.label}, seed {self.seed}"

    @property
    def study(self) -> Path:
        return study_path(self.plan.config.runs_dir, self.plan.config.study)

    @property
    def seed(self) -> int:
        return self.plan.config.seed

    @property
    def arm_hash(self) -> str:
        return self.plan.arm_hash(self.fingerprint)

    @property
    def key(self) -> str:
        return run_key(self.seed, self.arm_hash)

    def without_fresh(self) -> Self:
        return self.with_config(fresh=False)

    def with_config(self, **changes: object) -> Self:
        config = self.plan.config.model_copy(update=changes)
        return replace(self, plan=replace(self.plan, config=config))

    def folder(self) -> RunFolder:
        return locate_run(self.study, self.plan.config.label, self.seed, self.arm_hash)

    def record(self) -> BaseRecord | None:
        folder = self.folder()
        return folder.read_any_record() if folder.path.exists() else None

    def claim(self) -> AbstractContextManager[Claim]:
        return claim(self.folder().home, self.seed, self.arm_hash, self.claim_patience)

    def differences(self, record: BaseRecord) -> list[str]:
        """The keys of the definition, and the seed, in which a stored run differs from this."""
        ours = self.plan.definition(self.fingerprint) | {"seed": self.seed}
        theirs = record.definition | {"seed": record.seed}
        return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
