"""Time contenders in turn, each in a process of its own, so that a slow moment falls on all.

No torch here: a child's peak memory starts at its parent's.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from scipy import stats
from tabulate import tabulate

from satlab.config.compose import composer_for
from satlab.spec.plan import RunPlan
from satlab.sweep.jobs import plan_jobs

ROOT = Path(__file__).parents[2]
MARK = "turn: "
# The budget is never reached, so no turn holds a validation or a save.
ENDLESS = "budget.steps=1000000 data.val_tokens=4096 checkpoint.every_minutes=null audit=false"
# What satlab sets for itself on a CPU.
KEEP_MEMORY = ("MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**62}")


@dataclass
class Contender:
    name: str
    command: list[str]
    plan: RunPlan
    speeds: list[float] = field(default_factory=list)  # tokens per second, by round
    peak_bytes: int = 0
    loss: float = math.nan  # of its last step

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def flops(self) -> float:
        """Per second."""
        return self.speed * self.plan.flops_per_token


def output_of(command: list[str], errors: int = subprocess.STDOUT) -> str:
    with subprocess.Popen(
        command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=errors
    ) as process:
        output, apart = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{apart or ''}{output}"[-20_000:])
    return output


def plan_of(overrides: str) -> RunPlan:
    with composer_for(None) as composer:
        return plan_jobs(composer, overrides.split(), False).jobs[0].plan


def ours(name: str, overrides: str, loop: str = "real") -> Contender:
    overrides = f"{ENDLESS} logger.mode=offline trainer.devices=1 {overrides}"
    command = [sys.executable, "-m", "benchmarks.speed.ours", loop, *overrides.split()]
    return Contender(name, command, plan_of(overrides))


def peer(
    python: str, library: str, overrides: str, compiled: bool, keeps_memory: bool = False
) -> Contender:
    plan = plan_of(overrides)
    model, config = plan.model, plan.config
    shape = {key: getattr(model, key) for key in ("vocab_size", "d_model", "d_ff", "heads")} | {
        "layers": len(model.layers),
        "params": plan.counts.params,
        "seq_len": config.seq_len,
        "micro": config.batch.micro,
        "accumulation": config.batch_sequences // (config.batch.micro or 1),
        "precision": config.trainer.precision,
        "compile": compiled,
    }
    command = [python, "-m", "benchmarks.speed.peer", library, json.dumps(shape)]
    name = f"{library}, {'compiled' if compiled else 'eager'}"
    if keeps_memory:
        return Contender(f"{name}, keeping freed memory", ["env", *KEEP_MEMORY, *command], plan)
    return Contender(name, command, plan)


def race(contenders: Sequence[Contender], rounds: int, steps: int, warm_up_at_once: bool) -> None:
    """Fills in their speeds and memory."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        running = []
        for number, contender in enumerate(contenders):
            own = [f"runs_dir={scratch / str(number)}"] if "real" in contender.command else []
            process = subprocess.Popen(
                [*contender.command, *own], cwd=ROOT, text=True, bufsize=1,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            )  # fmt: skip
            running.append((contender, stack.enter_context(process)))
            if not warm_up_at_once:
                _turn_ends(contender, process)
        for contender, process in running if warm_up_at_once else ():
            _turn_ends(contender, process)
        for number in range(rounds):
            for contender, process in running[:: (1, -1)[number % 2]]:
                print(steps, file=process.stdin, flush=True)
                contender.speeds.append(
                    steps * contender.plan.config.batch.tokens / _turn_ends(contender, process)
                )


def _turn_ends(contender: Contender, process: "subprocess.Popen[str]") -> float:
    """Its seconds."""
    said: deque[str] = deque(maxlen=25)
    for line in process.stdout or ():
        if line.startswith(MARK):
            seconds, contender.peak_bytes, contender.loss = json.loads(line.removeprefix(MARK))
            if not math.isfinite(contender.loss):
                raise RuntimeError(f"The loss of {contender.name} is {contender.loss}.")
            return float(seconds)
        said.append(line)
    raise RuntimeError(f"{contender.name} has ended:\n{''.join(said)}")


def ratios(contender: Contender, other: Contender, count: str | None = None) -> list[float]:
    """Of their speeds, round by round: in tokens, or in that `count` of FLOPs."""
    ours, theirs = (getattr(side.plan.counts, count) if count else 1 for side in (contender, other))
    work = ours / theirs
    pairs = zip(contender.speeds, other.speeds, strict=True)
    return [own / others * work for own, others in pairs]


def spread(values: Sequence[float], form: str) -> str:
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def interval(ratios: Sequence[float]) -> str:
    """The geometric mean of paired ratios, and its 95% confidence interval."""
    logs = [math.log(ratio) for ratio in ratios]
    mean = statistics.mean(logs)
    half = stats.t.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return f"{math.exp(mean):.3f}x [{math.exp(mean - half):.3f}, {math.exp(mean + half):.3f}]"


def table(contenders: Sequence[Contender], matmul_flops: float) -> str:
    rows = [
        [contender.name, spread(contender.speeds, ",.0f"), f"{contender.peak_bytes / 1e6:,.0f}"]
        for contender in contenders
    ]
    for row, contender in zip(rows, contenders, strict=True):
        row.append(f"{contender.flops / matmul_flops:.0%}")
    headers = ["Contender", "Tokens/s", "Peak MB", "Share of matrix speed"]
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)
