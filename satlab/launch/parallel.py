"""`hydra/launcher=parallel`: several jobs at once on this machine's GPUs or cores."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from satlab.data.parallel import usable_cores
from satlab.errors import SatlabError
from satlab.launch.job import count_gpus
from satlab.launch.rank import status_of, train_as_rank
from satlab.launch.report import report_end, split_done
from satlab.launch.snapshot import freeze
from satlab.launch.workers import POLL_SECONDS, Workers, python_path
from satlab.log import log
from satlab.runs.queue import launch_folder
from satlab.runs.task import Task
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.signals import stop
from satlab.spec.config import Count, Section


class ParallelLauncher(Section):
    jobs_per_device: Count
    max_jobs: Count | None

    def launch(self, tasks: list[Task]) -> Counter[str]:
        outcomes, waiting = split_done(tasks)
        if waiting:
            outcomes.update(self._run(waiting))
        if stop.signal:
            raise KeyboardInterrupt
        return outcomes

    def jobs_at_once(self, tasks: Sequence[Task]) -> int:
        """How many jobs like these it has room for."""
        room = (count_gpus() or usable_cores()) * self.jobs_per_device // max(map(_ranks, tasks))
        return min(room, self.max_jobs or room)

    def _run(self, waiting: list[Task]) -> Iterator[str]:
        machine = self._machine(waiting)
        code = freeze(waiting[0].study)
        running: list[_Running] = []
        try:
            with stop.deferred():
                while running or (waiting and not stop.signal):
                    for task in list(waiting):
                        has_room = len(running) != self.max_jobs and not stop.signal
                        if has_room and (devices := machine.take(_ranks(task))):
                            waiting.remove(task)
                            running.append(_start(task, machine, devices, code))
                    for job in list(running):
                        if (exit_status := job.workers.poll()) is not None:
                            running.remove(job)
                            job.workers.close()
                            machine.give_back(job.devices)
                            report_end(job.task, status := status_of(exit_status), job.log)
                            yield status
                    time.sleep(POLL_SECONDS)
        finally:
            for job in running:
                job.workers.close()

    def _machine(self, tasks: list[Task]) -> "Machine":
        if any((task.plan.config.trainer.num_nodes or 1) > 1 for task in tasks):
            raise SatlabError("hydra/launcher=parallel uses one node. Use hydra/launcher=slurm.")
        ranks = sorted(map(_ranks, tasks), reverse=True)
        gpus, cores = count_gpus(), usable_cores()
        if 0 < gpus < ranks[0]:
            raise SatlabError(f"trainer.devices={ranks[0]}, and this machine shows {gpus} GPUs.")
        count = gpus or max(cores, ranks[0])
        at_once = min(sum(ranks[: self.max_jobs]), count * self.jobs_per_device)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible and gpus else list(map(str, range(count)))
        return Machine(
            load=dict.fromkeys(names[:count], 0),
            capacity=self.jobs_per_device,
            has_gpus=bool(gpus),
            threads=max(1, cores // at_once),
            at_once=at_once,
        )


@dataclass
class Machine:
    load: dict[str, int]  # jobs on each GPU or core
    capacity: int
    has_gpus: bool
    threads: int
    at_once: int  # ranks

    def take(self, count: int) -> list[str]:
        """The least busy devices, or none if too few have room."""
        free = [name for name, jobs in self.load.items() if jobs < self.capacity]
        taken = sorted(free, key=self.load.__getitem__)[:count] if len(free) >= count else []
        self.load |= {name: self.load[name] + 1 for name in taken}
        return taken

    def give_back(self, devices: list[str]) -> None:
        self.load |= {name: self.load[name] - 1 for name in devices}


@dataclass
class _Running:
    task: Task
    workers: Workers
    devices: list[str]
    log: Path


def _ranks(task: Task) -> int:
    return task.plan.config.trainer.devices or 1


def _start(task: Task, machine: Machine, devices: list[str], code: Path) -> _Running:
    ranks, log_file = len(devices), launch_folder(task.study, "logs") / f"{task.key}.log"
    environment = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(machine.threads)),
        **python_path(code),
    }
    share = host_share = ranks / machine.at_once
    if machine.has_gpus:
        environment["CUDA_VISIBLE_DEVICES"], share = ",".join(devices), 1 / machine.capacity
    where = f"GPU {', '.join(devices)}" if machine.has_gpus else "the CPU"
    log.info(f"{task.title}: started on {where}. Its output goes to {log_file}")
    work = partial(train_as_rank, replace(task, memory_share=share, host_share=host_share))
    workers = Workers(work, RankInfo(size=ranks, local_size=ranks), environment, log_file)
    return _Running(task, workers, devices, log_file)
