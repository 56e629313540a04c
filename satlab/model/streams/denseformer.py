"""DenseFormer (arXiv 2402.02622)."""

import torch
from torch import Tensor, nn

from satlab.model.streams.base import State, Stream, Sublayer, weighted_sum
from satlab.spec.model import ModelSpec


class DenseFormer(Stream):
    """The next block reads the sum of a_ij X_j, over the embedding and the blocks' outputs so far.

    The state is the running sum, and then each X_j.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.weights = nn.ParameterDict()
        for block in range(1, len(spec.layers) + 1):
            if sources := spec.denseformer.sources(block):
                self.weights[str(block)] = nn.Parameter(torch.eye(len(sources))[-1].clone())

    def start(self, x: Tensor) -> State:
        return x, x

    def read(self, state: State, sublayer: Sublayer) -> tuple[Tensor, State]:
        return state[0], state

    def write(self, kept: State, branch: Tensor, sublayer: Sublayer) -> State:
        x, *outputs = kept
        x = sublayer.residual(x, branch)
        if sublayer.ends_block:
            outputs.append(x)
            if (block := str(sublayer.block + 1)) in self.weights:
                sources = self.spec.denseformer.sources(sublayer.block + 1)
                x = weighted_sum(self.weights[block].unbind(), [outputs[j] for j in sources])
        return x, *outputs

    def finish(self, state: State) -> Tensor:
        return state[0]
