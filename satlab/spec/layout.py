"""How a run's model and global batch are spread over its devices."""

import math
from dataclasses import dataclass
from typing import Literal

from satlab.errors import SatlabError, counted
from satlab.spec.checks import too_many_ranks
from satlab.spec.execution import EAGER_ON_CPU, Execution
from satlab.spec.memory import USABLE_SHARE, Memory, estimate_memory, fit_micro_batch
from satlab.spec.plan import RunPlan


@dataclass(frozen=True)
class Layout:
    strategy: Literal["single", "ddp", "fsdp"]
    devices: int  # on each node
    nodes: int
    shards: int  # ranks that hold one copy of the model between them
    recompute: bool  # activation checkpointing
    micro: int
    accumulation: int
    memory: Memory  # on each device

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    def __str__(self) -> str:
        parts = [f"batch.micro={self.micro}", f"accumulation {self.accumulation}"]
        if self.recompute:
            parts.append("activation checkpointing")
        if self.strategy == "single":
            return ", ".join(parts)
        spread = f"{self.strategy.upper()} over {counted(self.ranks, 'rank')}"
        if self.nodes > 1:
            spread += f" on {self.nodes} nodes"
        if 1 < self.shards < self.ranks:
            spread += ", sharded within each node"
        return ", ".join([spread, *parts])


def choose_layout(
    plan: RunPlan,
    bf16: bool,
    devices: int,
    nodes: int,
    device_bytes: float,
    execution: Execution = EAGER_ON_CPU,
) -> Layout:
    """The fastest layout that the config allows and that fits, or else the smallest."""
    config, ranks = plan.config, devices * nodes
    if ranks > config.batch_sequences:
        raise SatlabError(too_many_ranks(ranks, config.batch_sequences))
    # A node's links are the fast ones, so each node holds a whole copy if it has several devices.
    sharded = devices if devices > 1 else nodes
    shard_counts = {"auto": [1, sharded], "ddp": [1], "fsdp": [sharded]}[config.trainer.name]
    asked = config.trainer.activation_checkpointing
    choices = [
        (shards, recompute, estimate_memory(plan, bf16, shards, recompute, execution, ranks))
        for recompute in ([False, True] if asked == "auto" else [asked])
        for shards in shard_counts
    ]
    rows = math.ceil(config.batch_sequences / ranks)
    least = min(config.batch.micro or 1, rows)
    fitting = (
        choice for choice in choices if choice[2].total(least) <= USABLE_SHARE * device_bytes
    )
    shards, recompute, memory = next(
        fitting, min(choices, key=lambda choice: choice[2].total(least))
    )
    micro = fit_micro_batch(plan, memory, device_bytes, ranks)
    return Layout(
        strategy="single" if ranks == 1 else "ddp" if shards == 1 else "fsdp",
        devices=devices,
        nodes=nodes,
        shards=shards,
        recompute=recompute,
        micro=micro,
        accumulation=math.ceil(rows / micro),
        memory=memory,
    )
