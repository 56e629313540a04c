"""A mixer: a gated short convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from satlab.model import Context, Linear, Mixer, ModelSpec


class ShortConv(Mixer):
    """y_t = W_o (silu(W_g x_t) * sum over j < taps of w_j * x_{t-j})"""

    def __init__(self, spec: ModelSpec, index: int, taps: int) -> None:
        super().__init__(spec, index)
        self.gate = Linear(spec.d_model, spec.d_model, spec.init_std)
        self.out = Linear(spec.d_model, spec.d_model, spec.init_std)
        self.weights = nn.Parameter(torch.randn(taps, 1, spec.d_model) / taps)
        self.set_role("weights", matrix=False)

    def mix(self, x: Tensor, context: Context) -> Tensor:  # x is [batch, time, d_model]
        earlier_in_document = (context.positions - context.first).unsqueeze(-1)
        mixed = torch.zeros_like(x)
        for back, weight in enumerate(self.weights):
            shifted = F.pad(x, (0, 0, back, 0))[:, : x.shape[1]]
            mixed = mixed + weight * shifted * (earlier_in_document >= back)
        return self.out(F.silu(self.gate(x)) * mixed)

    def reference(self, x: Tensor) -> Tensor:
        """The plain form, which is optional. `audit contract=true` compares `mix` with it."""
        mixed = torch.zeros_like(x)
        for t in range(x.shape[1]):
            for back, weight in enumerate(self.weights[: t + 1]):
                mixed[:, t] += weight[0] * x[:, t - back]
        return self.out(F.silu(self.gate(x)) * mixed)
