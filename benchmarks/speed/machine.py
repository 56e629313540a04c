"""What this machine is, and how fast it multiplies matrices."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from satlab.spec.config import Precision

MEASURE_SECONDS = 20  # the best product counts, and a shared machine can be slow for seconds on end


@dataclass(frozen=True)
class Machine:
    name: str
    gpus: int
    precision: Precision
    matmul_flops: float  # measured
    peak_flops: float | None  # by the data sheet
    torch: str

    def __str__(self) -> str:
        return (
            f"{self.name}, {self.precision}, torch {self.torch}. "
            f"Matrix products reach {self.matmul_flops / 1e9:,.0f} GFLOP/s."
        )


def measure_machine(precision: Precision | None) -> Machine:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        return apart.submit(_measure, precision).result()


def _measure(precision: Precision | None) -> Machine:
    import torch

    from satlab.runtime import hardware
    from satlab.training.speed import peak_flops

    device = hardware.pick_device()
    precision, name = precision or hardware.best_precision(device), hardware.device_name(device)
    size = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    times: list[float] = []
    while sum(times) < MEASURE_SECONDS:
        began = time.perf_counter()
        torch.mm(a, b, out=out)[0, 0].item()
        times.append(time.perf_counter() - began)
    peak, gpus = peak_flops(device, precision), torch.cuda.device_count()
    return Machine(name, gpus, precision, 2 * size**3 / min(times), peak, str(torch.__version__))
