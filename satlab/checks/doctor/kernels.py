"""Check each kernel that training would use on this device against its reference."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from satlab.checks.doctor.finding import Finding, run_isolated
from satlab.checks.kernels import INSTALL_FLA, TOLERANCE, check_parts, with_gradients
from satlab.evaluation.gaps import euclidean, gap
from satlab.kernels.slots import PLAIN, kernels_for
from satlab.model import ModelSpec
from satlab.model.kernels import NO_KERNELS
from satlab.model.loss import summed_loss
from satlab.model.softmax import attend
from satlab.runtime import hardware
from satlab.runtime.rank_info import RankInfo
from satlab.spec.config import Precision
from satlab.spec.plan import RunPlan

KERNEL_SECONDS = 900
REINSTALL = "Install another version of torch, and report `satlab doctor format=json`."


def check_kernels(plan: RunPlan) -> list[Finding]:
    """Check the kernels for the mixers of `plan`, which has them all."""
    cure = "A kernel crashed. trainer.kernels=torch trains without the fast ones."
    return run_isolated("kernels", partial(_check_all, plan), cure, KERNEL_SECONDS)


def _check_all(plan: RunPlan, _rank_info: RankInfo) -> list[Finding]:
    device = hardware.pick_device()
    precision = hardware.best_precision(device)
    findings = list(_check_common(plan.model, device, precision))
    if (kernels := kernels_for(device)) == NO_KERNELS:
        detail = "FlexAttention and fla-core need a GPU. Mixers run in plain torch here."
        return [*findings, Finding("kernel: mixers", "skip", detail)]
    for found in check_parts(kernels, plan, packed=True, device=device, precision=precision):
        name = f"kernel: {found.part}"
        if found.fault:
            detail = f"The {found.kernel} kernel is not used: {found.fault}."
            findings.append(
                Finding(name, "warn" if found.cure == INSTALL_FLA else "fail", detail, found.cure)
            )
        elif found.kernel != PLAIN:
            detail = f"{found.kernel} is within {found.error:.1e} of plain torch."
            findings.append(Finding(name, "ok", detail, None, {"error": found.error}))
    return findings


def _check_common(spec: ModelSpec, device: torch.device, precision: Precision) -> Iterator[Finding]:
    """Compare attention and the loss, which every run uses, with their definitions in float64."""
    generator, length = torch.Generator().manual_seed(0), 512
    targets = torch.randint(spec.vocab_size, (length,), generator=generator)
    is_fused = device.type == "cuda" and hardware.find_compiler(device) is not None

    def compared(
        name: str, fast: Callable[..., Tensor], plain: Callable[..., Tensor], **inputs: Tensor
    ) -> Finding:
        exact = {key: tensor.double().requires_grad_() for key, tensor in inputs.items()}
        own = {key: tensor.to(device).requires_grad_() for key, tensor in inputs.items()}
        with hardware.autocast(device, precision):
            output = fast(**own)
        defined = plain(**exact)
        weights = torch.randn(defined.shape, generator=generator, dtype=torch.float64)
        found = with_gradients(output, own, weights.to(output))
        error = max(
            gap(found[key].cpu(), expected, euclidean, scale=euclidean(expected)).item()
            for key, expected in with_gradients(defined, exact, weights).items()
        )
        if error <= TOLERANCE[precision]:
            return Finding(name, "ok", f"Within {error:.1e} of float64.", None, {"error": error})
        return Finding(name, "fail", f"It is off by {error:.1e} against float64.", REINSTALL)

    q, k, v = torch.randn(3, 1, length, 2, spec.head_dim, generator=generator)
    causal = partial(attend, mask=None)
    yield compared("kernel: attention", causal, _attention_by_definition, q=q, k=k, v=v)
    yield compared(
        "kernel: loss",
        lambda x, head: summed_loss(x, head, targets.to(device), compiled=is_fused).objective,
        lambda x, head: F.cross_entropy(x @ head.T, targets, reduction="sum"),
        x=torch.randn(length, 64, generator=generator) / 2,
        head=torch.randn(spec.vocab_size, 64, generator=generator) / 2,
    )


def _attention_by_definition(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(future, -math.inf).softmax(-1), v)
