"""A stream: after each block, add a learned share of the embedding."""

import torch
from torch import Tensor, nn

from satlab.model import ModelSpec, Stream, Sublayer

State = tuple[Tensor, Tensor]  # the running sum, and the embedding


class Shortcut(Stream):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.shares = nn.Parameter(torch.zeros(len(spec.layers)))
        self.set_role("shares", rate=10)

    def start(self, x: Tensor) -> State:
        return x, x

    def read(self, state: State, sublayer: Sublayer) -> tuple[Tensor, State]:
        return state[0], state

    def write(self, kept: State, branch: Tensor, sublayer: Sublayer) -> State:
        x, embedding = kept
        x = sublayer.residual(x, branch)
        if sublayer.ends_block:
            added = self.shares[sublayer.block] * embedding
            self.log_value("shortcut", added.norm(dim=-1) / x.norm(dim=-1))
            x = x + added
        return x, embedding

    def finish(self, state: State) -> Tensor:
        return state[0]
