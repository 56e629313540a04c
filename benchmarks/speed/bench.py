"""satlab's training speed beside litgpt's and Transformers', and across its architectures."""

import argparse
import statistics
import sys
from itertools import product
from pathlib import Path

from benchmarks.speed.machine import Machine, measure_machine
from benchmarks.speed.race import Contender, interval, ours, peer, race, ratios, spread, table
from benchmarks.speed.shapes import ARCHS, CPU_ARCH_SHAPE, CPU_SHAPES, GPU_SHAPES, TOY
from benchmarks.speed.studies import further_seeds, small_steps, tuned_study

DUELS = {"duel": ("small", 100), "duel-130m": ("130m", 20)}  # each with its shape and rounds
SUITES = (*DUELS, "small", "130m", "archs", "overhead", "seeds", "steps", "study")


def against_peers(name: str, machine: Machine, python: str, rounds: int) -> None:
    shape = (GPU_SHAPES if machine.gpus else CPU_SHAPES)[name]
    shape += f" trainer.precision={machine.precision}"
    print(f"\n{name}: {shape}")
    peers: list[tuple[Contender, Contender]] = []
    for library in ("litgpt", "transformers"):  # a race for each, since memory holds no more
        own = [ours("satlab, compiled", f"{shape} trainer.compile=true")]
        if name == "small":  # a short run is not compiled
            own.append(ours("satlab, eager", f"{shape} trainer.compile=false"))
        settings = product((False, True), (False,) if machine.gpus else (False, True))
        theirs = [peer(python, library, shape, *setting) for setting in settings]
        race([*own, *theirs], rounds, 10 if machine.gpus else 1, warm_up_at_once=False)
        print(f"\n{table([*own, *theirs], machine.matmul_flops)}", flush=True)
        peers += [(own[0], other) for other in theirs]
    real, fastest = min(peers, key=lambda pair: statistics.median(ratios(*pair)))
    print(f"\nSpeed against {fastest.name}: {spread(ratios(real, fastest), '.2f')}")
    real, leanest = max(peers, key=lambda pair: pair[0].peak_bytes / pair[1].peak_bytes)
    print(f"Memory against {leanest.name}: {real.peak_bytes / leanest.peak_bytes:.2f}", flush=True)


def duel(name: str, rounds: int, machine: Machine, python: str) -> None:
    """A shape against each peer at its best, over enough rounds for a narrow interval."""
    shape = f"{CPU_SHAPES[name]} trainer.precision={machine.precision}"
    own = ours("satlab, compiled", f"{shape} trainer.compile=true")
    peers = [
        peer(python, library, shape, compiled=True, keeps_memory=not machine.gpus)
        for library in ("litgpt", "transformers")
    ]
    race([own, *peers], rounds, 10 if machine.gpus else 1, warm_up_at_once=True)
    print(f"\nduel: {shape}\n\n{table([own, *peers], machine.matmul_flops)}\n")
    for other in peers:
        print(f"Speed against {other.name}: {interval(ratios(own, other))}", flush=True)


def across_archs(machine: Machine, rounds: int) -> None:
    shape = GPU_SHAPES["130m"] if machine.gpus else CPU_ARCH_SHAPE
    shape += f" trainer.precision={machine.precision} trainer.compile=true"
    vanilla, *others = contenders = [ours(arch, f"{shape} arch={arch}") for arch in ARCHS]
    race(contenders, 3 * rounds, 1, warm_up_at_once=False)
    print(f"\narchs: {shape}\n\n{table(contenders, machine.matmul_flops)}\n")
    for other in others:
        print(
            f"{other.name} against vanilla: tokens/s {spread(ratios(other, vanilla), '.2f')}, "
            f"FLOP/s {spread(ratios(other, vanilla, 'flops_per_token_causal'), '.2f')}, "
            f"memory {other.peak_bytes / vanilla.peak_bytes:.2f}",
            flush=True,
        )


def loop_overhead(rounds: int) -> None:
    """On a model so small that the difference is not lost in the noise of a step."""
    shape = f"{TOY} seq_len=16 batch.tokens=2048 batch.micro=128 trainer.precision=32-true"
    shape += " size.layers=1 size.d_model=8 size.d_ff=8"
    real, bare = contenders = [ours(loop, shape, loop) for loop in ("real", "bare")]
    race(contenders, 3 * rounds, 25, warm_up_at_once=False)
    ms = [
        2048e3 * (1 / real_speed - 1 / bare_speed)
        for real_speed, bare_speed in zip(real.speeds, bare.speeds, strict=True)
    ]
    print(f"\nLightning, logging and data: {spread(ms, '.1f')} ms a step", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has both peers")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"])
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    parser.add_argument("--steps", type=int, default=200, help="of each run of the study")
    arguments = parser.parse_args()
    python = str(Path(arguments.peers).absolute())
    print(machine := measure_machine(arguments.precision), flush=True)
    for suite in arguments.suites:
        if suite in DUELS:
            duel(*DUELS[suite], machine, python)
        elif suite == "archs":
            across_archs(machine, arguments.rounds)
        elif suite == "overhead":
            loop_overhead(arguments.rounds)
        elif suite == "seeds":
            print()
            further_seeds(compiled=False)
            further_seeds(compiled=True)
        elif suite == "steps":
            small_steps(machine.precision, arguments.rounds)
        elif suite == "study":
            tuned_study(arguments.steps)
        else:
            against_peers(suite, machine, python, arguments.rounds)


if __name__ == "__main__":
    main()
