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
        return context.kernels.scan(q, k, v, log_decay, document_begins(context))
    time = q.shape[1]
    q, k, v = chunked(q), chunked(k), chunked(v)
    within, from_earlier = decays_in_chunks(chunked(log_decay), context)

    added = k.mT @ (within[..., -1, :, None] * v)
    state = torch.zeros_like(added[:, 0], dtype=within.dtype)
    states = [cache.get(cache_key, state) if cache is not None else state]
    for kept, new in zip(from_earlier[..., -1:, :].unbind(1), added.unbind(1), strict=True):
        states.append(kept * states[-1] + new)
    if cache is not None:
        cache[cache_key] = states[-1]

    y = (q @ k.mT * within) @ v + q @ torch.stack(states[:-1], dim=1) * from_earlier
    return unchunked(y, time)


def document_begins(context: Context) -> Tensor | None:
    return context.first == context.positions if context.packed else None


def chunked(z: Tensor) -> Tensor:
    """From [batch, time, groups, heads, ...] to [batch, chunks, groups, heads, size, ...]."""
    size = min(z.shape[1], CHUNK)
    return pad_time(z, 0, -z.shape[1] % size).unflatten(1, (-1, size)).movedim(2, 4)


def unchunked(z: Tensor, time: int) -> Tensor:
    return z.movedim(4, 2).flatten(1, 2)[:, :time]


def decays_in_chunks(log_decay: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """What is left at each token of each token of its chunk, and of the state before the chunk.

    `log_decay` is chunked. The results are [..., size, size] and [..., size, 1]. Nothing is left
    of a later token, or of another document.
    """
    summed, time, size = log_decay.cumsum(-1), context.first.shape[1], log_decay.shape[-1]
    padding = -time % size
    # Padding stays in the last document and adds nothing, so the final state is the last token's.
    first = torch.cat((context.first, context.first[:, -1:].expand(-1, padding)), dim=1)
    first = first.unflatten(1, (-1, 1, 1, size))
    positions = torch.arange(time + padding, device=summed.device).view(-1, 1, 1, size)
    positions = positions + context.start

    gaps = summed.unsqueeze(-1) - summed.unsqueeze(-2)
    within = gaps.masked_fill(~between(first, positions, positions), -torch.inf).exp()
    return within, (summed.exp() * (first < positions[..., :1])).unsqueeze(-1)
