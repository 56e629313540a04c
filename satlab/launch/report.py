"""What a launcher says of jobs that run out of sight."""

import textwrap
from collections import Counter, deque
from pathlib import Path

from satlab.errors import SatlabError
from satlab.log import log
from satlab.runs.task import Task

SHOWN_LINES = 15


def split_done(tasks: list[Task]) -> tuple[Counter[str], list[Task]]:
    """The outcomes of those that need no job, and the others."""
    outcomes: Counter[str] = Counter()
    missing = []
    for task in tasks:
        try:
            record = None if task.plan.config.fresh else task.record()
        except SatlabError as error:
            log.error(f"{task.title}: {error}")
            outcomes["failed"] += 1
            continue
        if record and record.is_done:
            log.info(f"{task.title}: skipped. {record.outcome()}")
            outcomes[record.status] += 1
        else:
            missing.append(task)
    return outcomes, missing


def report_end(task: Task, status: str, log_file: Path) -> None:
    if status in ("finished", "diverged") and (record := task.record()):
        log.info(f"{task.title}: {record.outcome()}")
    elif status == "interrupted":
        log.info(f"{task.title}: interrupted. The same command resumes it.")
    elif not log_file.exists():
        log.error(f"{task.title}: failed, and wrote nothing to {log_file}")
    else:
        with log_file.open(encoding="utf-8", errors="replace") as file:
            ending = textwrap.indent("".join(deque(file, SHOWN_LINES)), "    ")
        log.error(f"{task.title}: failed. {log_file} ends:\n{ending}")
