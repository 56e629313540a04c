"""The result of one check, and a way to run a check that may crash or hang."""

import pickle
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from satlab.runtime.rank_info import RankInfo
from satlab.runtime.workers import POLL_SECONDS, Workers


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    cure: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


Work = Callable[[RankInfo], list[Finding]]


def run_isolated(
    check: str, work: Work, cure: str, seconds: float, ranks: int = 1
) -> list[Finding]:
    """Run `work` in processes of its own. If they crash or hang, the finding advises `cure`."""
    with tempfile.TemporaryDirectory(prefix="satlab-") as folder:
        result, log = Path(folder, "result"), Path(folder, "log")
        first = RankInfo(size=ranks, local_size=ranks)
        workers = Workers(partial(_report, work, result), first, log_file=log)
        deadline = time.monotonic() + seconds
        try:
            while (code := workers.poll()) is None and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
        finally:
            workers.close()
        if code == 0:
            return list(pickle.loads(result.read_bytes()))
        output = log.read_text(errors="replace")
    detail = f"It gave no answer in {seconds:.0f} s." if code is None else last_line(output)
    return [Finding(check, "fail", detail, cure, {"output": output})]


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2] or "Its process ended without a word."


def _report(work: Work, result: Path, rank_info: RankInfo) -> int:
    findings = work(rank_info)
    if rank_info.is_leader:
        result.write_bytes(pickle.dumps(findings))
    return 0
