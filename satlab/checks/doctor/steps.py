"""A few real steps, through `satlab train` itself."""

import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from satlab.checks.doctor.finding import Finding, last_line
from satlab.runs.folder import RunFolder
from satlab.runtime.workers import python_path

STEPS, WARM_UP_STEPS = 8, 2
STEPS_SECONDS = 1200
CURE = (
    "Mend any line above first. format=json has the whole output. trainer.compile=false, "
    "trainer.kernels=torch or trainer.devices=1 narrows it down."
)
# With these, the child would take itself for one rank of the job that the doctor runs in.
OUTER_JOB = ("SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "LOCAL_WORLD_SIZE")


def check_steps(arguments: Sequence[str], compiled: bool, scratch: Path) -> Finding:
    """Train the model that `arguments` choose for a few steps, compiled if a whole run would be."""
    own = [f"budget.steps={STEPS}", f"val_every={STEPS}", "log_every=1", "logger=none"]
    own += [f"runs_dir={scratch}", "study=steps", f"trainer.compile={compiled}"]
    command = [sys.executable, "-P", "-m", "satlab", "train", *arguments, *own]
    environment = {name: value for name, value in os.environ.items() if name not in OUTER_JOB}
    try:
        ended = subprocess.run(
            command,
            env=environment | python_path(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=STEPS_SECONDS,
        )
    except subprocess.TimeoutExpired as late:
        output = (late.stdout or b"").decode(errors="replace")
        detail = f"They did not end in {STEPS_SECONDS // 60} minutes."
        return Finding("steps", "fail", detail, CURE, {"output": output})
    if ended.returncode:
        return Finding("steps", "fail", last_line(ended.stdout), CURE, {"output": ended.stdout})
    folder = RunFolder(next((scratch / "steps").glob("[!.]*")))
    record, timed = folder.read_record(), folder.metrics.read()[WARM_UP_STEPS:]
    facts = {
        key: statistics.median(row[key] for row in timed) if key in timed[0] else None
        for key in ("tokens_per_second", "mfu")
    }
    memory, machine = timed[-1]["peak_memory_gb"], record.hardware
    mfu = "no MFU for this device" if facts["mfu"] is None else f"{facts['mfu']:.1%} MFU"
    spread = "" if machine["strategy"] == "single" else f", {machine['strategy'].upper()}"
    detail = (
        f"{facts['tokens_per_second']:,.0f} tokens/s, {mfu}, {memory:.1f} GB of memory "
        f"({record.arm}, {record.params / 1e6:,.0f}M parameters, {machine['devices']} x "
        f"{machine['device']}{spread}, {record.precision}, {'compiled' if compiled else 'eager'})."
    )
    stored = record.model_dump(include={"val_loss", "hardware", "kernels", "params"})
    facts |= stored | {"peak_memory_gb": memory, "compiled": compiled, "output": ended.stdout}
    if warnings := [line for line in ended.stdout.splitlines() if line.startswith("WARNING: ")]:
        cure = " ".join(line.removeprefix("WARNING: ") for line in warnings)
        return Finding("steps", "warn", detail, cure, facts)
    return Finding("steps", "ok", detail, None, facts)
