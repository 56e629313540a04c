"""A run's losses over its training, thinned and smoothed for drawing."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from satlab.study.results import Arm, Run

MAX_RECORDS = 1200
POINTS = 40
KEYS = ("tokens", "train_seconds", "train_loss")


@dataclass(frozen=True)
class History:
    run: Run
    tokens: NDArray[np.float64]
    seconds: NDArray[np.float64]
    loss: NDArray[np.float64]  # of training
    total_tokens: int
    total_seconds: float

    @classmethod
    def of(cls, run: Run) -> Self:
        """Average stretches of equal length, each placed at its middle so that nothing lags."""
        records = run.folder.metrics.read(most=MAX_RECORDS)
        rows = [[line[key] for key in KEYS] for line in records if line["train_loss"] is not None]
        points = np.array(rows, np.float64).reshape(-1, len(KEYS))
        if len(points) > POINTS:
            points = np.array([stretch.mean(0) for stretch in np.array_split(points, POINTS)])
        last = records[-1] if records else dict.fromkeys(KEYS, 0)
        tokens, seconds, loss = points.T
        return cls(run, tokens, seconds, loss, last["tokens"], last["train_seconds"])

    def cost(self, arm_hashes: Container[str]) -> tuple[int, float]:
        """Returns the run's tokens and seconds, less those taken over from one of these arms."""
        record = self.run.record
        if not (parent := record.extended_from) or parent.arm_hash not in arm_hashes:
            return self.total_tokens, self.total_seconds
        shared = parent.step * int(record.definition["batch_tokens"])
        near = self.run.folder.metrics.around("train_seconds", shared)
        seconds = max(
            (line["train_seconds"] for line in near if line["tokens"] <= shared), default=0
        )
        return max(0, self.total_tokens - shared), self.total_seconds - seconds


Histories = Mapping[Arm, list[History]]
