"""How long `satlab compare` takes on a study of 300 made-up runs."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from satlab.runs.folder import RunFolder, locate_run
from satlab.runs.sweeps import Role, Sweep, save_sweep

RUNS, SEEDS = 300, 3
TOY = "size.d_model=16 size.layers=1 budget.steps=1 data.val_tokens=256 logger=none audit=false"


def fill_study(study: Path, template: RunFolder, sizes: int, steps: int) -> None:
    draws, record, first = random.Random(0), template.read_record(), template.metrics.read()[0]
    lines = (
        first | {"step": n, "tokens": 2048 * n, "train_seconds": n, "train_loss": 3 + 4 * n**-0.5}
        for n in range(1, steps + 1)
    )
    template.metrics.path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    roles = []
    for size, arm in product(range(sizes), range(RUNS // SEEDS // sizes)):
        name, arm_hash = f"arm{arm}", f"{size:05x}{arm:05x}"
        roles.append(Role(name=name, cell={"size": str(size)}, arm_hash=arm_hash, seeds=[0, 1, 2]))
        for seed in range(SEEDS):
            folder = locate_run(study, name, seed, arm_hash)
            shutil.copytree(template.path, folder.path, ignore=shutil.ignore_patterns("*.pt"))
            own = {
                "arm": f"{name},size={size}",
                "arm_hash": arm_hash,
                "seed": seed,
                "step": steps + 1,
                "flops_per_token": record.flops_per_token * 3**size,
                "val_loss": 2 + 0.8**size + arm / 200 + draws.gauss(0, 0.003),
            }
            last = first | {"step": steps + 1, "tokens": 2048 * (steps + 1), "train_seconds": steps}
            last |= {"val_loss": own["val_loss"], "val_bits_per_byte": record.val_bits_per_byte}
            folder.metrics.append(last)
            folder.write_record(record.model_copy(update=own))
    save_sweep(study, Sweep(command="", baseline="arm0", margin=0.01, roles=roles))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=5, choices=[1, 2, 4, 5, 10, 20])
    parser.add_argument("--steps", type=int, default=10_000, help="records in each run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:

        def satlab(*words: str) -> None:
            command = [sys.executable, "-m", "satlab", *words, f"runs_dir={scratch}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

        satlab("train", *TOY.split())
        template = RunFolder(next(Path(scratch).glob("default/*-seed*")))
        fill_study(Path(scratch, "large"), template, arguments.sizes, arguments.steps)
        began = time.perf_counter()
        satlab("compare", "study=large")
        print(f"{RUNS} runs of {arguments.steps:,} records: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
