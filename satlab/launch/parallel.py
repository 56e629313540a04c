"""`hydra/launcher=parallel`: several jobs at once on this machine's GPUs or cores."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import PrivateAttr

from satlab.data.parallel import usable_cores
from satlab.errors import SatlabError
from satlab.launch.launcher import BackgroundLauncher, Statuses, report_end
from satlab.launch.pool import Pool
from satlab.launch.ranks import count_gpus, status_of
from satlab.log import log
from satlab.runs.job import Job
from satlab.runs.queue import launch_folder
from satlab.runtime.lasting import wait_for_any
from satlab.runtime.signals import stop
from satlab.runtime.workers import Workers
from satlab.spec.config import Count


class ParallelLauncher(BackgroundLauncher):
    jobs_per_device: Count
    max_jobs: Count | None
    _pool: Pool = PrivateAttr(default_factory=Pool)

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def jobs_at_once(self, jobs: Sequence[Job]) -> int:
        room = (count_gpus() or usable_cores()) * self.jobs_per_device // max(map(_ranks, jobs))
        return min(room, self.max_jobs or room)

    def launch(self, jobs: Sequence[Job]) -> Statuses:
        waiting, machine = list(jobs), self._machine(jobs)
        if not self._pool.code:  # The sweep's first round is enough to say it.
            self._note_idle_cores(jobs, machine)
        running: list[_Running] = []
        with stop.deferred():
            while running or (waiting and not stop.signal):
                for job in list(waiting):
                    has_room = len(running) != self.max_jobs and not stop.signal
                    if has_room and (devices := machine.take(_ranks(job))):
                        waiting.remove(job)
                        running.append(self._start(job, machine, devices))
                wait_for_any(started.workers for started in running)
                for started in list(running):
                    if (exit_status := started.workers.poll()) is not None:
                        running.remove(started)
                        self._pool.give_back(started.workers)
                        machine.give_back(started.devices)
                        report_end(started.job, status := status_of(exit_status), started.log)
                        yield started.job, status
        if stop.signal:
            raise KeyboardInterrupt

    def _start(self, job: Job, machine: "Machine", devices: list[str]) -> "_Running":
        log_file = launch_folder(job.study, "logs") / f"{job.name}.log"
        threads = os.environ.get("OMP_NUM_THREADS", str(self._threads(job, machine)))
        environment = {"OMP_NUM_THREADS": threads}
        share = host_share = len(devices) / machine.at_once
        if machine.has_gpus:
            environment["CUDA_VISIBLE_DEVICES"], share = ",".join(devices), 1 / machine.capacity
        where = f"GPU {', '.join(devices)}" if machine.has_gpus else "the CPU"
        log.info(f"{job.title}: started on {where}. Its output goes to {log_file}")
        sharing = replace(job, memory_share=share, host_share=host_share)
        workers = self._pool.start(sharing, devices, environment, log_file)
        return _Running(job, workers, devices, log_file)

    def _threads(self, job: Job, machine: "Machine") -> int:
        """A rank gets its part of a full machine in any round, since threads change rounding."""
        room = len(machine.load) * machine.capacity
        return max(1, usable_cores() // min(room, (self.max_jobs or room) * _ranks(job)))

    def _note_idle_cores(self, jobs: Sequence[Job], machine: "Machine") -> None:
        used, cores = machine.at_once * self._threads(jobs[0], machine), usable_cores()
        if 2 * used <= cores and not machine.has_gpus and "OMP_NUM_THREADS" not in os.environ:
            log.info(
                f"Note: this round uses {used} of the {cores} cores. "
                f"hydra.launcher.max_jobs={len(jobs)} would give each job more threads."
            )

    def _machine(self, jobs: Sequence[Job]) -> "Machine":
        if any((job.plan.config.trainer.num_nodes or 1) > 1 for job in jobs):
            raise SatlabError("hydra/launcher=parallel uses one node. Use hydra/launcher=slurm.")
        ranks = sorted(map(_ranks, jobs), reverse=True)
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
            at_once=at_once,
        )


@dataclass
class Machine:
    load: dict[str, int]  # jobs on each GPU or core
    capacity: int
    has_gpus: bool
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
    job: Job
    workers: Workers
    devices: list[str]
    log: Path


def _ranks(job: Job) -> int:
    return job.plan.config.trainer.devices or 1
