"""What only a GPU can show: its kernels' results, NCCL, and speed at the real sizes.

Without a GPU, it rehearses every stage on the CPU at a toy size, and its figures mean nothing.
"""

import argparse
import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

import psutil

from benchmarks.speed.machine import Machine, measure_machine
from benchmarks.speed.race import ROOT, Contender, ours, peer, race
from benchmarks.speed.shapes import ARCHS, GPU_SHAPES, TOY
from satlab.runs.folder import RunFolder

Result = dict[str, Any]


def doctor(*arguments: str) -> Result:
    """Fails with the doctor, and also where a GPU would go without a fast kernel."""
    said = _output([sys.executable, "-m", "satlab", "doctor", "format=json", *arguments], PIPE)
    checks = json.loads(said)["checks"]
    lines = {finding["check"]: finding["detail"] for finding in checks}
    for finding in checks:
        if finding["status"] == "warn" and finding["check"].startswith(("kernel", "steps")):
            raise RuntimeError(f"{finding['detail']} {finding['cure']}")
    return lines


def gradients() -> Result:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "device", "--numprocesses=auto"]
    output = _output(
        ["env", "OMP_NUM_THREADS=1", *command, "--maxprocesses=9", "tests/model/test_fast_paths.py"]
    )
    return {"pytest": output.splitlines()[-1]}


def speed(machine: Machine, size: str, variants: list[str], with_peer: bool) -> Result:
    """The first contender's FLOP/s are what the others' are compared with."""
    shape = f"{GPU_SHAPES[size]} trainer.compile=true" if machine.gpus else TOY
    shape += f" trainer.precision={machine.precision}"
    contenders = [ours(variant, f"{shape} {variant}") for variant in variants]
    if with_peer:
        contenders.append(peer(sys.executable, "transformers", shape, bool(machine.gpus)))
    race(contenders, rounds=3, steps=1, warm_up_at_once=True)
    return {
        contender.name: _figures(contender, machine)
        | {"of_first": round(contender.flops / contenders[0].flops, 3)}
        for contender in contenders
    }


def _figures(contender: Contender, machine: Machine) -> Result:
    return {
        "tokens_per_second": round(contender.speed),
        "peak_gb": round(contender.peak_bytes / 1e9, 2),
        "share_of_matmul": round(contender.flops / machine.matmul_flops, 3),
        "mfu": machine.peak_flops and round(contender.flops / machine.peak_flops, 3),
    }


def strategies(machine: Machine) -> Result:
    """Compiled, with masks and Muon. Each saves half way, and the other resumes from there."""
    ranks = machine.gpus or 2
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1", "-m", "satlab", "train"]
    options = f"size=130m batch.tokens={32_768 * ranks} optim.lr=0.002"
    if not machine.gpus:
        options = f"{TOY} batch.tokens={256 * ranks}"
    options += " arch=satformer optim=muon mask_documents=true trainer.compile=true budget.steps=8"
    options += f" checkpoint.every_steps=4 trainer.precision={machine.precision}"
    options += " logger=none data.val_tokens=9999"
    with tempfile.TemporaryDirectory() as scratch:
        losses = {}
        for first, second in (("ddp", "fsdp"), ("fsdp", "ddp")):
            command = [*torchrun, *options.split(), f"runs_dir={scratch}", f"study={first}"]
            said = _output([*command, f"trainer={first}"])
            folder = RunFolder(next(Path(scratch, first).glob("[!.]*")))
            record = folder.read_record()
            losses[first] = record.val_loss or math.nan
            next(folder.checkpoints.glob("step-00000008*")).rename(Path(scratch, f"last-{first}"))
            folder.write_record(record.model_copy(update={"status": "interrupted"}))
            said += _output([*command, f"trainer={second}"])
            losses[f"{first}, then {second}"] = folder.read_record().val_loss or math.nan
            expected = ("DDP over", "FSDP over", "From step 4")
            if "WARNING" in said or not all(part in said for part in expected):
                raise RuntimeError(said)
    if not all(abs(loss - losses["ddp"]) < 5e-3 for loss in losses.values()):
        raise RuntimeError(f"The losses differ: {losses}")
    return {"ranks": ranks, "losses": losses}


def _output(command: list[str], errors: int = STDOUT) -> str:
    with subprocess.Popen(command, cwd=ROOT, text=True, stdout=PIPE, stderr=errors) as process:
        output, apart = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{apart or ''}{output}"[-20_000:])
    return output


def _out_of_time(*_: object) -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    raise TimeoutError("The time is up.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.jsonl"))
    parser.add_argument("--seconds", type=int, default=3600, help="after which it stops")
    parser.add_argument("--only", default="", help="the stages whose name has this")
    arguments = parser.parse_args()
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(arguments.seconds)
    machine = measure_machine(None)
    print(machine, "" if machine.gpus else "This is a rehearsal.", flush=True)
    vanilla, *others = (f"arch={arch}" for arch in ARCHS)
    large = "size=1.3b batch.tokens=131072" if machine.gpus else f"{TOY} trainer.devices=2"
    stages: dict[str, Callable[[], Result]] = {
        "doctor": partial(doctor, "checks=driver,compiler,kernels,collectives"),
        "130m vanilla": partial(speed, machine, "130m", [vanilla, "mask_documents=true"], True),
        # One at a time, since a GPU holds no two of these.
        "1.3b vanilla": partial(speed, machine, "1.3b", [vanilla], False),
        "strategies": partial(strategies, machine),
        "130m others": partial(speed, machine, "130m", [vanilla, *others], False),
        "1.3b on every GPU": partial(doctor, "checks=steps", "optim=muon", *large.split()),
        "gradients": gradients,
        "1.3b satformer": partial(speed, machine, "1.3b", ["arch=satformer"], False),
        "1.3b transformers": partial(speed, machine, "1.3b", [], True),
    }
    if not (left := [name for name in stages if arguments.only in name]):
        parser.error(f"--only names none of the stages: {', '.join(stages)}")
    for name in list(left):
        began = time.monotonic()
        try:
            result = stages[name]()
            left.remove(name)
        except (RuntimeError, TimeoutError) as error:
            result = {"error": str(error)}
        line = {"stage": name, "machine": str(machine), "seconds": round(time.monotonic() - began)}
        with arguments.out.open("a") as file:
            for stream in (file, sys.stdout):
                print(json.dumps(line | result), file=stream, flush=True)
        if not signal.getitimer(signal.ITIMER_REAL)[0]:
            break
    print(f"Failed or not reached: {', '.join(left) or 'nothing'}.")
    return int(bool(left))


if __name__ == "__main__":
    sys.exit(main())
