"""Manifold-constrained Hyper-Connections (arXiv 2512.24880)."""

import torch
from torch import Tensor, nn

from satlab.model.layers import Linear
from satlab.model.streams.base import State
from satlab.model.streams.hyper import Connection, ParallelStreams
from satlab.spec.model import ModelSpec

EPSILON = 1e-6
SINKHORN_STEPS = 20


class ManifoldHyperConnections(ParallelStreams):
    def __init__(self, spec: ModelSpec) -> None:
        connections: list[nn.Module] = [ManifoldConnection(spec, k) for k in range(spec.sublayers)]
        super().__init__(spec, spec.mhc.streams, connections)
        for number in range(spec.sublayers):
            self.set_role(f"connections.{number}.dynamic", decay=True)


class ManifoldConnection(Connection):
    """[p | q | r] = scales * P R(all streams) + static, in float32.

    a = sigmoid(p), b = 2 sigmoid(q), and M is r made doubly stochastic.
    """

    def __init__(self, spec: ModelSpec, number: int) -> None:
        super().__init__()
        n, identity = spec.mhc.streams, torch.eye(spec.mhc.streams)
        # Each sublayer favours another stream, or the streams would never come to differ.
        start = (2 * identity[number % n] - 1, torch.zeros(n), 8 * (identity.flatten() - 1))
        self.static = nn.Parameter(torch.cat(start))
        self.dynamic = Linear(n * spec.d_model, n * (n + 2), std=0.0)
        self.scales = nn.Parameter(torch.full((3,), 0.01))
        self.norm_eps = spec.norm_eps

    def coefficients(self, state: State) -> tuple[Tensor, Tensor, Tensor]:
        n, weights = len(state), self.dynamic.weight.chunk(len(state), dim=1)
        # Each stream is projected apart and the norm comes last, so the streams are never joined.
        with torch.autocast(state[0].device.type, enabled=False):
            projected = sum(h @ w.T for h, w in zip(state, weights, strict=True))
        mean_square = sum(h.square().mean(-1, keepdim=True) for h in state) / n
        # Tokens come last, so that the small sums below run over whole rows of them.
        changes = (projected * (mean_square + self.norm_eps) ** -0.5).movedim(-1, 0).contiguous()
        scales = torch.cat(
            [s.expand(size) for s, size in zip(self.scales, (n, n, n * n), strict=True)]
        )
        logits = scales[:, None, None] * changes + self.static[:, None, None]
        p, q, r = logits.unsqueeze(-1).split((n, n, n * n))
        return p.sigmoid() + EPSILON, 2 * q.sigmoid(), sinkhorn(r.unflatten(0, (n, n)))


def sinkhorn(logits: Tensor) -> Tensor:
    """The columns of the result, [n, n, ...], sum to 1, and its rows nearly do."""
    m = logits.softmax(1) + EPSILON
    m = m / (m.sum(0, keepdim=True) + EPSILON)
    for _ in range(SINKHORN_STEPS - 1):
        m = m / (m.sum(1, keepdim=True) + EPSILON)
        m = m / (m.sum(0, keepdim=True) + EPSILON)
    return m
