"""A feed-forward, a kind of value access and a residual rule."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from satlab.model import FeedForward, Linear, ModelSpec, Residual, ValueAccess


class SquaredReLU(FeedForward):
    """W_down relu(W_up x)^2"""

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__(spec, index)
        self.up = Linear(spec.d_model, self.d_ff, spec.init_std)
        self.down = Linear(self.d_ff, spec.d_model, spec.init_std)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.relu(self.up(x)).square())


class MeanWithFirst(ValueAccess):
    """Attention mixes the mean of the layer's own values and the first layer's."""

    def before(self, x: Tensor, v: Tensor, v_first: Tensor) -> Tensor:
        return (v + v_first) / 2


class LayerScale(Residual):
    """x + s * branch, with a learned s for each channel."""

    def __init__(self, spec: ModelSpec, index: int, start: float) -> None:
        super().__init__(spec, index)
        self.scale = nn.Parameter(torch.full((spec.d_model,), start))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        return x + self.scale * branch
