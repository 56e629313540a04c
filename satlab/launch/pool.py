"""The workers of one sweep on this machine. They last from job to job, and from round to round."""

import ctypes
import gc
import platform
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from satlab.launch.launcher import freeze
from satlab.launch.ranks import train_as_rank
from satlab.runs.job import Job
from satlab.runtime.lasting import LastingWorker, dismiss
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.workers import Workers, python_path

RESET_PEAK_MEMORY = "5"  # for clear_refs, from proc(5)


class Pool:
    def __init__(self, code: Path | None = None) -> None:
        self._code = code  # the copy of satlab, which is otherwise made for the first job
        self._owns_code = code is None
        self._busy: dict[Workers, list[str]] = {}  # each with its devices
        self._idle: dict[LastingWorker, list[str]] = {}

    def start(
        self, job: Job, devices: list[str], environment: Mapping[str, str], log_file: Path
    ) -> Workers:
        """A worker keeps its first environment, which must therefore follow from the devices."""
        self._code = self._code or freeze(job.study)
        environment = {**environment, **python_path(self._code)}
        # Ranks that form a group, even a group of one, leave threads and global state behind.
        if len(devices) > 1 or job.plan.config.trainer.name != "auto":
            in_the_way = [worker for worker, own in self._idle.items() if {*own} & {*devices}]
            self._dismiss(in_the_way)
            first = RankInfo(size=len(devices), local_size=len(devices))
            group = Workers(partial(train_as_rank, job), first, environment, log_file)
            self._busy[group] = devices
            return group
        worker = self._take_idle(devices) or LastingWorker(environment, log_file)
        self._busy[worker] = devices
        worker.give(partial(_train_and_tidy, job), log_file)
        return worker

    def give_back(self, workers: Workers) -> None:
        devices = self._busy.pop(workers)
        if isinstance(workers, LastingWorker) and workers.can_go_on():
            self._idle[workers] = devices
        else:
            workers.close()

    def close(self) -> None:
        """Jobs that still run are killed, as a second Ctrl-C asks."""
        while self._busy:
            self._busy.popitem()[0].close()
        self._dismiss(list(self._idle))
        if self._code and self._owns_code:
            shutil.rmtree(self._code, ignore_errors=True)
            self._code = None

    def _take_idle(self, devices: list[str]) -> LastingWorker | None:
        self._dismiss([worker for worker in self._idle if not worker.can_go_on()])
        found = next((worker for worker, own in self._idle.items() if own == devices), None)
        if found:
            del self._idle[found]
        return found

    def _dismiss(self, workers: list[LastingWorker]) -> None:
        for worker in workers:
            del self._idle[worker]
        dismiss(workers)


def _train_and_tidy(job: Job, rank_info: RankInfo) -> int:
    status = train_as_rank(job, rank_info)
    _release_memory()
    _spare_libraries()
    return status


@cache
def _spare_libraries() -> None:
    """What outlives the first job lives to the end, and every full collection would visit it."""
    gc.freeze()


def _release_memory() -> None:
    """The next job may go to another worker, and its peak should not count this job's memory."""
    import torch

    gc.collect()  # The trainer and the model refer to each other.
    with suppress(RuntimeError):  # A broken CUDA context has failed the job already.
        torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):  # Only Linux has it.
        Path("/proc/self/clear_refs").write_text(RESET_PEAK_MEMORY)
