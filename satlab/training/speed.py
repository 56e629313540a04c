"""The speed of each step and of the run so far, and the peak that MFU is measured against."""

import re
import time
import warnings
from collections.abc import Sequence

import torch
from lightning.fabric.utilities.throughput import get_available_flops

from satlab.errors import counted
from satlab.runs.metrics import Record
from satlab.runs.record import Pace
from satlab.runtime.hardware import device_name
from satlab.runtime.timing import Load
from satlab.spec.config import Precision
from satlab.spec.plan import RunPlan
from satlab.training.active_run import ActiveRun

WARM_UP_STEPS = 3
# Lightning matches parts of names, and so takes an RTX A4000 for an A40 and a MIG slice for a
# whole GPU. It is asked only about the names for which its answer is right.
DATA_CENTRE = r"NVIDIA (A100[- ]\w+[- ]\w+|H100 80GB HBM3|H100 PCIe|L4)"
GEFORCE = r"NVIDIA GeForce RTX [34]0\d0( Ti| SUPER)?"
# For these, Lightning's table has nothing, the sparse rate, the rate without tensor cores, or
# another chip's. The figures are NVIDIA's, for products that accumulate in float32.
CORRECTED = {
    "NVIDIA H100 NVL": 835e12,
    "NVIDIA H200": 989e12,
    "NVIDIA H200 NVL": 835e12,
    "NVIDIA GH200 120GB": 989e12,
    "NVIDIA GH200 480GB": 989e12,
    "NVIDIA GH200 144G HBM3e": 989e12,
    "NVIDIA B200": 2250e12,
    "NVIDIA GeForce RTX 5090": 209.5e12,
    "NVIDIA GeForce RTX 5080": 112.6e12,
    "NVIDIA GeForce RTX 5070 Ti": 87.9e12,
    "NVIDIA GeForce RTX 5070": 61.7e12,
    "NVIDIA L40": 181e12,
    "NVIDIA L40S": 362e12,
    "NVIDIA A40": 149.7e12,
    "NVIDIA RTX A6000": 154.8e12,
}


class SpeedMeter:
    def __init__(self, run: ActiveRun, seconds_so_far: float) -> None:
        self.seconds = seconds_so_far  # in steps, without validation and saving
        self.steady_steps, self.steady_seconds = -WARM_UP_STEPS, 0.0
        self._run = run
        self._flops = run.plan.flops_per_token if isinstance(run.plan, RunPlan) else None
        peak = peak_flops(run.world.device, run.settings.precision)
        self._peak_flops = peak and peak * run.world.size

    def start(self, tokens: int) -> None:
        self._tokens_at_start = self._tokens_before = tokens
        self._began = self._step_began = time.monotonic()

    def pace(self, reads_every_step: bool) -> Pace | None:
        """The pace of the steps after the first few, which compile and allocate."""
        if self.steady_steps < 1:
            return None
        self._load.stop()
        settings, world = self._run.settings, self._run.world
        faults = ["the machine was busy"] if self._load.is_busy or settings.shares_gpu else []
        faults += [f"{part} had a fallback kernel" for part in settings.fallbacks]
        ways = [f"{world.size} x {settings.device_name}"]
        ways += [counted(torch.get_num_threads(), "thread")] if world.device.type == "cpu" else []
        ways += ["compiled"] if settings.compile else []
        if reads_every_step and world.device.type != "cpu":
            ways.append("waited for at every step")
        seconds = self.steady_seconds / self.steady_steps
        return Pace(step_seconds=seconds, device=", ".join(ways), faults=faults)

    def begin_step(self) -> None:
        self._step_began = time.monotonic()

    @property
    def is_warm(self) -> bool:
        return self.steady_steps >= 0

    def end_steps(self, tokens: Sequence[int]) -> list[Record]:
        """The speeds of the steps since `begin_step`, each with the tokens seen by its end.

        Call this once the GPU has finished them. They share their time equally.
        """
        self.step_seconds = (time.monotonic() - self._step_began) / len(tokens)
        ends = (self._step_began + self.step_seconds * (n + 1) for n in range(len(tokens)))
        return list(map(self._end_step, tokens, ends))

    def _end_step(self, tokens: int, now: float) -> Record:
        self.seconds += self.step_seconds
        self.steady_steps += 1
        if self.steady_steps > 0:
            self.steady_seconds += self.step_seconds
        elif self.steady_steps == 0:
            world = self._run.world
            self._load = Load(world.device.type == "cuda", world.rank_info.local_size)
        speed = (tokens - self._tokens_before) / self.step_seconds
        overall_speed = (tokens - self._tokens_at_start) / (now - self._began)
        self._tokens_before = tokens
        record = {
            "tokens_per_second": speed,
            "end_to_end_tokens_per_second": overall_speed,
            "train_seconds": self.seconds,
        }
        if self._flops:
            # A float, since W&B and many JSON readers hold integers only up to 2**63.
            record["flops"] = float(tokens * self._flops)
            if self._peak_flops:
                record["mfu"] = speed * self._flops / self._peak_flops
                record["end_to_end_mfu"] = overall_speed * self._flops / self._peak_flops
        return record


def peak_flops(device: torch.device, precision: Precision) -> float | None:
    """A GPU's dense bf16 FLOP/s, or None if that is unknown, since a wrong MFU would mislead."""
    if device.type != "cuda" or precision != "bf16-mixed":
        return None
    name = device_name(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a chip that the table lacks
        if re.fullmatch(DATA_CENTRE, name):
            return get_available_flops(device, torch.bfloat16)
        if re.fullmatch(GEFORCE, name) and (plain := get_available_flops(device, torch.float32)):
            return 2 * plain  # the table's bf16 entry leaves out the tensor cores, which double it
    return CORRECTED.get(name)
