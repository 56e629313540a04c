"""The driver, the compiler, and the links between devices."""

import time

import torch
import torch.distributed as dist

from satlab.checks.doctor.finding import Finding, run_isolated
from satlab.errors import SatlabError, counted
from satlab.runtime import gpus, hardware
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.world import World
from satlab.spec.memory import GB

COLLECTIVE_SECONDS = 180
MESSAGE_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}
NCCL_CURE = (
    "Run it again with NCCL_DEBUG=INFO and format=json. A container needs a large /dev/shm. If "
    "NCCL_P2P_DISABLE=1 helps, the links between the GPUs need an administrator."
)


def check_driver() -> Finding:
    driver = gpus.driver_version()
    facts = {"driver": driver, "cuda": torch.version.cuda}
    try:
        count = gpus.count_gpus()
    except SatlabError as error:
        return Finding("driver", "fail", "torch cannot use the GPUs.", str(error), facts)
    if gpus.has_idle_gpus():
        cure = f"The machine has GPUs, and {gpus.why_unusable()}"
        return Finding("driver", "fail", "Runs would train on the CPU.", cure, facts)
    if not count:
        name = hardware.device_name(torch.device("cpu"))
        return Finding(
            "driver", "ok", f"No GPU is visible, so runs train on the {name}.", None, facts
        )
    names = [torch.cuda.get_device_name(index) for index in range(count)]
    listed = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    detail = f"{listed}, with driver {driver} and torch {torch.__version__}."
    return Finding("driver", "ok", detail, None, facts | {"gpus": names})


def check_compiler(device: torch.device) -> Finding:
    if found := hardware.find_compiler(device):
        return Finding("compiler", "ok", found)
    lost = "compiling or the fast kernels" if device.type == "cuda" else "compiling"
    cure = f"Install {hardware.COMPILER_NAMES[device.type]}."
    return Finding("compiler", "warn", f"There is none, so runs go without {lost}.", cure)


def check_collectives(gpu_count: int) -> list[Finding]:
    """Run collectives between all GPUs, or between two processes on the CPU."""
    cure = NCCL_CURE if gpu_count else "Let processes on this machine connect over loopback."
    return run_isolated("collectives", _exchange, cure, COLLECTIVE_SECONDS, ranks=gpu_count or 2)


def _exchange(rank_info: RankInfo) -> list[Finding]:
    """Run the three collectives that DDP and FSDP use, on values whose results are known."""
    world = World.join(rank_info)
    size, total = MESSAGE_ELEMENTS[world.device.type], rank_info.size * (rank_info.size + 1) // 2
    own = torch.full((size,), rank_info.rank + 1.0, device=world.device)
    summed, gathered = own.clone(), [torch.empty_like(own[:1024]) for _ in range(rank_info.size)]
    scattered = torch.empty_like(own[:1024])
    dist.all_reduce(summed)
    dist.all_gather(gathered, own[:1024])
    dist.reduce_scatter(scattered, [own[:1024].clone() for _ in range(rank_info.size)])
    is_right = bool((summed == total).all() and (scattered == total).all()) and all(
        bool((piece == rank + 1).all()) for rank, piece in enumerate(gathered)
    )
    if not all(world.gather(is_right)[0]):
        raise RuntimeError("A collective gave a wrong result.")
    began = time.perf_counter()
    dist.all_reduce(own)
    own[0].item()  # waits for a GPU
    speed, backend = own.nbytes / (time.perf_counter() - began) / GB, dist.get_backend()
    world.leave()
    detail = f"{counted(rank_info.size, 'rank')} on {backend} agree."
    if rank_info.size > 1:
        detail += f" They add up {speed:,.1f} GB of gradients a second."
    facts = {"ranks": rank_info.size, "backend": backend, "all_reduce_gb_per_second": speed}
    return [Finding("collectives", "ok", detail, None, facts)]
