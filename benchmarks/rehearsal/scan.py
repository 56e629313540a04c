"""fla-core's kernels: their values in Triton's interpreter, and their binaries for sm_90.

Triton decides between the two when it is imported, so each needs a process of its own.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.rehearsal.fake_gpu import H100
from benchmarks.rehearsal.fake_inductor import check_binary
from satlab.checks.kernels import check_kernel
from satlab.kernels.fla import load_fla
from satlab.kernels.slots import GPU_KERNELS
from satlab.kernels.tensors import as_operand
from satlab.model.context import make_context
from satlab.model.mixers import MIXERS
from satlab.spec.plan import RunPlan

CPU = torch.device("cpu")


class _Counter(int):
    """fla casts its loop counters, which in the interpreter are plain integers."""

    def to(self, _dtype: object) -> int:
        return int(self)


def rehearse_scan_values(plan: RunPlan) -> str:
    """By the check that a run makes on its GPU."""
    assert os.environ["TRITON_INTERPRET"] == "1"
    config, mixer = plan.config, plan.model.mixers[0]
    with _first_configuration():
        for name, module in list(sys.modules.items()):
            if name.startswith("fla.ops"):
                vars(module)["range"] = lambda *bounds: map(_Counter, range(*bounds))
        result = check_kernel(
            GPU_KERNELS, plan.model, mixer, config.seq_len, config.mask_documents, CPU, "32-true"
        )
    if result.used != "fla":
        raise RuntimeError(f"The fla kernel was not used: {result.fault}")
    return f"outputs and gradients within {result.error:.0e} of plain torch"


def rehearse_scan_binaries(plan: RunPlan) -> str:
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    spec, binaries, launch = plan.model, {}, JITFunction.run

    def compile_only(kernel: JITFunction, *arguments: Any, **options: Any) -> None:
        binary = launch(kernel, *arguments, **options | {"warmup": True})
        check_binary(binary)
        binaries[binary.hash] = binary

    limits = {
        "max_shared_mem": H100.shared_memory_per_block_optin,
        "multiprocessor_count": H100.multi_processor_count,
    }
    h100 = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: limits),
    )
    # fla looks at the GPU when it is imported, and picks its tiles and its triangular solver.
    driver.set_active(h100)
    with (
        patch.multiple(torch.cuda, get_device_properties=lambda *_: H100, device_count=lambda: 1),
        _first_configuration(),
        patch.object(JITFunction, "run", compile_only),
    ):
        mixer = MIXERS[spec.mixers[0]](spec, 0)
        x = torch.zeros(2, 128, spec.d_model)  # the kernels do not depend on the length
        context = make_context(spec, x, 0, None)._replace(kernels=GPU_KERNELS)
        with patch("satlab.kernels.fla.as_operand", _in_bf16):
            mixer(x, context, None, None)[0].sum().backward()
    if not binaries:
        raise RuntimeError("No kernel of fla's was launched.")
    return f"{len(binaries)} kernels for sm_90"


def _in_bf16(z: torch.Tensor) -> torch.Tensor:
    """Only the kernels' operands, since a CPU may take minutes over the products in bf16."""
    return as_operand(z).bfloat16()


@contextmanager
def _first_configuration() -> Iterator[None]:
    """There is no GPU on which to time the others."""
    from triton.runtime.autotuner import Autotuner

    def run(tuner: Autotuner, *arguments: Any, **options: Any) -> Any:
        return tuner.fn.run(*arguments, **options, **tuner.configs[0].all_kwargs())

    with patch.object(Autotuner, "run", run):
        load_fla()
        yield
