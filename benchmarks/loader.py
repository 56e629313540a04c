"""How fast a corpus of 30B tokens opens and gives a batch, and how fast the loader runs.

python benchmarks/loader.py [--scratch FOLDER]    # which needs sparse files, and 2 GB
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from tabulate import tabulate

if TYPE_CHECKING:
    from satlab.data.batches import TrainingBatches

FILE_TOKENS, VOCAB_SIZE = 10**8, 50_257
SEQ_LEN, SEQUENCES = 2048, 256


def write_files(folder: Path, files: int, is_sparse: bool) -> None:
    import numpy as np

    generator = np.random.default_rng(0)
    folder.mkdir()
    generator.integers(VOCAB_SIZE, size=10**6, dtype="<u2").tofile(folder / "val.bin")
    for number in range(files):
        with (folder / f"train-{number:03}.bin").open("wb") as file:
            if not is_sparse:
                ids = generator.integers(VOCAB_SIZE, size=FILE_TOKENS, dtype="<u2")
                ids[::1000] = VOCAB_SIZE - 1  # the separator
                ids.tofile(file)
            file.truncate(2 * FILE_TOKENS)


def overrides(folder: Path) -> list[str]:
    return ["data=tokens", f"data.path={folder}", f"cache_dir={folder.parent / 'cache'}"]


def open_batches(folder: Path, mask_at: int | None = None) -> "TrainingBatches":
    """As `train` does. The imports are part of what is timed."""
    from satlab.config.compose import composer_for
    from satlab.data.batches import TrainingBatches
    from satlab.data.prepare import prepare
    from satlab.sweep.jobs import plan_jobs

    with composer_for(None) as composer, contextlib.redirect_stdout(io.StringIO()):
        corpus = prepare(plan_jobs(composer, overrides(folder), False).jobs[0].plan.config)
    return TrainingBatches(corpus.sources, SEQ_LEN, SEQUENCES, 0, mask_at)


def open_and_read(folder: Path, step: int) -> tuple[float, float]:
    began = time.perf_counter()
    open_batches(folder).at(step)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - began, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def tokens_per_second(folder: Path, mask_at: int | None) -> float:
    batches, times = open_batches(folder, mask_at), []
    for step in range(200):
        began = time.perf_counter()
        batches.at(step)
        times.append(time.perf_counter() - began)
    return SEQ_LEN * SEQUENCES / statistics.fmean(times)


def time_prepare(folder: Path) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "satlab", "prepare", *overrides(folder)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path)
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory(dir=parser.parse_args().scratch) as scratch, fresh:
        sparse, full = Path(scratch, "sparse"), Path(scratch, "full")
        fresh.submit(write_files, sparse, 300, True).result()
        fresh.submit(write_files, full, 10, False).result()
        rows = [
            ["`prepare`, once, on 30B tokens in sparse files", f"{time_prepare(sparse):.1f} s"],
            ["`prepare`, once, on 1B tokens", f"{time_prepare(full):.1f} s"],
        ]
        for step in (0, 57_000, 10**9):
            seconds, peak = fresh.submit(open_and_read, sparse, step).result()
            what = f"Import, open the 30B, and read the batch of step {step:,}"
            rows.append([what, f"{seconds:.2f} s, {peak:.0f} MB"])
        for masks, mask_at in (("", None), (", with document masks", VOCAB_SIZE - 1)):
            rate = fresh.submit(tokens_per_second, full, mask_at).result()
            rows.append([f"The loader on the 1B{masks}", f"{rate / 1e6:.0f}M tokens/s"])
    print(tabulate(rows, ["What", "Result"], tablefmt="github"))


if __name__ == "__main__":
    main()
