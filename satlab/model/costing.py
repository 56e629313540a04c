"""Measure what a part costs, where it does not say so itself."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from satlab.model.draws import under_seeds
from satlab.model.roles import matrix_parameters
from satlab.spec.costs import Cost
from satlab.spec.model import ModelSpec

PROBE_TOKENS = 16


def measure_cost(
    forward: Callable[[Tensor], Tensor],
    part: nn.Module,
    parameters: list[Tensor],
    spec: ModelSpec,
    seq_len: int,
) -> Cost:
    """The cost of a function of hidden states. Call it on the meta device."""
    # A random draw may skip some of the work, so the dearest pass counts.
    flops = max(_flops_per_token(seeded, spec.d_model, seq_len) for seeded in under_seeds(forward))
    matrices = sum(
        parameter.numel() for parameter in set(parameters) & set(matrix_parameters(part))
    )
    return Cost(
        matrices=matrices,
        vectors=sum(parameter.numel() for parameter in parameters) - matrices,
        work=flops - 6 * matrices,
    )


def _flops_per_token(forward: Callable[[Tensor], Tensor], d_model: int, seq_len: int) -> int:
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    with torch.enable_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        forward(torch.empty(1, seq_len, d_model, requires_grad=True)).sum().backward()
    return round(counter.get_total_flops() / seq_len)


def _convolution_backward_flops(
    output: Sequence[int], x: Sequence[int], weight: Sequence[int], *options: Any, **_: Any
) -> int:
    """One forward pass for each gradient. torch's own formula forgets `groups` for the weight's."""
    *_unused, is_transposed, _output_padding, _groups, wanted = options
    batch, _channels, *positions = x if is_transposed else output
    return 2 * batch * math.prod(positions) * math.prod(weight) * sum(wanted[:2])


def unused_shares(part: nn.Module, d_model: int) -> dict[str, float]:
    """For each parameter of a feed-forward, the share that the average token leaves to others.

    A token uses what its output has a gradient for. This gives the part random weights, so pass
    a copy.
    """
    generator = torch.Generator().manual_seed(0)
    trained = {
        name: weight for name, weight in part.eval().named_parameters() if weight.requires_grad
    }
    for weight in trained.values():
        weight.detach().copy_(torch.randn(weight.shape, generator=generator) * d_model**-0.5)
    uses: dict[str, list[Tensor]] = {name: [] for name in trained}
    for x in torch.randn(PROBE_TOKENS, 1, 1, d_model, generator=generator):
        with torch.enable_grad():
            total = part(x.requires_grad_()).square().sum()
        gradients = torch.autograd.grad(total, [x, *trained.values()], materialize_grads=True)
        for name, gradient in zip(trained, gradients[1:], strict=True):
            uses[name].append(torch.atleast_1d(gradient != 0))
    used = {name: torch.stack(tokens) for name, tokens in uses.items()}  # [tokens, ...]
    shares = {name: _share_of_other_experts(mask, d_model) for name, mask in used.items()}
    # Each expert may also have parameters of its own, which a token uses wholly or not at all.
    wholly = {name: mask.flatten(1).any(1) for name, mask in used.items()}
    if any(mask.any() and not mask.all() for name, mask in wholly.items() if used[name].ndim > 2):
        for name, by_token in wholly.items():
            shares[name] = shares[name] or 1 - by_token.double().mean().item()
    return {name: share for name, share in shares.items() if share}


def _share_of_other_experts(used: Tensor, d_model: int) -> float:
    """Experts lie along some axis of a parameter. Every token takes as many of them as any other,
    unlike with a ReLU's units, and each has more than one row, unlike with a router's."""
    for axis in range(1, used.ndim):
        along = used.movedim(axis, 1).reshape(len(used), used.shape[axis], -1)
        slices = along.any(-1)  # [tokens, slices]
        if (slices == slices[0]).all() or slices.sum(1).unique().numel() > 1:
            continue
        _, sizes = slices[:, slices.any(0)].unique(dim=1, return_counts=True)
        if sizes.min() * along.shape[-1] > d_model:
            return 1 - slices.double().mean().item()
    return 0.0
