"""The figures of a step, which stay on the device until the host needs them.

To read one, the host must wait for the device, which then idles until it is given more work.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from satlab.runs.metrics import Record
from satlab.runtime.world import World


class Figures(NamedTuple):
    shares: Mapping[str, Tensor]  # this rank's share of each loss
    common: Mapping[str, Tensor | float]  # the same on every rank
    step: int
    tokens: int


def read_figures(steps: Sequence[Figures], world: World) -> list[Record]:
    """Returns a record for each step, after one wait for all. Every rank must call it."""
    records: list[Record] = [{"step": own.step, "tokens": own.tokens} for own in steps]
    waiting, shared = [], []
    for record, own in zip(records, steps, strict=True):
        shared += [(record, name) for name in own.shares]
        for name, value in (*own.shares.items(), *own.common.items()):
            if isinstance(value, Tensor) and value.device == world.device:
                record[name] = value.detach().reshape(()).double()
                waiting.append((record, name))
            else:
                record[name] = float(value)
    numbers = torch.stack([record[name] for record, name in waiting]).tolist()
    for (record, name), number in zip(waiting, numbers, strict=True):
        record[name] = number
    totals = world.sum(*(record[name] for record, name in shared))
    for (record, name), total in zip(shared, totals, strict=True):
        record[name] = total
    return records
