"""Train a task as one rank, and give the outcome as an exit status."""

import os
import sys
import traceback
from contextlib import ExitStack

from satlab.errors import BAD_INPUT, FAILED, INTERRUPTED, SatlabError, explain
from satlab.launch.cluster import silence
from satlab.log import log
from satlab.runs.record import Status
from satlab.runs.task import Task
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.signals import is_caused_by_stop, stop
from satlab.training.run import train_run

CODES: dict[Status, int] = {"finished": 0, "diverged": 3, "interrupted": INTERRUPTED}


def status_of(code: int) -> Status:
    return next((status for status, own in CODES.items() if own == code), "failed")


def train_as_rank(task: Task, rank_info: RankInfo) -> int:
    """Only the leader's status tells how a run ended in good order. torchrun and srun kill every
    rank once one exits with an error, and the leader may still be uploading or requeuing."""
    with ExitStack() as stack:
        if rank_info.size > 1:
            stack.enter_context(stop.deferred())  # a rank that left early would strand the others
        if not rank_info.is_leader:
            stack.enter_context(silence())
        from satlab.runtime.world import World  # loads torch

        world = None
        try:
            # A strategy that is asked for by name is used even for one rank of torchrun's.
            is_named = bool(rank_info.meeting) and task.plan.config.trainer.name != "auto"
            world = World.join(rank_info) if rank_info.size > 1 or is_named else World()
            status = train_run(task, world)
            world.leave()
        except Exception as error:
            watchdog = world.watchdog if world else None
            fault, is_own = watchdog.announce(error) if watchdog else ("", True)
            if is_caused_by_stop(error):
                raise KeyboardInterrupt from None
            if is_own:
                log_fault(error, "" if rank_info.is_leader else f"on rank {rank_info.rank}: ")
            elif rank_info.local_rank == 0:
                log.error(f"satlab train: {fault}.")
            code = BAD_INPUT if is_own and isinstance(error, SatlabError | OSError) else FAILED
            if rank_info.size == 1:
                return code
            sys.stdout.flush()
            os._exit(code)  # an orderly exit would wait for collectives that will never end
    return CODES[status] if rank_info.is_leader else 0


def log_fault(error: Exception, where: str = "") -> None:
    """A fault that the user can put right is a message, and any other has its traceback."""
    if isinstance(error, SatlabError | OSError):
        text = explain(error)
    else:
        text = "".join(traceback.format_exception(error)).rstrip()
    log.error(f"satlab train: {where}{text}", extra={"error": error})
