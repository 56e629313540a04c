"""Where the time of a step goes, by kind of operation."""

import argparse
import re
import time
from collections import defaultdict

from tabulate import tabulate
from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks.speed.ours import bare_step
from benchmarks.speed.shapes import CPU_SHAPES, GPU_SHAPES
from satlab.runtime import hardware

KINDS = {
    "Attention": r"attention|flash|fmha|sdpa",
    "Matrix products": r"::(add|b|baddb)?mm_?$|gemm|nvjet|cutlass",
    "Softmax of the head": r"softmax|::exp_$",
    "Optimiser and clipping": r"adam|foreach|vector_norm|multi_tensor",
    "Fused norms, RoPE and activations": r"Compiled|triton|cpp_fused",
    "Other": "",
}
STEPS = 3


def main() -> None:
    device = hardware.pick_device()
    shapes = GPU_SHAPES if device.type == "cuda" else CPU_SHAPES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=shapes)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--operations", action="store_true", help="list them one by one")
    arguments = parser.parse_intermixed_args()
    defaults = f"trainer.precision={hardware.best_precision(device)} trainer.compile=true"
    step = bare_step([*f"{defaults} {shapes[arguments.shape]}".split(), *arguments.overrides])
    step(), step().item()
    with profile() as trace:
        began = time.perf_counter()
        for _ in range(STEPS):
            step().item()
        seconds = (time.perf_counter() - began) / STEPS
    times: defaultdict[str, float] = defaultdict(float)
    for event in trace.key_averages():
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.key))
        if device.type == "cpu":
            times[event.key[:60] if arguments.operations else kind] += event.self_cpu_time_total
        elif event.device_type == DeviceType.CUDA:
            times[event.key[:60] if arguments.operations else kind] += event.self_device_time_total
    rows = sorted(times.items(), key=lambda row: -row[1])[:20]
    shares = [[kind, f"{microseconds / 1e6 / STEPS / seconds:.1%}"] for kind, microseconds in rows]
    print(tabulate(shares, [f"Of a step of {seconds:.2f} s", "Share"], tablefmt="github"))


if __name__ == "__main__":
    main()
