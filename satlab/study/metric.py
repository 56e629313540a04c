"""What is compared: any saved figure, at the end or at equal tokens or FLOPs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from satlab.errors import SatlabError, suggest
from satlab.runs.evaluations import saved_findings
from satlab.study.arms import Arm, Run

LOSS, BITS = "val_loss", "val_bits_per_byte"
# These are in nats, and so tied to one tokenizer.
PER_TOKEN = r"(val|train|test)_loss(/.*)?|splits/.*|corpus/.*/loss"
LOWER_IS_BETTER = (
    rf"{PER_TOKEN}|loss|.*(perplexity|bits_per_byte)([/,].*)?|train_seconds|peak_memory_gb"
)
HIGHER_IS_BETTER = (
    r"accuracy|acc|.*/(acc\w*|contains|mrr|exact_match|f1)(,.*)?|(recall|facts)/.*"
    r"|(end_to_end_)?(tokens_per_second|mfu)"
)
OF_SPEED = r"(end_to_end_)?(tokens_per_second|mfu)|train_seconds|peak_memory_gb"
# With which an evaluation was run. Its figures compare only where these agree.
SETTINGS = ("limit", "shots", "items", "versions", "text")
BROKEN = ("diverged", "failed")


@dataclass(frozen=True)
class Metric:
    name: str = LOSS
    axis: Literal["tokens", "flops"] | None = None  # None for the end of each run
    amount: float | None = None  # None for the most that all finished runs have reached
    direction: Literal["lower", "higher"] | None = None  # the better one, where a user says so

    def __str__(self) -> str:
        if not self.axis:
            return f"final {self.name}"
        return f"{self.name} at {self.amount:,.6g} {'FLOPs' if self.axis == 'flops' else 'tokens'}"

    @property
    def is_per_token(self) -> bool:
        return bool(re.fullmatch(PER_TOKEN, self.name))

    @property
    def is_of_speed(self) -> bool:
        """Whether it depends on how a run was executed, as time and memory do."""
        return bool(re.fullmatch(OF_SPEED, self.name))

    @property
    def needs_same_text(self) -> bool:
        return self.is_per_token or self.name.startswith(BITS)

    @property
    def better(self) -> Literal["lower", "higher"] | None:
        if self.direction:
            return self.direction
        if re.fullmatch(LOWER_IS_BETTER, self.name):
            return "lower"
        return "higher" if re.fullmatch(HIGHER_IS_BETTER, self.name) else None

    def settled(self, arms: Sequence[Arm]) -> Self:
        if not self.axis or self.amount:
            return self
        runs = [
            run
            for arm in arms
            for run in arm.finished or arm.runs
            if run.record.status not in BROKEN
        ]
        reached = [
            last["tokens"] * self._per_token(run)
            for run in runs
            for last in run.folder.metrics.read(self.name, most=2)[-1:]
        ]
        return replace(self, amount=min(reached, default=0))

    def values(self, arm: Arm) -> dict[int, float]:
        """Each seed's value. A run that diverged or failed has none, even from before that."""
        runs = [r for r in arm.runs if r.record.status not in BROKEN] if self.axis else arm.finished
        found = {
            run.record.seed: self._midway(run) if self.axis else self._final(run) for run in runs
        }
        return {seed: value for seed, value in found.items() if value is not None}

    def settings(self, run: Run) -> dict[str, Any]:
        finding = self._finding(run) if self.name not in (LOSS, BITS) else {}
        return {key: finding[key] for key in SETTINGS if key in finding}

    def check_exists(self, arms: Sequence[Arm]) -> None:
        if self.name in (LOSS, BITS):
            return
        logged: set[str] = set()
        evaluated: set[str] = set()
        for run in (run for arm in arms for run in arm.runs):
            ends = run.folder.metrics.read(most=2)
            logged.update(*ends, *run.folder.metrics.read(self.name, most=2))
            for finding in saved_findings(run.folder, run.record.step).values():
                evaluated.update(finding.get("metrics", ()))
            if self.axis or run.record.status != "finished":
                if self.name in logged:
                    return
            elif ends and self.name in ends[-1]:
                return
            if self.name in evaluated and not self.axis:
                return
        if self.name in logged:
            raise SatlabError(f"No run logged {self.name} at its last step. Add at.tokens=common.")
        if self.name in evaluated:
            raise SatlabError(f"{self.name} is from the end of each run. Leave at.{self.axis} out.")
        raise SatlabError(
            f"No run has the metric {self.name}. {suggest(self.name, logged | evaluated)} "
            "`satlab eval` saves more."
        )

    def _per_token(self, run: Run) -> int:
        return run.record.counted_flops if self.axis == "flops" else 1

    def _finding(self, run: Run) -> dict[str, Any]:
        findings = saved_findings(run.folder, run.record.steps).values()
        return next((one for one in findings if self.name in one.get("metrics", ())), {})

    def _final(self, run: Run) -> float | None:
        if self.name in (LOSS, BITS):
            return getattr(run.record, self.name)
        last = next(iter(run.folder.metrics.read(most=2)[-1:]), {})
        return (self._finding(run).get("metrics", {}) | last).get(self.name)

    def _midway(self, run: Run) -> float | None:
        """Linear between the two nearest records, and never beyond them."""
        tokens = round((self.amount or 0) / self._per_token(run), 3)
        records = run.folder.metrics.around(self.name, tokens)
        points = [(r["tokens"], r[self.name]) for r in records if r.get(self.name) is not None]
        if not points or not points[0][0] <= tokens <= points[-1][0]:
            return None
        return float(np.interp(tokens, *np.transpose(points)))
