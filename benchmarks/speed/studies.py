"""The time of a whole study, of its steps, and of each job outside its steps."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data import topics

from benchmarks.speed.race import interval, ours, race, ratios, spread
from satlab.runs.metrics import MetricsFile
from satlab.runs.study import runs_and_trials

SATLAB = [sys.executable, "-u", "-m", "satlab"]
ROOT = Path(__file__).parents[2]
RELEASE = "6ec2c6a"
STUDY = ["size=tiny", "data.val_tokens=8192", "logger=none"]


def _release_in(scratch: Path) -> Path:
    (release := scratch / "release").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
    return release


def small_steps(precision: str, rounds: int) -> None:
    """`tiny` under Muon on one thread, compiled as in a study, beside the release's default."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        release = _release_in(scratch)
        # The two versions prepare the default data differently, so they get a split of their own.
        shutil.copy(topics.__file__, scratch / "train.txt")
        shutil.copy(json.encoder.__file__, scratch / "val.txt")
        shape = f"size=tiny optim=muon batch.micro=16 trainer.precision={precision} data=files"
        shape += (
            f" data.path={scratch}/train.txt data.val_path={scratch}/val.txt schedule.warmup=1e-5"
        )
        now = ours("now", f"{shape} cache_dir={scratch}/now trainer.compile=true")
        before = ours(RELEASE, f"{shape} cache_dir={scratch}/before trainer.compile=false")
        now.command[:0] = ["env", "OMP_NUM_THREADS=1"]
        before.command[:0] = ["env", "-C", str(release), "OMP_NUM_THREADS=1"]
        race([now, before], 3 * rounds, 3, warm_up_at_once=True)
    print(
        f"\nSteps of tiny under Muon: {interval(ratios(now, before))} the speed of {RELEASE}. "
        f"The last losses are {now.loss:.4f} and {before.loss:.4f}.",
        flush=True,
    )


def tuned_study(steps: int) -> None:
    """A tuned study under the default launcher, and then the same runs under the release's."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        release = _release_in(scratch)
        budget = f"budget.steps={steps}"
        sweep = ["arch=vanilla,satformer", "seed=0,1,2", "tune=true", budget]
        now = _seconds(ROOT, scratch / "now", sweep)
        arms = {
            f"run{number}": [
                f"arch={record.arm.partition(',')[0]}",
                f"seed={record.seed}",
                f"optim.lr={record.definition['optim']['lr']}",
            ]
            for number, (_, record) in enumerate(runs_and_trials(scratch / "now/default"))
        }
        (file := scratch / "default.yaml").write_text(json.dumps({"arms": arms}))
        before = _seconds(release, scratch / "before", [f"sweep={file}", budget])
    print(
        f"A tuned study of {len(arms)} runs of {steps} steps: {now:.0f} s, and {before:.0f} s at "
        f"{RELEASE}. That is {before / now:.2f}x as fast.",
        flush=True,
    )


def _seconds(checkout: Path, runs_dir: Path, sweep: list[str]) -> float:
    """Preparing the data does not count. Compiling does, from an empty cache."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    environment["TORCHINDUCTOR_CACHE_DIR"] = f"{runs_dir}-compiled"

    def satlab(*words: str) -> None:
        command = [*SATLAB, *words, *STUDY, f"runs_dir={runs_dir}", f"cache_dir={runs_dir}-cache"]
        subprocess.run(command, cwd=checkout, env=environment, check=True, capture_output=True)

    satlab("prepare")
    began = time.perf_counter()
    satlab("train", "-m", *sweep)
    return time.perf_counter() - began


def further_seeds(compiled: bool) -> None:
    """From the start of a job to that of the next, less its steps at the last one's pace."""
    steps = 4
    with tempfile.TemporaryDirectory() as scratch:
        options = f"-m seed=range(7) budget.steps={steps} data.val_tokens=128 val_every={steps}"
        options += f" logger.mode=offline trainer.devices=1 trainer.compile={compiled}"
        options += " hydra/launcher=parallel hydra.launcher.max_jobs=1"
        command = [*SATLAB, "train", *options.split(), f"runs_dir={scratch}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sweep:
            starts = [time.perf_counter() for line in sweep.stdout or () if "started on" in line]
        if sweep.returncode:
            sys.exit("The sweep failed.")
        costs = []
        for seed in range(1, 6):
            *_, before, last = MetricsFile(
                next(Path(scratch).glob(f"*/*-seed{seed}-*/metrics.jsonl"))
            ).read()
            in_steps = steps * (last["train_seconds"] - before["train_seconds"])
            costs.append(starts[seed + 1] - starts[seed] - in_steps)
    mode = "compiled" if compiled else "eager"
    print(f"Each further seed, {mode}: {spread(costs, '.2f')} s", flush=True)
