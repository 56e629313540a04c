"""A model at its real size through Inductor: its binaries, its roofline and its memory."""

from collections import Counter
from dataclasses import replace

import torch

from benchmarks.rehearsal.fake_gpu import FakeGpu
from benchmarks.rehearsal.fake_inductor import inductor_on_fake_gpu
from benchmarks.rehearsal.fake_training import FakeTraining
from benchmarks.rehearsal.roofline import PEAK, Roofline, flex_seconds
from satlab.spec.counts import count
from satlab.spec.execution import Execution, planned_on_gpu
from satlab.spec.memory import GB, estimate_memory
from satlab.spec.plan import RunPlan

MICRO = 2
SHALLOW_LAYERS = 4
MEMORY_TOLERANCE = 0.15


def rehearse_compiled(plan: RunPlan) -> str:
    torch.compiler.reset()
    execution, roofline = replace(planned_on_gpu(plan), compiled=True), Roofline()
    with inductor_on_fake_gpu() as kernels:
        with FakeGpu() as gpu:
            training = FakeTraining(plan, execution, MICRO)
            training.forward_and_backward()
            kernels.on_launch = roofline.triton_kernel
            with gpu.observed(roofline.operator):
                training.forward_and_backward()
        seconds = sum(roofline.seconds.values())
        memory = [
            _check_memory(own, replace(execution, compiled=compiled))
            for compiled in (True, False)
            for own in (_shallow(plan), plan)
        ]
        binaries = kernels.build_binaries()
    for mixer, layers in Counter(layer.mixer for layer in plan.model.layers).items():
        seconds += MICRO * layers * flex_seconds(plan, mixer)
    mfu = plan.flops_per_token * MICRO * plan.config.seq_len / seconds / PEAK
    return (
        f"{binaries} kernels for sm_90; roofline {1e3 * seconds:.0f} ms, {mfu:.1%} MFU; memory "
        f"compiled {memory[0]}, {memory[1]}; eager {memory[2]}, {memory[3]}"
    )


def tracked_peak(plan: RunPlan, execution: Execution, micro: int = MICRO) -> int:
    """Over a step of two passes, once the optimiser has its state."""
    with FakeGpu() as gpu:
        training = FakeTraining(plan, execution, micro)
        for passes in (1, 2):
            gpu.peak_bytes = gpu.bytes
            for _ in range(passes):
                training.forward_and_backward()
            training.update()
        return gpu.peak_bytes


def _check_memory(plan: RunPlan, execution: Execution) -> str:
    trainer, tracked = plan.config.trainer, tracked_peak(plan, execution)
    bf16, recompute = trainer.precision != "32-true", trainer.activation_checkpointing is True
    error = estimate_memory(plan, bf16, 1, recompute, execution).total(MICRO) / tracked - 1
    found = f"{tracked / GB:.1f} GB at {len(plan.model.layers)} layers (estimate {error:+.0%})"
    # The estimate knows nothing of a plug-in's own tensors.
    if abs(error) > MEMORY_TOLERANCE and not plan.model.plugins:
        raise RuntimeError(f"The memory estimate is off, with {execution}: {found}")
    return found


def _shallow(plan: RunPlan) -> RunPlan:
    model = replace(plan.model, layers=plan.model.layers[:SHALLOW_LAYERS])
    counts = count(model, plan.config.seq_len)
    return replace(plan, matched=replace(plan.matched, model=model), counts=counts)
