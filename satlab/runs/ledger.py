"""The runs that a study has begun. A comparison can then tell when a run's folder has gone."""

from collections import defaultdict
from pathlib import Path

LEDGER = ".begun"


def note_begun(study: Path, arm_hash: str, seed: int) -> None:
    (study / LEDGER).mkdir(exist_ok=True)
    (study / LEDGER / f"{arm_hash}-{seed}").touch()


def begun_seeds(study: Path) -> dict[str, set[int]]:
    """By the arm's hash."""
    seeds = defaultdict(set)
    for path in (study / LEDGER).glob("*-*"):
        arm_hash, _, seed = path.name.partition("-")
        if seed.isdecimal():
            seeds[arm_hash].add(int(seed))
    return dict(seeds)
