"""Train one task with the devices that its config, torchrun or srun gives it."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from satlab.errors import SatlabError
from satlab.launch import cluster
from satlab.launch.rank import CODES, train_as_rank
from satlab.launch.workers import Workers
from satlab.log import log
from satlab.runs.task import Task
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.signals import stop
from satlab.spec.config import BaseConfig
from satlab.training.run import skip_if_done

REQUEUED_PATIENCE_SECONDS = 300.0  # a file server takes a while to free a lost node's locks


def run_task(task: Task, heading: str = "") -> int:
    """Returns its exit status. Raises KeyboardInterrupt after a signal, even in the last step."""
    if cluster.is_requeued():  # with the same command, which must not set its own run aside
        task = replace(task.without_fresh(), claim_patience=REQUEUED_PATIENCE_SECONDS)
    log.info(heading + task.title)
    outer = cluster.outer_rank()
    if not outer and (done := skip_if_done(task)):
        return CODES[done]
    # A process that left at a signal would have the others wait for it.
    with stop.deferred() if outer else nullcontext():
        first = first_rank(task.plan.config, outer)
        if first.local_size == (outer or RankInfo()).local_size:
            code = train_as_rank(task, first)
        else:
            code = Workers(partial(train_as_rank, task), first).wait()
    if stop.signal or code == CODES["interrupted"]:
        raise KeyboardInterrupt
    return code


def first_rank(config: BaseConfig, outer: RankInfo | None) -> RankInfo:
    """The rank of this process or, if it is alone on its node, of the first of its workers."""
    devices, nodes, rank_info = (
        config.trainer.devices,
        config.trainer.num_nodes,
        outer or RankInfo(),
    )
    if nodes and nodes != rank_info.nodes:
        raise SatlabError(
            f"trainer.num_nodes={nodes}, but this job was started on {rank_info.nodes}. Start "
            "it with torchrun, srun or hydra/launcher=slurm on that many, or set "
            "trainer.num_nodes=auto."
        )
    gpus = count_gpus()
    if rank_info.local_size > 1 or cluster.is_under_torchrun():
        if devices and devices != rank_info.local_size:
            raise SatlabError(
                f"trainer.devices={devices}, but {rank_info.local_size} processes were started "
                "on each node. Start that many, or set trainer.devices=auto."
            )
        devices = rank_info.local_size
    else:
        devices = devices or max(1, min(gpus, config.batch_sequences // rank_info.nodes))
        rank_info = RankInfo(rank_info.rank * devices, rank_info.size * devices, 0, devices)
    has_own_gpu = gpus == 1 and outer and outer.local_size > 1 and not cluster.is_under_torchrun()
    if 0 < gpus < devices and not has_own_gpu:
        raise SatlabError(f"{devices} devices were asked for, and this node shows {gpus} GPUs.")
    return replace(rank_info, meeting=cluster.meeting_address()) if outer else rank_info


def count_gpus() -> int:
    from satlab.runtime import gpus  # loads torch, which takes seconds

    return gpus.count_gpus()
