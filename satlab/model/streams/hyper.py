"""Hyper-Connections (arXiv 2409.19606)."""

from typing import Any

import torch
from torch import Tensor, nn

from satlab.model.layers import Linear, unit_rms
from satlab.model.streams.base import State, Stream, Sublayer, weighted_sum
from satlab.spec.model import ModelSpec


class ParallelStreams(Stream):
    """y = f(sum of a_i h_i), and then h'_j = (sum of M_ij h_i) + b_j y. The state is the h_i.

    Each sublayer has a `Connection`, which gives it a, b and M.
    """

    def __init__(self, spec: ModelSpec, streams: int, connections: list[nn.Module]) -> None:
        super().__init__(spec)
        self.streams, self.connections = streams, nn.ModuleList(connections)

    def start(self, x: Tensor) -> State:
        return (x,) * self.streams

    def read(self, state: State, sublayer: Sublayer) -> tuple[Tensor, Any]:
        return self.connections[sublayer.number](state)

    def write(self, kept: Any, branch: Tensor, sublayer: Sublayer) -> State:
        state, b, mixing = kept
        return tuple(
            sublayer.residual(weighted_sum(column.unbind(), state), share * branch)
            for column, share in zip(mixing.unbind(1), b.unbind(), strict=True)
        )

    def finish(self, state: State) -> Tensor:
        return sum(state[1:], start=state[0])

    def compiled_methods(self) -> list[tuple[nn.Module, str]]:
        """The connections share one graph, where `read` would have one for each sublayer."""
        return [(self, "write"), *((connection, "forward") for connection in self.connections)]


class Connection(nn.Module):
    def coefficients(self, state: State) -> tuple[Tensor, Tensor, Tensor]:
        """a and b as [n, batch, time, 1], and M as [n, n, batch, time, 1]. They may broadcast."""
        raise NotImplementedError

    def forward(self, state: State) -> tuple[Tensor, Any]:
        a, b, mixing = self.coefficients(state)
        return weighted_sum(a.unbind(), state), (state, b, mixing)


class HyperConnections(ParallelStreams):
    def __init__(self, spec: ModelSpec) -> None:
        connections: list[nn.Module] = [HyperConnection(spec, k) for k in range(spec.sublayers)]
        super().__init__(spec, spec.hyper.streams, connections)
        if spec.hyper.dynamic:
            for number in range(spec.sublayers):
                self.set_role(f"connections.{number}.dynamic", decay=True)


class HyperConnection(Connection):
    """Row i of [a | M | b] is static, plus a scale times tanh(W R(h_i)) if it is dynamic."""

    def __init__(self, spec: ModelSpec, number: int) -> None:
        super().__init__()
        n, identity = spec.hyper.streams, torch.eye(spec.hyper.streams)
        start = torch.cat((identity[:, number % n, None], identity, torch.ones(n, 1)), dim=1)
        self.static = nn.Parameter(start)
        self.dynamic = Linear(spec.d_model, n + 2, std=0.0) if spec.hyper.dynamic else None
        self.scales = nn.Parameter(torch.full((2,), 0.01)) if spec.hyper.dynamic else None

    def coefficients(self, state: State) -> tuple[Tensor, Tensor, Tensor]:
        rows = self.static[:, :, None, None, None]  # [n, n + 2, batch, time, 1]
        if self.dynamic is not None and self.scales is not None:
            changes = torch.stack([self.dynamic(unit_rms(h)).movedim(-1, 0) for h in state])
            scales = torch.cat((self.scales[:1].expand(len(state) + 1), self.scales[1:]))
            rows = rows + (scales[:, None, None] * changes.to(rows.dtype).tanh()).unsqueeze(-1)
        return rows[:, 0], rows[:, -1], rows[:, 1:-1]
