"""The GPU's kernels, in forms that a CPU can run."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F

from satlab.checks.kernels import check_kernel
from satlab.kernels import fla, flex, slots
from satlab.kernels.flex import TILE


def marked(counts, columns):
    is_listed = torch.arange(columns.shape[-1]) < counts[..., None]
    return torch.zeros_like(is_listed).scatter(-1, columns.long(), is_listed)


def by_tiles(q, k, v, block_mask, scale, enable_gqa):
    """As the GPU's kernel reads a mask. torch's own CPU reference ignores the tiles."""
    m = block_mask
    partial, full = (
        marked(m.kv_num_blocks, m.kv_indices),
        marked(m.full_kv_num_blocks, m.full_kv_indices),
    )
    assert not (partial & full).any()  # the kernel would count such a tile twice
    assert torch.equal(marked(m.q_num_blocks, m.q_indices), partial.mT)  # the backward pass's
    assert torch.equal(marked(m.full_q_num_blocks, m.full_q_indices), full.mT)
    partial, full = (
        t.repeat_interleave(TILE, 2).repeat_interleave(TILE, 3) for t in (partial, full)
    )
    indices = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")
    mask = full | (partial & m.mask_mod(*indices))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)


def by_recurrence(q, k, v, log_decay):
    """What fla's chunk_simple_gla documents, token by token."""
    state, outputs = 0, []
    for t in range(q.shape[1]):
        state = (
            log_decay[:, t, :, None, None].exp() * state + k[:, t, :, :, None] * v[:, t, :, None]
        )
        outputs.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(outputs, dim=1).to(v.dtype)


def by_delta_rule(q, k, v, log_decay, beta):
    """What fla's chunk_gated_delta_rule documents. Neighbouring heads share queries and keys."""
    q, k = (z.repeat_interleave(v.shape[2] // z.shape[2], dim=2)[..., None] for z in (q, k))
    state, outputs = 0, []
    by_token = (z.unbind(1) for z in (q, k, v, log_decay[..., None, None], beta[..., None]))
    for query, key, value, decay, rate in zip(*by_token, strict=True):
        state = decay.exp() * state
        state = state + key * (rate * (value - (key * state).sum(2)))[:, :, None]
        outputs.append((query * state).sum(2))
    return torch.stack(outputs, dim=1).to(v.dtype)


class Recurrence(torch.autograd.Function):
    """With its own backward pass, as fla's has. Autograd records nothing else in an operator."""

    @staticmethod
    def forward(ctx, rule, *operands):
        ctx.rule = rule
        ctx.save_for_backward(*operands)
        return rule(*operands)

    @staticmethod
    def backward(ctx, grad):
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with ThreadPoolExecutor(1) as outside_the_operator:
            differentiate = lambda: torch.autograd.grad(ctx.rule(*inputs), inputs, grad)  # noqa: E731
            return None, *outside_the_operator.submit(differentiate).result()


def as_in_fla(rule):
    def function(*operands, scale):
        assert scale == 1
        return Recurrence.apply(rule, *operands), None

    return function


FLA = {"scan": as_in_fla(by_recurrence), "delta_rule": as_in_fla(by_delta_rule)}


@contextmanager
def kernels_on_cpu(kernels=slots.GPU_KERNELS):
    """satlab's own code runs as on a GPU, down to the libraries' calls."""
    with (
        patch.object(flex, "flex_attention", by_tiles),
        patch.object(flex, "_compiled", lambda: flex._attend),
        patch.object(fla, "load_fla", lambda: FLA),
        patch.object(slots, "kernels_for", lambda device: kernels),
    ):
        check_kernel.cache_clear()
        yield
        check_kernel.cache_clear()
