"""Divide work on whole matrices among ranks, and give every rank all the results."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from satlab.training.sharding import whole

# For each rank. It bounds the memory of one exchange, and leaves enough matrices to share evenly.
BUCKET_ELEMENTS = 2**26

Team = dist.ProcessGroup | None  # None for a process on its own


def buckets(matrices: Sequence[Tensor], team: Team) -> Iterator[Sequence[Tensor]]:
    """Consecutive matrices, in buckets of about equal size. A small last one would idle ranks."""
    total = sum(matrix.numel() for matrix in matrices)
    count = max(1, round(total / (BUCKET_ELEMENTS * (team.size() if team else 1))))
    start, seen, cuts = 0, 0, 1
    for index, matrix in enumerate(matrices, start=1):
        seen += matrix.numel()
        if seen * count >= total * cuts or index == len(matrices):
            yield matrices[start:index]
            start, cuts = index, cuts + 1


def deal(costs: Sequence[int], ranks: int) -> list[int]:
    """Each item's rank. The dearest go first, each to the rank that has the least so far."""
    loads, owners = [0] * ranks, [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


def divided(
    work: Callable[[Sequence[Tensor]], list[Tensor]],
    cost: Callable[[torch.Size], int],
    shapes: Sequence[torch.Size],
    matrices: Iterable[Tensor],
    team: Team,
) -> list[Tensor]:
    """`work` on the whole `matrices`, which have `shapes` before it and after it."""
    if team is None:
        return work(list(matrices))
    owners, own = deal([cost(shape) for shape in shapes], team.size()), []
    offsets, lengths = [], [0] * team.size()
    for owner, matrix in zip(owners, matrices, strict=True):
        gathered = whole(matrix)  # under FSDP every rank takes part, though only one keeps it
        if owner == team.rank():
            own.append(gathered)
        offsets.append(lengths[owner])
        lengths[owner] += gathered.numel()
    sent = gathered.new_zeros(max(lengths))
    if own:
        torch.cat([result.flatten() for result in work(own)], out=sent[: lengths[team.rank()]])
    received = [torch.empty_like(sent) for _ in range(team.size())]
    dist.all_gather(received, sent, team)
    return [
        received[owner][offset : offset + shape.numel()].view(shape)
        for owner, offset, shape in zip(owners, offsets, shapes, strict=True)
    ]
