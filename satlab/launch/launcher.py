"""What every launcher does, and the plainest one, which trains its jobs here and in turn."""

import shutil
import tempfile
import textwrap
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Self

from satlab.files import PACKAGE, write_text
from satlab.launch.ranks import log_fault, run_job, status_of
from satlab.log import is_printing, log, to_terminal
from satlab.runs.job import Job
from satlab.runs.provenance import COMMIT_FILE, current_code
from satlab.runs.queue import launch_folder
from satlab.runs.record import BaseRecord
from satlab.spec.config import Section

SHOWN_LINES = 15

Statuses = Iterator[tuple[Job, str]]  # each job with how it ended, or with "queued" or "running"
More = Callable[[], Sequence[Job]]  # the jobs of later rounds that have become certain


class Launcher:
    """A sweep enters it once, and calls `launch` for each round."""

    @property
    def is_local(self) -> bool:
        """Whether its jobs share this machine, and so what they compile."""
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """End whatever it has kept from round to round."""

    def sized_for(self, runs: Sequence[Job]) -> "Launcher":
        """The launcher for a sweep that plans these runs."""
        return self

    def check(self, jobs: Sequence[Job]) -> None:
        """Refuse what it cannot launch, before any earlier run is set aside."""

    def jobs_at_once(self, jobs: Sequence[Job]) -> int:
        """How many jobs like these it takes to leave no device idle."""
        return 1

    def report_skip(self, job: Job, earlier: BaseRecord) -> None:
        log.info(job.heading + job.title)
        job.announce_skip(earlier)

    def launch(self, jobs: Sequence[Job], more: More = tuple) -> Statuses:
        """A launcher that has a device to spare before the round ends may call `more`."""
        for job in jobs:
            yield job, run_in_turn(job, is_printing())


class BackgroundLauncher(Section, Launcher):
    """Its jobs write to log files, and the terminal gets a line for each."""

    def report_skip(self, job: Job, earlier: BaseRecord) -> None:
        log.info(f"{job.title}: skipped. {earlier.outcome()}")


def run_in_turn(job: Job, prints: bool) -> str:
    """One job's failure does not stop the others. Hydra may call this in another process."""
    with to_terminal() if prints else nullcontext():
        try:
            return status_of(run_job(job))
        except Exception as error:
            log_fault(error)
            return "failed"


def freeze(study: Path) -> Path:
    """Copy satlab for jobs that start later. A job carries its plug-ins' code itself."""
    folder = Path(tempfile.mkdtemp(dir=launch_folder(study, "code"))).absolute()
    shutil.copytree(PACKAGE, folder / "satlab", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    write_text(folder / COMMIT_FILE, current_code().commit or "")
    return folder


def report_end(job: Job, status: str, log_file: Path) -> None:
    """Say how a job ended that ran out of sight."""
    if status in ("finished", "diverged") and (record := job.record()):
        log.info(f"{job.title}: {record.outcome()}")
    elif status == "interrupted":
        log.info(f"{job.title}: interrupted. The same command resumes it.")
    elif not log_file.exists():
        log.error(f"{job.title}: failed, and wrote nothing to {log_file}")
    else:
        with log_file.open(encoding="utf-8", errors="replace") as file:
            ending = textwrap.indent("".join(deque(file, SHOWN_LINES)), "    ")
        log.error(f"{job.title}: failed. {log_file} ends:\n{ending}")
