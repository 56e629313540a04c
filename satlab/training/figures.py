"""The figures of a step, which stay on the device until the host needs them.

To read one, the host must wait for the device, which then idles until it is given more work.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from satlab.runs.metrics import Record
from satlab.runtime import hardware
from satlab.runtime.signals import stop
from satlab.runtime.world import World
from satlab.spec.memory import GB
from satlab.training.saving import Saver
from satlab.training.speed import SpeedMeter

READ_EVERY = 25  # steps, however quick they are, so that a diverged run is soon found


class Figures(NamedTuple):
    shares: Mapping[str, Tensor]  # this rank's share of each loss
    common: Mapping[str, Tensor | float]  # the same on every rank
    step: int
    tokens: int


class FigureReader:
    # Reading this often costs a GPU little, and a signal is still answered soon.
    seconds_between_reads = 2.0

    # Each reading sets these, alike on every rank.
    records: list[Record]  # of the steps since the reading before
    is_stopping: bool  # whether any rank has had a signal
    save_is_due: bool
    is_saving: bool  # whether any rank is still writing the last checkpoint

    def __init__(self, world: World, speed: SpeedMeter, saver: Saver) -> None:
        self._world, self._speed, self._saver = world, speed, saver
        self._next_read = 0
        self.unread: list[Figures] = []

    def is_due(self, step: int) -> bool:
        """Whether this step needs its figures now. Otherwise the host runs ahead of the device."""
        if stop.signal and self._world.size == 1:  # Other ranks hear of it at the next reading.
            return True
        if self._saver.is_scheduled(step) or self._saver.is_in_progress:
            return True
        return step % READ_EVERY == 0 or step >= self._next_read or not self._speed.is_warm

    def read(self, step: int) -> None:
        """Gather the unread steps' figures from all ranks. The host waits for the GPU here."""
        world, saver = self._world, self._saver
        records, self.unread = read_figures(self.unread, world), []
        speeds = self._speed.end_steps([record["tokens"] for record in records])
        peaks, signals, is_late, is_busy, seconds = world.gather(
            hardware.peak_memory(world.device),
            stop.signal,
            saver.is_overdue(),
            saver.is_busy(),
            self._speed.step_seconds,
        )
        self.is_stopping, self.is_saving = any(signals), any(is_busy)
        stop.signal = stop.signal or int(max(signals))
        # Clocks differ between ranks, so all go by the leader's.
        self.save_is_due = bool(is_late[0]) or saver.is_scheduled(step)
        pause = min(self.seconds_between_reads, saver.seconds_between_saves)
        self._next_read = step + int(pause / seconds[0])
        memory = {"peak_memory_gb": max(peaks) / GB}
        self.records = [own | speed | memory for own, speed in zip(records, speeds, strict=True)]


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
