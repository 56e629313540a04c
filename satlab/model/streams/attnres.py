"""Attention Residuals (arXiv 2603.15031)."""

import torch
from torch import Tensor, nn

from satlab.model.streams.base import State, Stream, Sublayer, weighted_sum
from satlab.spec.model import ModelSpec


class AttentionResiduals(Stream):
    """Each sublayer, and the final norm, reads the sum of softmax_j(w . N(v_j)) v_j.

    The v_j are the embedding and the sums of the outputs in each group of sublayers. The state
    holds each with 1 / rms(v_j), so that no reader keeps a normed copy.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        readers = range(spec.sublayers)  # the first sublayer has one source, and no choice
        self.queries = nn.ParameterList(torch.zeros(spec.d_model) for _ in readers)
        self.gains = nn.ParameterList(torch.ones(spec.d_model) for _ in readers)
        self.set_role("queries", readout=True)

    def start(self, x: Tensor) -> State:
        return (self.source(x),)

    def read(self, state: State, sublayer: Sublayer) -> tuple[Tensor, State]:
        return self.attend(state, sublayer.number - 1) if sublayer.number else state[0][0], state

    def write(self, kept: State, branch: Tensor, sublayer: Sublayer) -> State:
        if sublayer.number % self.spec.attnres.group:
            return *kept[:-1], self.source(kept[-1][0] + branch)
        return *kept, self.source(branch.to(kept[0][0].dtype))

    def finish(self, state: State) -> Tensor:
        return self.attend(state, -1)

    def source(self, v: Tensor) -> tuple[Tensor, Tensor]:
        return v, (v.square().mean(-1, keepdim=True) + self.spec.norm_eps).rsqrt()

    def attend(self, state: State, reader: int) -> Tensor:
        query = self.queries[reader] * self.gains[reader]
        scores = [(v * query).sum(-1, keepdim=True) * scale for v, scale in state]
        return weighted_sum(torch.stack(scores).softmax(0).unbind(), [v for v, _ in state])
