"""A run to be trained. It is plain data, so it can go to another process or into a queue."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Generic, Self

from satlab.errors import SatlabError
from satlab.log import log
from satlab.runs.claims import PATIENCE_SECONDS, Claim, claim
from satlab.runs.folder import RunFolder, locate_run, run_key
from satlab.runs.provenance import current_code
from satlab.runs.queue import launch_folder
from satlab.runs.record import BaseRecord, Status
from satlab.runs.study import study_path
from satlab.spec.plan import RunPlan, SomePlan

RunKey = tuple[Path, str]  # a run's study, and its name there
ArmKey = tuple[Path, str]  # a job's study, and its `arm`


@dataclass(frozen=True)
class Job(Generic[SomePlan]):
    # The class that sets up this kind of run. It is named and not imported, since Lightning takes
    # seconds to load, which bad input and a skipped run should not wait for.
    SETUP: ClassVar[str] = "satlab.launch.language_model:LanguageModelSetup"

    plan: SomePlan
    # These two are set once the data is prepared, so that no later edit to it reaches the job.
    data: Path = Path()
    fingerprint: str = ""
    # Its place in a sweep: the swept values, and a name for its arm that tuning does not change.
    swept: dict[str, str] = field(default_factory=dict)
    arm: str = ""
    heading: str = ""  # its number in its round, as printed before its title
    memory_share: float = 1.0  # of each device, where jobs share one
    host_share: float = 1.0  # of the host's memory, where jobs run side by side
    # The kinds of device on which `trainer.compile=auto` compiles, where its sweep has decided.
    compiles_on: frozenset[str] | None = None
    claim_patience: float = PATIENCE_SECONDS
    turns: tuple["Job", ...] = ()  # which the same ranks run first, to time arms on one device

    @property
    def cell(self) -> dict[str, str]:
        """The swept values that neither its label nor its seed gives."""
        implied = ("seed",) if self.plan.config.arm else ("seed", "arch")
        return {key: value for key, value in self.swept.items() if key not in implied}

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
    def name(self) -> str:
        return run_key(self.seed, self.arm_hash)

    @property
    def log_file(self) -> Path:
        """Where it prints when a worker runs it."""
        return launch_folder(self.study, "logs") / f"{self.name}.log"

    @property
    def key(self) -> RunKey:
        return self.study, self.name

    @property
    def arm_key(self) -> ArmKey:
        return self.study, self.arm

    def without_fresh(self) -> Self:
        return self.with_config(fresh=False)

    def with_config(self, **changes: object) -> Self:
        config = self.plan.config.model_copy(update=changes)
        return replace(self, plan=replace(self.plan, config=config))

    def compiled_as(self, earlier: BaseRecord) -> Self:
        """The same job, which makes the earlier run's choice so that both round alike."""
        if earlier.was_compiled is None:
            return self
        kinds = ("cpu", "cuda") if earlier.was_compiled else ()
        return replace(self, compiles_on=frozenset(kinds))

    def folder(self) -> RunFolder:
        return locate_run(self.study, self.plan.config.label, self.seed, self.arm_hash)

    def record(self) -> BaseRecord | None:
        folder = self.folder()
        return folder.read_any_record() if folder.path.exists() else None

    def status(self) -> Status | None:
        """None if it has not begun. Whatever needs a damaged run says what is wrong with it."""
        with suppress(SatlabError):
            if record := self.record():
                return record.status
        return None

    def claim(self) -> AbstractContextManager[Claim]:
        return claim(self.folder().home, self.seed, self.arm_hash, self.claim_patience)

    def differences(self, record: BaseRecord) -> list[str]:
        """The keys of the definition, and the seed, in which a stored run differs from this."""
        ours = self.plan.definition(self.fingerprint) | {"seed": self.seed}
        theirs = record.definition | {"seed": record.seed}
        return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]

    def set_aside_if_asked(self) -> None:
        """Only the holder of the claim may call this."""
        if self.plan.config.fresh and (folder := self.folder()).path.exists():
            log.info(f"Moved the earlier run to {folder.set_aside()}.")

    def done_record(self) -> BaseRecord | None:
        """The run's record, if nothing is left to do."""
        earlier = None if self.plan.config.fresh else self.record()
        is_done = earlier and earlier.is_done and not self.folder().cut_short(earlier)
        return earlier if is_done else None

    def skip_if_done(self) -> Status | None:
        """If nothing is left to do, say so, and return how the run ended."""
        if not (earlier := self.done_record()):
            return None
        self.announce_skip(earlier)
        return earlier.status

    def announce_skip(self, earlier: BaseRecord) -> None:
        self.announce(f"Skipping {self.folder().path}. {earlier.outcome()}", earlier)

    def announce(self, action: str, earlier: BaseRecord) -> None:
        """Say what is done with a run that exists already."""
        if earlier.arm != self.plan.config.label:
            log.info(f"This run was trained as {earlier.arm}, and its folder keeps that name.")
        is_same = earlier.code.source_sha256 == current_code(earlier.command).source_sha256
        log.info(
            f"{action}\nsatlab's training code {'has not changed' if is_same else 'has changed'} "
            "since it started. Add fresh=true to set it aside and start again."
        )


class Turn(Job[RunPlan]):
    """A few steps of an arm, taken only to time them."""

    SETUP = "satlab.launch.timing:TimedSetup"

    @property
    def title(self) -> str:
        return "The timing, which needs an idle machine"


def by_study(jobs: Sequence[Job[SomePlan]]) -> dict[Path, list[Job[SomePlan]]]:
    studies = defaultdict(list)
    for job in jobs:
        studies[job.study].append(job)
    return studies
