"""A run to be trained, as it is handed to another process or put in a queue."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from satlab.data.corpus import Corpus
from satlab.data.prepare import prepare
from satlab.errors import SatlabError
from satlab.runs.claims import PATIENCE_SECONDS, Claim, claim
from satlab.runs.folder import RunFolder, locate_run, run_key
from satlab.runs.record import JobRecord, RunRecord
from satlab.runs.study import study_path
from satlab.spec.plan import JobPlan, Plan

if TYPE_CHECKING:
    from satlab.runtime.world import World


@dataclass(frozen=True)
class Task:
    plan: JobPlan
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

    def record(self) -> JobRecord | None:
        folder = self.folder()
        return folder.read_any_record() if folder.path.exists() else None

    def claim(self) -> AbstractContextManager[Claim]:
        return claim(self.folder().home, self.seed, self.arm_hash, self.claim_patience)

    def differences(self, record: JobRecord) -> list[str]:
        """In what defines a run."""
        ours = self.plan.definition(self.fingerprint) | {"seed": self.seed}
        theirs = record.definition | {"seed": record.seed}
        return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]

    def fit(self, world: "World", claim: Claim | None) -> JobRecord:
        """Train it from where it stands, as one of its ranks. The leader holds the claim."""
        raise NotImplementedError


AnyTask = TypeVar("AnyTask", bound=Task)


@dataclass(frozen=True)
class LanguageTask(Task):
    plan: Plan

    @classmethod
    def of(cls, plan: Plan, corpus: Corpus) -> Self:
        return cls(plan, corpus.folder.absolute(), corpus.fingerprint)

    def record(self) -> RunRecord | None:
        folder = self.folder()
        return folder.read_record() if folder.path.exists() else None

    def fit(self, world: "World", claim: Claim | None) -> JobRecord:
        # It takes seconds to import, which bad input and a skipped run should not wait for.
        from satlab.training.language import fit_language_model

        return fit_language_model(self, world, claim)

    def corpus(self) -> Corpus:
        config = self.plan.config
        corpus = Corpus(self.data, config.data.weights) if self.data.exists() else prepare(config)
        if corpus.fingerprint != self.fingerprint:
            raise SatlabError(
                f"{self.data} is not on this node, and preparing it here gives other tokens. "
                "Put cache_dir on a file system that the nodes share."
            )
        return corpus
