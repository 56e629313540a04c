"""DenseFormer: after each block, a learned mixture of the embedding and all blocks' outputs."""

import torch
from torch import Tensor, nn

from satlab.model import ModelSpec, Stream, Sublayer, weighted_sum

State = tuple[Tensor, tuple[Tensor, ...]]  # the running sum, and X_0..X_i


class Dense(Stream):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.a = nn.ParameterList(torch.eye(i + 2)[-1] for i in range(len(spec.layers)))

    def start(self, x: Tensor) -> State:
        return x, (x,)

    def read(self, state: State, sublayer: Sublayer) -> tuple[Tensor, State]:
        return state[0], state

    def write(self, kept: State, branch: Tensor, sublayer: Sublayer) -> State:
        x, history = sublayer.residual(kept[0], branch), kept[1]
        if not sublayer.ends_block:
            return x, history
        return weighted_sum(list(self.a[sublayer.block]), [*history, x]), (*history, x)

    def finish(self, state: State) -> Tensor:
        return state[0]
