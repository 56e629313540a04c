"""The gated delta rule, as matrix products and one triangular solve for each chunk."""

from contextlib import nullcontext

import torch
from torch import Tensor

from satlab.model.context import Context, LayerCache
from satlab.model.mixers.scan import chunked, decays_in_chunks, document_begins, unchunked


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    context: Context,
    cache: LayerCache | None,
) -> Tensor:
    """y_t = q_t S_t, where S_t = P + beta_t k_t^T (v_t - k_t P) and P = exp(log_decay_t) S_{t-1}.

    q and k are [batch, time, kv_heads, size] and v is [batch, time, heads, size]. log_decay and
    beta are [batch, time, heads]. A document starts with a state of 0.
    """
    if context.kernels.delta_rule:
        return context.kernels.delta_rule(q, k, v, log_decay, beta, document_begins(context))
    time, groups = k.shape[1:3]
    # Each token's write depends on all earlier ones, so errors of bf16 would build on each other.
    dtype = torch.promote_types(v.dtype, torch.float32)
    q, k, v, log_decay, beta = (
        chunked(z.to(dtype).unflatten(2, (groups, -1))) for z in (q, k, v, log_decay, beta)
    )
    with nullcontext() if q.is_meta else torch.autocast(q.device.type, enabled=False):
        y = _over_chunks(q, k, v, log_decay, beta, context, cache)
    return unchunked(y, time).flatten(2, 3)


def _over_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    context: Context,
    cache: LayerCache | None,
) -> Tensor:
    within, from_earlier = decays_in_chunks(log_decay, context)
    # A token writes its value, less what its key reads from the earlier writes of its chunk and
    # from the state that the chunk received. The first is a triangular system, which is solved
    # for all chunks at once. The solver reads only what lies below the diagonal.
    beta = beta.unsqueeze(-1)
    overlaps = beta * (k @ k.mT * within)
    wanted = beta * torch.cat((v, from_earlier * k), dim=-1)
    solved = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    fresh, reads = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    keys_at_end, kept_at_end = (within[..., -1, :, None] * k).mT, from_earlier[..., -1:, :]

    state = v.new_zeros(*v[:, 0].shape[:-2], k.shape[-1], v.shape[-1])
    states, writes = [cache.get("state", state) if cache is not None else state], []
    by_chunk = (z.unbind(1) for z in (fresh, reads, keys_at_end, kept_at_end))
    for write, read, keys, kept in zip(*by_chunk, strict=True):
        writes.append(write - read @ states[-1])
        states.append(kept * states[-1] + keys @ writes[-1])
    if cache is not None:
        cache["state"] = states[-1]

    from_states = (from_earlier * q) @ torch.stack(states[:-1], dim=1)
    return from_states + (q @ k.mT * within) @ torch.stack(writes, dim=1)
