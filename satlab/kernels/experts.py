"""Hold torch's grouped product to the loop over experts, on the device and at a run's widths."""

from functools import cache

import torch
from torch import Tensor

from satlab.errors import summarise
from satlab.kernels.check import PLAIN, KernelCheck, judged
from satlab.model import ModelSpec, Transformer
from satlab.model.experts import Experts
from satlab.model.grouped import grouped_linear
from satlab.spec.config import Precision

PART, GROUPED = "moe", "grouped_mm"
ALIGNMENT = 8  # numbers of bf16, which are 16 bytes
# Groups may be empty, and need not be a multiple of anything.
ROWS_OF_EXPERTS = (131, 0, 1, 64, 7)


@cache
def check_experts(spec: ModelSpec, device: torch.device, precision: Precision) -> KernelCheck:
    if precision != "bf16-mixed":
        return KernelCheck(PART, PLAIN)
    if any(width % ALIGNMENT for width in (spec.d_model, *(layer.d_ff for layer in spec.layers))):
        fault = f"it needs d_model and d_ff to be multiples of {ALIGNMENT}"
        return KernelCheck(PART, GROUPED, fault=fault, cure="Set match.pin.d_ff to one.")
    generator, rows = torch.Generator().manual_seed(0), sum(ROWS_OF_EXPERTS)
    shapes = (
        (rows, spec.d_model),
        (len(ROWS_OF_EXPERTS), spec.d_ff, spec.d_model),
        (rows, spec.d_ff),
    )
    x, weights, grad = (
        torch.randn(shape, generator=generator).to(device, torch.bfloat16).requires_grad_()
        for shape in shapes
    )
    ends = torch.tensor(ROWS_OF_EXPERTS, device=device).cumsum(0, dtype=torch.int32)

    def results(fast: bool) -> dict[str, Tensor]:
        y = grouped_linear(x, weights, ends, fast)
        found = (y, *torch.autograd.grad(y, (x, weights), grad))
        names = ("the output", "the gradient of the input", "the gradient of the experts")
        return {name: tensor.detach().float() for name, tensor in zip(names, found, strict=True)}

    expected = results(fast=False)
    try:
        return judged(PART, GROUPED, results(fast=True), expected, precision)
    except Exception as error:
        fault = f"it does not run ({summarise(error)})"
        cure = "It needs torch 2.10 and a GPU of compute capability 8.0, or later ones."
        return KernelCheck(PART, GROUPED, fault=fault, cure=cure)


def use_grouped_products(model: Transformer) -> None:
    for module in model.modules():
        if isinstance(module, Experts):
            module.has_fast_kernel = True
