"""How long training waits for slow reads and for checkpoints."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.speed.race import interval
from satlab.commands import cli
from satlab.data.batches import Batch, TrainingBatches
from satlab.runs.metrics import MetricsFile
from satlab.training.figures import FigureReader
from satlab.training.micro_batches import StepBatch, StepBatches
from satlab.training.module import TrainingModule

READ_SECONDS = 0.005
# Blocks of steps with and without the delay take turns. Their ends are left out, since the reads
# of one block begin during the block before it.
BLOCK, MARGIN, PAIRS = 14, 4, 20
SAVE_EVERY, SAVES = 3, 5
QUIET = "logger=none audit=false data.val_tokens=2048 val_every=100000 trainer.devices=1"


def step_seconds(overrides: str) -> list[float]:
    with (
        tempfile.TemporaryDirectory(dir=".") as scratch,
        redirect_stdout(StringIO()) as said,
        patch.object(FigureReader, "seconds_between_reads", 0),  # so that each step is timed
    ):
        if cli.main(["train", *f"{QUIET} {overrides}".split(), f"runs_dir={scratch}"]):
            raise RuntimeError(said.getvalue())
        records = MetricsFile(next(Path(scratch).glob("*/*/metrics.jsonl"))).read()
    totals = [0.0, *(record["train_seconds"] for record in records)]
    return [after - before for before, after in pairwise(totals)]


def slow_reads(overrides: str) -> None:
    read, passes = TrainingBatches.at, StepBatches.__iter__
    waits: list[float] = []

    def delayed(self: TrainingBatches, step: int, *share: int) -> Batch:
        batch = read(self, step, *share)
        for _ in batch.inputs if step // BLOCK % 2 else ():
            time.sleep(READ_SECONDS)
        return batch

    def timed(self: StepBatches) -> Iterator[StepBatch]:
        began = time.perf_counter()
        for batch in passes(self):
            waits.append(time.perf_counter() - began)
            yield batch
            began = time.perf_counter()

    with (
        patch.object(TrainingBatches, "at", delayed),
        patch.object(StepBatches, "__iter__", timed),
    ):
        seconds = step_seconds(f"budget.steps={2 * BLOCK * PAIRS} {overrides}")
    blocks = [
        statistics.mean(seconds[at + MARGIN : at + BLOCK - MARGIN])
        for at in range(0, len(seconds), BLOCK)
    ]
    ratios = [slow / quick for quick, slow in zip(blocks[::2], blocks[1::2], strict=True)]
    print(
        f"With each read delayed by {1e3 * READ_SECONDS:.0f} ms, a step of "
        f"{1e3 * statistics.median(blocks[::2]):.0f} ms takes {interval(ratios)} as long. "
        f"Training waits for data for {sum(waits[1:]) / sum(seconds):.2%} of all steps' time."
    )


def checkpoints(overrides: str) -> None:
    """A run's last checkpoint is written while it waits, and the others in the background."""
    waits: list[float] = []
    save: Callable[..., None] = TrainingModule.save

    def timed(*arguments: Any, **options: Any) -> None:
        began = time.perf_counter()
        save(*arguments, **options)
        waits.append(time.perf_counter() - began)

    shape = "size=130m seq_len=1024 batch.tokens=1024"
    steps = f"budget.steps={SAVE_EVERY * (SAVES + 1)} checkpoint.every_steps={SAVE_EVERY}"
    with patch.object(TrainingModule, "save", timed):
        seconds = step_seconds(f"{shape} {steps} {overrides}")
    during, apart = seconds[SAVE_EVERY::SAVE_EVERY], seconds[SAVE_EVERY - 1 :: SAVE_EVERY]
    print(
        f"Training waits {', '.join(f'{wait:.2f}' for wait in waits[:-1])} s for its checkpoints, "
        f"and {waits[-1]:.2f} s for the last. The step after one takes "
        f"{statistics.median(during):.2f} s, and the step before {statistics.median(apart):.2f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cause", choices=["reads", "checkpoints"])
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    measure = slow_reads if arguments.cause == "reads" else checkpoints
    measure(" ".join(arguments.overrides))


if __name__ == "__main__":
    main()
