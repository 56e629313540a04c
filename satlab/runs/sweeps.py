"""study.json: the sweeps that made a study, and what each set out to test."""

from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from satlab.files import read_validated, write_json

STUDY_FORMAT = 1
STUDY_FILE = "study.json"
REMEDY = "Delete it, and run the sweep's command again."


class Tuning(BaseModel):
    """The search for one key's best value, and the searches that followed it."""

    key: str = "optim.lr"
    rate: int | float  # the best value
    trials: list[tuple[int | float, float | None]]  # each value and its loss; None if it diverged
    seed: int
    steps: int
    further: list["Tuning"] = []
    carried_from: str | None = None  # the smaller arm that the trials were of

    @property
    def stages(self) -> list["Tuning"]:
        return [self, *self.further]

    @property
    def values(self) -> dict[str, float]:
        return {stage.key: stage.rate for stage in self.stages}

    @property
    def number_of_trials(self) -> int:
        """Each later search takes over the best trial of the one before."""
        return sum(len(stage.trials) for stage in self.stages) - len(self.further)

    @property
    def is_at_edge(self) -> bool:
        """Nothing lies beyond 0, so that is no edge."""
        return self.rate != 0 and self.rate in (self.trials[0][0], self.trials[-1][0])


class Role(BaseModel):
    """An arm's place in a sweep. One that is trained once can fill several."""

    name: str
    cell: dict[str, str]  # the swept values, but for the seed
    arm_hash: str
    seeds: list[int]
    tuning: Tuning | None = None
    held_back: str | None = None  # why it has no rate, and so only a stand-in for its hash

    @property
    def label(self) -> str:
        return ",".join([self.name, *(f"{key}={value}" for key, value in self.cell.items())])


class Intent(BaseModel):
    baseline: str | None = None
    margin: float | None = None
    tests: list[str] = []  # keys in which the arms are meant to differ
    claim: str | None = None
    claims: dict[str, str] = {}  # by arm
    forecast: str | None = None  # the size that `compare` forecasts
    pairs: list[tuple[str, str]] = []  # further comparisons, each an arm and its baseline


class SeedPlan(BaseModel):
    """The rule by which a sweep adds seeds until it has decided. It is fixed beforehand."""

    first: int
    min: int
    max: int
    flops: float | None = None  # that all its runs may take together
    level: float  # of each look
    pairs: list[tuple[str, str]]  # the hashes of each arm and its baseline

    @property
    def seeds(self) -> range:
        return range(self.first, self.first + self.max)


class Sweep(Intent):
    command: str
    roles: list[Role]
    plan: SeedPlan | None = None


class StudyFile(BaseModel):
    format: int = STUDY_FORMAT
    sweeps: list[Sweep]


def read_sweeps(study: Path) -> list[Sweep]:
    """The study's sweeps, oldest first."""
    if not (path := study / STUDY_FILE).exists():
        return []
    return read_validated(path, StudyFile, STUDY_FORMAT, REMEDY).sweeps


def save_sweep(study: Path, sweep: Sweep) -> None:
    """A sweep replaces earlier ones whose runs it has too, such as itself with fewer seeds."""
    (study / ".locks").mkdir(parents=True, exist_ok=True)
    with FileLock(study / ".locks" / "study.lock"):
        kept = [earlier for earlier in read_sweeps(study) if not _runs(earlier) <= _runs(sweep)]
        write_json(study / STUDY_FILE, StudyFile(sweeps=[*kept, sweep]).model_dump(mode="json"))


def _runs(sweep: Sweep) -> set[tuple[str, int]]:
    ready = (role for role in sweep.roles if not role.held_back)
    return {(role.arm_hash, seed) for role in ready for seed in role.seeds}
