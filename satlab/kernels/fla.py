"""The scan of Mamba-2 and linear attention, through fla-core's chunked kernels."""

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

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


def fla_scan(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, begins: Tensor | None) -> Tensor:
    shape = torch.broadcast_shapes(q.shape[:4], k.shape[:4], v.shape[:4])
    size = v.shape[-1]
    if begins is not None:
        log_decay = torch.where(begins[:, :, None, None], LOG_DECAY_AT_START, log_decay)
    q, k, v = (as_operand(z).expand(*shape, -1).flatten(2, 3).contiguous() for z in (q, k, v))
    y = _scan(q, k, v, log_decay.expand(shape).flatten(2, 3).contiguous())
    return y[..., :size].unflatten(2, shape[2:])


@cache
def load_fla() -> Callable[..., tuple[Tensor, None]]:
    # Triton would otherwise round the operands of a float32 run to ten bits.
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    from fla.ops.simple_gla import chunk_simple_gla

    return chunk_simple_gla


# fla's function would cut a compiled block in two. As an operator, it stays inside the graph.
@torch.library.custom_op("satlab::scan", mutates_args=())
def _scan(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    return load_fla()(q, k, v, log_decay, scale=1.0)[0]


@torch.library.custom_op("satlab::scan_backward", mutates_args=())
def _scan_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Gradients:
    """It repeats the forward pass, because fla has no public function for the backward one."""
    inputs = [z.detach().requires_grad_() for z in (q, k, v, log_decay)]
    with torch.enable_grad():
        y = load_fla()(*inputs, scale=1.0)[0]
    q_grad, k_grad, v_grad, decay_grad = (
        z.contiguous() for z in torch.autograd.grad(y, inputs, grad)
    )
    return q_grad, k_grad, v_grad, decay_grad


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_scan.register_fake(lambda q, k, v, log_decay: v.new_empty(v.shape))
_scan_backward.register_fake(lambda grad, *inputs: tuple(z.new_empty(z.shape) for z in inputs))
_scan.register_autograd(
    lambda ctx, grad: _scan_backward(grad, *ctx.saved_tensors), setup_context=_keep_inputs
)
