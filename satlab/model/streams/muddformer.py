"""MUDDFormer (arXiv 2502.12170)."""

from typing import Any

import torch
from torch import Tensor, nn

from satlab.model.layers import Linear, RMSNorm, unit_rms
from satlab.model.streams.base import SeparateInputs, State, Stream, Sublayer, weighted_sum
from satlab.spec.model import ModelSpec

RESIDUAL_GAIN = 0.001  # at the start, with the extra norms


class MuddFormer(Stream):
    """After each block, four mixtures of the outputs so far feed the next block's queries, keys,
    values and residual. The state is the running sum, and the outputs before it.

    The mixtures are formed where they are read, so that the state stays small.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        blocks, width = range(1, len(spec.layers) + 1), spec.d_model
        self.mixtures = nn.ModuleList(Mixtures(spec, block) for block in blocks)
        self.key_norms = nn.ModuleList(RMSNorm(spec, width) for _ in blocks[1:])
        self.value_norms = nn.ModuleList(RMSNorm(spec, width) for _ in blocks[1:])
        self.output_norms = nn.ModuleList(
            RMSNorm(spec, width) if spec.muddformer.extra_norms else nn.Identity()
            for _ in range(len(blocks) + 1)
        )
        for index in range(len(blocks)):
            self.set_role(f"mixtures.{index}.dynamic", decay=True)

    def start(self, x: Tensor) -> State:
        return x, (self.output_norms[0](x),)

    def read(self, state: State, sublayer: Sublayer) -> tuple[Tensor | SeparateInputs, Any]:
        x, outputs = state
        if len(outputs) > sublayer.block:  # the first block, or a feed-forward
            return x, state
        outputs = (*outputs, self.output_norms[sublayer.block](x))
        after = sublayer.block - 1
        q, k, v, x = self.mixtures[after](x, outputs)
        return SeparateInputs(q, self.key_norms[after](k), self.value_norms[after](v)), (x, outputs)

    def write(self, kept: Any, branch: Tensor, sublayer: Sublayer) -> State:
        x, outputs = kept
        return sublayer.residual(x, branch), outputs

    def finish(self, state: State) -> Tensor:
        x, outputs = state
        return self.mixtures[-1](x, (*outputs, self.output_norms[-1](x)))[0]


class Mixtures(nn.Module):
    """Y^c = sum of A_cj X_j, with A = W_2 gelu(W_1 R(x)) + a. The residual's comes last."""

    def __init__(self, spec: ModelSpec, block: int) -> None:
        super().__init__()
        ways, width = spec.muddformer.ways_and_width(block, len(spec.layers))
        self.dynamic = nn.Sequential(
            Linear(spec.d_model, width, std=spec.d_model**-0.5),
            nn.GELU(),
            Linear(width, ways * (block + 1), std=0.0),
        )
        start, self.gain = torch.zeros(ways, block + 1), None
        if spec.muddformer.extra_norms:
            self.gain = nn.Parameter(torch.full((spec.d_model,), RESIDUAL_GAIN))
        else:
            start[:, -1] = 1
        self.static = nn.Parameter(start)

    def forward(self, x: Tensor, outputs: tuple[Tensor, ...]) -> list[Tensor]:
        weights = self.dynamic(unit_rms(x)).unflatten(-1, self.static.shape) + self.static
        ways = [weighted_sum(way.split(1, dim=-1), outputs) for way in weights.unbind(-2)]
        if self.gain is None:
            return ways
        return [x + way for way in (*ways[:-1], self.gain * unit_rms(ways[-1]))]
