"""study.json: the sweeps that made a study, and what each set out to test."""

from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from satlab.errors import SatlabError
from satlab.files import read_json, write_json

STUDY_FORMAT = 1
STUDY_FILE = "study.json"
REMEDY = "Delete it, and run the sweep's command again."


class Tuning(BaseModel):
    rate: float
    trials: list[tuple[float, float | None]]  # each rate and its loss; None if it diverged
    seed: int
    steps: int

    @property
    def is_at_edge(self) -> bool:
        return self.rate in (self.trials[0][0], self.trials[-1][0])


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
    pairs: list[tuple[str, str]] = []  # further comparisons, each an arm and its baseline


class Sweep(Intent):
    command: str
    roles: list[Role]


def read_sweeps(study: Path) -> list[Sweep]:
    """The study's sweeps, oldest first."""
    if not (path := study / STUDY_FILE).exists():
        return []
    try:
        return list(map(Sweep.model_validate, read_json(path, STUDY_FORMAT, REMEDY)["sweeps"]))
    except (ValidationError, KeyError, TypeError):
        raise SatlabError(f"{path} is damaged. {REMEDY}") from None


def save_sweep(study: Path, sweep: Sweep) -> None:
    """A sweep replaces earlier ones whose runs it has too, such as itself with fewer seeds."""
    (study / ".locks").mkdir(parents=True, exist_ok=True)
    with FileLock(study / ".locks" / "study.lock"):
        kept = [one for one in read_sweeps(study) if not _runs(one) <= _runs(sweep)]
        stored = [one.model_dump(mode="json") for one in (*kept, sweep)]
        write_json(study / STUDY_FILE, {"format": STUDY_FORMAT, "sweeps": stored})


def _runs(sweep: Sweep) -> set[tuple[str, int]]:
    ready = (role for role in sweep.roles if not role.held_back)
    return {(role.arm_hash, seed) for role in ready for seed in role.seeds}
