"""Let Inductor compile for the fake H100. Its code then runs, and its kernels do nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor.config
from torch import Tensor
from torch._dynamo import device_interface
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from benchmarks.rehearsal.fake_gpu import GPU, H100

SETTINGS = {
    "compile_threads": 1,
    "fx_graph_cache": False,
    "benchmark_combo_kernel": True,  # which only makes each kernel note the bytes that it moves
    # These would time kernels, or read tensors' values or addresses.
    "shape_padding": False,
    "joint_graph_constant_folding": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "use_static_cuda_launcher": False,
}


class Kernels:
    """What Inductor has generated and launched."""

    def __init__(self) -> None:
        self.generated: list[CachingAutotuner] = []
        self.on_launch: Callable[[str, float], None] = lambda _name, _bytes: None

    def build_binaries(self) -> int:
        """Compile each kernel for sm_90, with its first launch configuration."""
        for kernel in self.generated:
            binary = kernel._precompile_config(kernel.configs[0]).kernel
            check_binary(binary)
        return len(self.generated)


def check_binary(binary: Any) -> None:
    if not binary.asm["cubin"] or binary.metadata.shared > H100.shared_memory_per_block_optin:
        raise RuntimeError(f"{binary.name} takes {binary.metadata.shared} bytes of shared memory.")


@contextmanager
def inductor_on_fake_gpu() -> Iterator[Kernels]:
    kernels, guards = Kernels(), torch._C._dynamo.guards
    device_interface.caching_worker_device_properties["cuda"] = [H100]
    device_interface.caching_worker_current_devices["cuda"] = 0

    def launch(kernel: CachingAutotuner, *_: Any, **__: Any) -> None:
        facts = kernel.inductor_meta
        kernels.on_launch(facts["kernel_name"], 1e9 * facts.get("kernel_num_gb", 0))

    with (
        torch._inductor.config.patch(SETTINGS),
        torch._functorch.config.patch(enable_autograd_cache=False),
        patch("torch._inductor.scheduler.has_triton", return_value=True),
        patch("torch.utils._triton.has_triton", return_value=True),
        patch("torch.utils._triton.triton_hash_with_backend", return_value="rehearsal"),
        patch.object(device_interface.CudaInterface, "get_device_properties", lambda *_: H100),
        patch.object(device_interface.CudaInterface, "is_bf16_supported", lambda *_, **__: True),
        patch.object(triton_helpers, "set_driver_to_gpu"),
        patch.object(CachingAutotuner, "precompile", lambda k, **_: kernels.generated.append(k)),
        patch.object(CachingAutotuner, "run", launch),
        patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True),
        patch.object(torch.cuda, "_DeviceGuard", nullcontext),
        patch.object(torch.cuda, "set_device"),
        patch.object(guards, "_empty_strided_cuda", _empty),
        patch.object(guards, "_reinterpret_tensor", _view),
        patch.object(guards, "copy_if_misaligned", lambda tensor: tensor, create=True),
    ):
        yield kernels


def _empty(size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=GPU)


def _view(base: Tensor, size: tuple[int, ...], stride: tuple[int, ...], offset: int = 0) -> Tensor:
    return base.detach().as_strided(size, stride, int(base.storage_offset()) + offset)
