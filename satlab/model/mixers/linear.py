"""Causal linear attention (arXiv 2006.16236), with a state of fixed size."""

import torch
from torch import Tensor

from satlab.model.context import Context, LayerCache
from satlab.model.mixers.attention import Attention
from satlab.model.mixers.scan import CHUNK, scan


class LinearAttention(Attention):
    """sum of (rope(q_t) . rope(k_s)) v_s, over the sum of q_t . k_s, for s <= t.

    q and k have passed through elu + 1. As in RoFormer (arXiv 2104.09864), the denominator is not
    rotated, so that it stays positive.
    """

    def encode(self, query_or_key: Tensor, context: Context) -> Tensor:
        z = query_or_key.to(context.cos.dtype)
        return torch.where(z > 0, z + 1, z.clamp(max=0).exp())  # elu(z) + 1 would round to 0

    def attend(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, context: Context, cache: LayerCache | None
    ) -> Tensor:
        def grouped(z: Tensor) -> Tensor:
            return z.unflatten(2, (k.shape[2], -1))

        no_decay = context.cos.new_zeros(1, q.shape[1], 1, 1)
        ones = no_decay.unsqueeze(-1) + 1
        rotated_q, rotated_k = (grouped(context.rotate(z)) for z in (q, k))
        heads = scan(rotated_q, rotated_k, grouped(v), no_decay, context, cache)
        key_sums = scan(ones, ones, grouped(k), no_decay, context, cache, "key_sums")
        return (heads / (grouped(q) * key_sums).sum(-1, keepdim=True)).flatten(2, 3)

    def spans(self) -> tuple[int, ...]:
        return (CHUNK,)
