"""Differential attention (arXiv 2410.05258)."""

import math

import torch
from torch import Tensor

from satlab.model.context import Context, LayerCache, extend
from satlab.model.init import Normal
from satlab.model.layers import unit_rms
from satlab.model.mixers.attention import Attention
from satlab.spec.model import ModelSpec


class Differential(Attention):
    """(1 - c) N((A_1 - k A_2) v) for each head, with k = exp(a_1.b_1) - exp(a_2.b_2) + c.

    A_1 and A_2 come from the two halves of the head's query and key.
    """

    maps = 2

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__(spec, index)
        self.a1, self.b1, self.a2, self.b2 = (
            self.declare(name, self.key_dim, init=Normal(0.1)) for name in ("a1", "b1", "a2", "b2")
        )
        # A tensor, since a float would have each layer compiled anew.
        c = 0.8 - 0.6 * math.exp(-0.3 * index)
        self.c = torch.tensor(c, dtype=torch.float64, device="cpu")

    def attend(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, context: Context, cache: LayerCache | None
    ) -> Tensor:
        # Fused kernels need queries as wide as values. So each half becomes a head of its own,
        # with zeros against the other half of the key.
        halves = torch.eye(2, dtype=q.dtype, device=q.device).unsqueeze(-1)
        q = (q.unflatten(2, (-1, 1, 2)) * halves).flatten(4).flatten(2, 3)
        k, v = extend(cache, "k", k.reshape(v.shape)), extend(cache, "v", v)
        both = context.attend(q, k, v, scale=self.key_dim**-0.5)
        first, second = both.to(self.a1.dtype).unflatten(2, (-1, 2)).unbind(3)
        learned = (self.a1 * self.b1).sum(0, True).exp() - (self.a2 * self.b2).sum(0, True).exp()
        return unit_rms(first - (learned + self.c) * second) * (1 - self.c)
