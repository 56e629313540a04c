"""The ranks of one run, and the little that they tell each other beside gradients."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from satlab.runtime import hardware
from satlab.runtime.meeting import meet
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.watchdog import Watchdog

# For a rank that is busy, as with a large checkpoint. The watchdog finds a dead one far sooner.
PATIENCE = timedelta(minutes=30)

Value = TypeVar("Value")


class World:
    def __init__(self, rank_info: RankInfo | None = None) -> None:
        self.rank_info = rank_info or RankInfo()
        self.device = hardware.pick_device(self.rank_info.local_rank)
        self.watchdog: Watchdog | None = None
        self.rank, self.size = self.rank_info.rank, self.rank_info.size
        self.is_leader = self.rank_info.is_leader

    @classmethod
    def join(cls, rank_info: RankInfo) -> Self:
        """Wait for the other ranks, and connect with NCCL on GPUs or gloo on CPUs."""
        world = cls(rank_info)
        store = meet(rank_info, PATIENCE)
        world.watchdog = Watchdog(store.clone(), rank_info)  # type: ignore[attr-defined]
        if on_gpu := world.device.type == "cuda":
            torch.cuda.set_device(world.device)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=rank_info.rank,
            world_size=rank_info.size,
            timeout=PATIENCE,
            device_id=world.device if on_gpu else None,
        )
        return world

    def leave(self) -> None:
        if self.watchdog:
            self.watchdog.stand_down()
            # It has no tensors. Under FSDP gloo's threads outlive their group, and one that frees
            # a tensor while Python shuts down aborts the process.
            dist.barrier()
            self.watchdog.close()
            dist.destroy_process_group()

    def gather(self, *numbers: float) -> list[list[float]]:
        """Collect each argument's value from every rank."""
        if self.size == 1:
            return [[number] for number in numbers]
        own = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own)
        return torch.stack(rows).T.tolist()

    def gather_objects(self, own: Value) -> list[Value]:
        """Collect the value of `own` from every rank."""
        found = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(found, own)
        return found

    def sum(self, *numbers: float) -> list[float]:
        return [sum(column) for column in self.gather(*numbers)]

    def wait_for_all(self) -> None:
        self.gather(0)

    def from_leader(self, find: Callable[[], Value]) -> Value:
        """Only the leader calls `find`, and every rank gets its result."""
        box: list[Any] = [find() if self.is_leader else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]
