"""The scan and the gated delta rule, through fla-core's chunked kernels."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from satlab.kernels.tensors import as_operand

# At a document's start the state shrinks by e^-40 = 4e-18, far below float32's resolution.
# fla's own variable lengths would have every layer wait for the GPU to count the documents.
LOG_DECAY_AT_START = -40.0


def fla_scan(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, begins: Tensor | None) -> Tensor:
    shape = torch.broadcast_shapes(q.shape[:4], k.shape[:4], v.shape[:4])
    size = v.shape[-1]
    if begins is not None:
        log_decay = torch.where(begins[:, :, None, None], LOG_DECAY_AT_START, log_decay)
    q, k, v = (as_operand(z).expand(*shape, -1).flatten(2, 3).contiguous() for z in (q, k, v))
    y = _forward("scan", [q, k, v, log_decay.expand(shape).flatten(2, 3).contiguous()])
    return y[..., :size].unflatten(2, shape[2:])


def fla_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, begins: Tensor | None
) -> Tensor:
    if begins is not None:
        log_decay = torch.where(begins[:, :, None], LOG_DECAY_AT_START, log_decay)
    operands = (as_operand(q), as_operand(k), as_operand(v), log_decay, beta)
    return _forward("delta_rule", [z.contiguous() for z in operands])[..., : v.shape[-1]]


@cache
def load_fla() -> dict[str, Callable[..., tuple[Tensor, None]]]:
    """fla's functions, by the slot of `Kernels` that each serves."""
    # Triton would otherwise round the operands of a float32 run to ten bits.
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    return {"scan": chunk_simple_gla, "delta_rule": chunk_gated_delta_rule}


# fla's function would cut a compiled block in two. As an operator, it stays inside the graph.
@torch.library.custom_op("satlab::fla", mutates_args=())
def _forward(slot: str, operands: list[Tensor]) -> Tensor:
    """The operands begin with q, k and v, and the result has the shape of v."""
    return load_fla()[slot](*operands, scale=1.0)[0]


@torch.library.custom_op("satlab::fla_backward", mutates_args=())
def _backward(slot: str, operands: list[Tensor], grad: Tensor) -> list[Tensor]:
    """Differentiate a repeat of the forward pass, since fla has no public backward function."""
    inputs = [z.detach().requires_grad_() for z in operands]
    with torch.enable_grad():
        y = load_fla()[slot](*inputs, scale=1.0)[0]
    return [z.contiguous() for z in torch.autograd.grad(y, inputs, grad)]


def _keep_inputs(ctx: Any, inputs: tuple[str, list[Tensor]], output: Tensor) -> None:
    ctx.slot, operands = inputs
    ctx.save_for_backward(*operands)


_forward.register_fake(lambda slot, operands: operands[2].new_empty(operands[2].shape))
_backward.register_fake(lambda slot, operands, grad: [z.new_empty(z.shape) for z in operands])
_forward.register_autograd(
    lambda ctx, grad: (None, _backward(ctx.slot, list(ctx.saved_tensors), grad)),
    setup_context=_keep_inputs,
)
