"""The recurrence that linear attention and Mamba-2 share, as matrix products over chunks."""

import torch
from torch import Tensor

from satlab.model.context import Context, LayerCache
from satlab.model.layers import pad_time
from satlab.model.softmax import between

CHUNK = 64


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    context: Context,
    cache: LayerCache | None,
    cache_key: str = "state",
) -> Tensor:
    """y_t = q_t S_t, where S_t = exp(log_decay_t) S_{t-1} + k_t^T v_t, and a document starts at 0.

    q, k and v are [batch, time, groups, heads, size], and log_decay lacks the last dimension.
    Groups and heads broadcast. Within a chunk this is masked attention; only states cross chunks.
    """
    if context.kernels.scan:
        begins = context.first == context.positions if context.packed else None
        return context.kernels.scan(q, k, v, log_decay, begins)
    time = q.shape[1]
    size = min(time, CHUNK)
    padding = -time % size

    def chunked(z: Tensor) -> Tensor:
        """[batch, chunks, groups, heads, size, ...]"""
        return pad_time(z, 0, padding).unflatten(1, (-1, size)).movedim(2, 4)

    q, k, v, summed = chunked(q), chunked(k), chunked(v), chunked(log_decay).cumsum(-1)
    # Padding stays in the last document and adds nothing, so the final state is the last token's.
    first = torch.cat((context.first, context.first[:, -1:].expand(-1, padding)), dim=1)
    first = first.unflatten(1, (-1, 1, 1, size))
    positions = torch.arange(time + padding, device=q.device).view(-1, 1, 1, size) + context.start

    gaps = summed.unsqueeze(-1) - summed.unsqueeze(-2)
    within = gaps.masked_fill(~between(first, positions, positions), -torch.inf).exp()
    from_earlier = (summed.exp() * (first < positions[..., :1])).unsqueeze(-1)

    added = k.mT @ (within[..., -1, :, None] * v)
    state = torch.zeros_like(added[:, 0], dtype=summed.dtype)
    states = [cache.get(cache_key, state) if cache is not None else state]
    for kept, new in zip(from_earlier[..., -1:, :].unbind(1), added.unbind(1), strict=True):
        states.append(kept * states[-1] + new)
    if cache is not None:
        cache[cache_key] = states[-1]

    y = (q @ k.mT * within) @ v + q @ torch.stack(states[:-1], dim=1) * from_earlier
    return y.movedim(4, 2).flatten(1, 2)[:, :time]
