"""The jobs that a study has submitted to Slurm, and which of them Slurm still holds."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from satlab.errors import SatlabError
from satlab.files import read_validated, write_json
from satlab.runs.folder import run_key

SUBMISSION_FORMAT = 1
SLURM_SECONDS = 60


class Submission(BaseModel):
    format: int = SUBMISSION_FORMAT
    job: str
    job_name: str
    log: str  # within the study
    arm: str
    arm_hash: str
    seed: int
    steps: int

    def path(self, study: Path) -> Path:
        return launch_folder(study, "jobs") / f"{run_key(self.seed, self.arm_hash)}.json"

    def save(self, study: Path) -> None:
        write_json(self.path(study), self.model_dump())


class JobState(NamedTuple):
    job: str
    state: str
    reason: str  # for which it waits

    def __str__(self) -> str:
        return f"job {self.job}" if self.reason == "None" else f"job {self.job} ({self.reason})"


def launch_folder(study: Path, name: str) -> Path:
    folder = study / ".launch" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def job_name(study: Path) -> str:
    return "satlab-" + re.sub(r"[^\w.-]", "_", study.name, flags=re.ASCII)


def submissions(study: Path) -> dict[tuple[int, str], Submission]:
    """The latest for each run, by seed and arm."""
    found = {}
    for path in sorted(study.glob(".launch/jobs/*.json")):
        submission = read_validated(path, Submission, SUBMISSION_FORMAT, "Delete it.")
        found[submission.seed, submission.arm_hash] = submission
    return found


def job_states(submitted: list[Submission]) -> dict[str, JobState]:
    """The states of the jobs that have not ended, by id. Unlike sacct, squeue always works."""
    if not submitted:
        return {}
    names = ",".join({submission.job_name for submission in submitted})
    flags = ["--noheader", "--all", "--array", "--format=%i|%T|%r", f"--name={names}"]
    rows = (line.split("|", 2) for line in slurm("squeue", *flags).splitlines())
    states = {job: JobState(job, state, reason) for job, state, reason in rows}
    return {
        submission.job: states[submission.job]
        for submission in submitted
        if submission.job in states
    }


def slurm(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=SLURM_SECONDS)
    except FileNotFoundError:
        raise SatlabError(f"There is no {command[0]} here. Run this on a Slurm cluster.") from None
    except subprocess.TimeoutExpired:
        raise SatlabError(f"{command[0]} gave no answer in {SLURM_SECONDS} s.") from None
    if result.returncode:
        raise SatlabError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
