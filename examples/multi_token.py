"""An objective: DeepSeek-V3's multi-token prediction, with one further token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from satlab.model import UNSCORED, ExtraBlock, Linear, ModelOutputs, ModelSpec, Objective, RMSNorm


class MultiToken(Objective):
    """Predict token t + 2 from Block(M [N(embed(token t + 1)); N(hidden state t)])."""

    def __init__(self, spec: ModelSpec, weight: float, late_weight: float) -> None:
        super().__init__(spec)
        self.weight, self.late_weight = weight, late_weight
        self.token_norm = RMSNorm(spec, spec.d_model)
        self.hidden_norm = RMSNorm(spec, spec.d_model)
        self.merge = Linear(2 * spec.d_model, spec.d_model, spec.init_std)
        self.block = ExtraBlock(spec)
        self.norm = RMSNorm(spec, spec.d_model)

    def targets(self, tokens: Tensor, next_tokens: Tensor) -> Tensor:
        """No target lies beyond the row, or beyond the document."""
        after_next = F.pad(next_tokens[:, 1:], (0, 1), value=UNSCORED)
        return after_next.masked_fill(next_tokens == UNSCORED, UNSCORED)

    def forward(self, outputs: ModelOutputs, targets: Tensor) -> Tensor:
        embedded = self.token_norm(self.embed(outputs, outputs.next_tokens))
        merged = self.merge(torch.cat([embedded, self.hidden_norm(outputs.hidden)], dim=-1))
        return outputs.cross_entropy(self.norm(self.block(merged, outputs.context)), targets)

    def loss_weight(self, step: int, steps: int) -> float:
        return self.weight if 3 * step <= 2 * steps else self.late_weight
