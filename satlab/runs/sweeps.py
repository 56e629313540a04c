"""study.json: the sweeps that made a study, and what each set out to test."""

from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from satlab.errors import SatlabError
from satlab.files import read_json, write_json
from satlab.runs.migrate import lift_study
from satlab.runs.tuning import Tuning

STUDY_FORMAT = 2
STUDY_FILE = "study.json"
SCALES = ("rung", "size", "budget")  # the swept keys in which the arms of a ladder differ
REMEDY = "Delete it, and run the sweep's command again."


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

    @property
    def identity(self) -> str:
        """Names the arm through all of its tuning, which changes its hash."""
        return (self.tuning and self.tuning.recipe) or self.arm_hash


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
    try:
        stored = lift_study(read_json(path, STUDY_FORMAT, REMEDY), study)
        return StudyFile.model_validate(stored).sweeps
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SatlabError(f"{path} is damaged. {REMEDY}") from None


def save_sweep(study: Path, sweep: Sweep) -> None:
    """A sweep replaces earlier ones whose runs it has too, such as itself with fewer seeds."""
    (study / ".locks").mkdir(parents=True, exist_ok=True)
    with FileLock(study / ".locks" / "study.lock"):
        runs = {
            (name, seed) for role in sweep.roles for name in _names(role) for seed in role.seeds
        }
        kept = [earlier for earlier in read_sweeps(study) if not _is_among(earlier, runs)]
        write_json(study / STUDY_FILE, StudyFile(sweeps=[*kept, sweep]).model_dump(mode="json"))


def _names(role: Role) -> list[str]:
    return [role.identity, role.arm_hash, *(role.tuning.superseded if role.tuning else ())]


def _is_among(sweep: Sweep, runs: set[tuple[str, int]]) -> bool:
    """A role that is held back has no runs, but it may have a search that must not be lost."""
    return all(
        (role.identity, seed) in runs or (role.arm_hash, seed) in runs
        for role in sweep.roles
        if not role.held_back or role.identity != role.arm_hash
        for seed in role.seeds
    )
