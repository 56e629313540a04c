"""Each mixer's time and peak memory for one forward and backward pass, at two contexts.

python benchmarks/mixers.py [--precision 32-true] [--mixers sliding mamba2]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import torch
from tabulate import tabulate
from torch.profiler import ProfilerActivity, profile

from satlab.model import LayerSpec, ModelSpec, Transformer
from satlab.model.context import make_context
from satlab.model.mixers import MIXERS
from satlab.runtime import hardware
from satlab.spec.config import Precision

CONTEXTS = (512, 5120)
REPEATS = 7


def one_pass(mixer: str, length: int, precision: Precision) -> Callable[[], None]:
    """The window, block and state are the same at every context."""
    layers, device = (LayerSpec(mixer=mixer, ffn="none"),), hardware.pick_device()
    spec = ModelSpec(
        vocab_size=1, d_model=256, heads=4, kv_heads=4, layers=layers,
        window=64, block=32, top_blocks=4,
    )  # fmt: skip
    module = Transformer(spec).blocks[0].get_submodule("mixer").to(device)
    x = torch.randn(1, length, spec.d_model, device=device, requires_grad=True)
    context = make_context(spec, x, 0, None)

    def run() -> None:
        with hardware.autocast(device, precision):
            output, _ = module(x, context, None, None)
        torch.autograd.grad(output.float().sum(), [x, *module.parameters()])
        if device.type == "cuda":
            torch.cuda.synchronize()

    return run


def seconds(run: Callable[[], None]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def peak_bytes(run: Callable[[], None]) -> int:
    """Of the tensors that the pass allocates."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    events = [
        event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    return max(
        accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    )


def main() -> None:
    device = hardware.pick_device()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixers", nargs="+", choices=MIXERS, default=list(MIXERS))
    parser.add_argument(
        "--precision", choices=["32-true", "bf16-mixed"], default=hardware.best_precision(device)
    )
    arguments, rows = parser.parse_args(), []
    hardware.keep_freed_memory()  # as training does
    passes = {
        mixer: [one_pass(mixer, length, arguments.precision) for length in CONTEXTS]
        for mixer in arguments.mixers
    }
    # In turn, so that a slow moment falls on all mixers alike. The first round warms up.
    rounds = [
        {mixer: [seconds(run) for run in runs] for mixer, runs in passes.items()}
        for _ in range(REPEATS + 1)
    ][1:]
    for mixer, runs in passes.items():
        by_context = zip(*(timings[mixer] for timings in rounds), strict=True)
        ms = [1e3 * statistics.median(times) for times in by_context]
        mb = [peak_bytes(run) / 1e6 for run in runs]
        rows.append([f"`{mixer}`", *ms, ms[1] / ms[0], *mb, mb[1] / mb[0]])
    headers = [
        h for unit in ("ms", "MB") for h in (*(f"{unit} at {n:,}" for n in CONTEXTS), "Ratio")
    ]
    print(f"{hardware.device_name(device)}, {arguments.precision}, torch {torch.__version__}\n")
    print(tabulate(rows, ["Mixer", *headers], tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
