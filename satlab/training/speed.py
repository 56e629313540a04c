"""The speed of each step, and of the run since it started or resumed."""

import time

from satlab.runs.metrics import Record
from satlab.spec.plan import RunPlan
from satlab.training.active_run import ActiveRun
from satlab.training.peak_flops import peak_flops


class SpeedMeter:
    def __init__(self, run: ActiveRun, seconds_so_far: float) -> None:
        self.seconds = seconds_so_far  # in steps, without validation and saving
        self._flops = run.plan.flops_per_token if isinstance(run.plan, RunPlan) else None
        peak = peak_flops(run.world.device, run.settings.precision)
        self._peak_flops = peak and peak * run.world.size

    def start(self, tokens: int) -> None:
        self._tokens_at_start = self._tokens_before = tokens
        self._began = self._step_began = time.monotonic()

    def begin_step(self) -> None:
        self._step_began = time.monotonic()

    def end_step(self, tokens: int) -> Record:
        """Call it once the GPU has finished the step."""
        now = time.monotonic()
        self.seconds += now - self._step_began
        speed = (tokens - self._tokens_before) / (now - self._step_began)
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
