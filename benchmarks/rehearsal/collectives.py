"""One rank of many, on torch's fake process group: what it sends, and its share of Muon."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.rehearsal.fake_gpu import FakeGpu, tensors_in
from satlab.model import Transformer
from satlab.spec.layout import Layout, choose_layout
from satlab.spec.memory import GB
from satlab.spec.plan import RunPlan
from satlab.training import division, sharding
from satlab.training.muon import orthogonalising_flops
from satlab.training.optimizers import build_optimizer, set_rate

NODE_RANKS = 8
MUON_IMBALANCE = 1.3  # allowed on one node
CPU = torch.device("cpu")


class Traffic:
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def note(self, op: Any, args: tuple[Any, ...], _kwargs: Any, result: Any) -> None:
        """A collective's size is that of its whole tensor, gathered or not yet scattered."""
        name = str(op).replace("_", "")
        for kind in ("all_gather", "reduce_scatter", "all_reduce"):
            if "c10d" in name and kind.replace("_", "") in name:
                sides = [*args, result] if "functional" in name else args
                self.calls[kind] += 1
                self.bytes[kind] += max(sum(t.nbytes for t in tensors_in(side)) for side in sides)

    def __str__(self) -> str:
        return ", ".join(
            f"{n} {kind} {self.bytes[kind] / GB:.2f} GB" for kind, n in self.calls.items()
        )


class _HiddenStates(nn.Module):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model.hidden_states(tokens)


def rehearse_collectives(plan: RunPlan) -> str:
    trainer = plan.config.trainer
    layout = choose_layout(plan, True, trainer.devices or 1, trainer.num_nodes or 1, 85 * GB)
    passing, updating = Traffic(), Traffic()
    with _fake_ranks(layout), FakeGpu() as gpu, _noting_loads() as loads:
        if layout.strategy == "fsdp":
            model = sharding.sharded_transformer(plan.model, 0, layout, CPU)
            wrapped: nn.Module = _HiddenStates(model)
        else:
            model = Transformer(plan.model)
            wrapped = DistributedDataParallel(
                _HiddenStates(model), gradient_as_bucket_view=True, init_sync=False
            )
            wrapped.register_comm_hook(None, _all_reduce)
        optimizer = build_optimizer(model, plan.config.optim, "bf16-mixed", layout.ranks)
        set_rate(optimizer, 1.0)
        with gpu.observed(passing.note):
            wrapped(torch.zeros(1, 8, dtype=torch.long)).sum().backward()
        with gpu.observed(updating.note):
            optimizer.step()
    whole = sum(orthogonalising_flops(p.shape) for p in model.blocks.parameters() if p.ndim == 2)
    busiest = layout.ranks * sum(loads) / whole
    found = f"a pass: {passing}; Muon: {updating}; busiest rank {busiest:.2f} / {layout.ranks}"
    if not passing.calls or not loads or (layout.nodes == 1 and busiest > MUON_IMBALANCE):
        raise RuntimeError(f"The ranks do not share their work. {found}")
    return found


def _all_reduce(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own, except that on fake tensors the collective returns no result."""
    dist.all_reduce(bucket.buffer())
    done = torch.futures.Future[Tensor]()
    done.set_result(bucket.buffer())
    return done


@contextmanager
def _fake_ranks(layout: Layout) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.ranks)
    try:
        mesh = sharding._mesh(layout, CPU)  # which needs real tensors
        with patch.object(sharding, "_mesh", return_value=mesh):
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def _noting_loads() -> Iterator[list[int]]:
    """The busiest rank's FLOPs before each exchange, since all ranks wait for that one."""
    loads, deal = [], division.deal

    def noting(costs: list[int], ranks: int) -> list[int]:
        owners, by_rank = deal(costs, ranks), Counter[int]()
        for owner, cost in zip(owners, costs, strict=True):
            by_rank[owner] += cost
        loads.append(max(by_rank.values()))
        return owners

    with patch.object(division, "deal", noting):
        yield loads
