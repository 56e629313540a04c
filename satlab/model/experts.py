"""A dropless mixture of experts. No token's output depends on any other token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from satlab.model.feed_forward import FeedForward, SwiGLU
from satlab.model.grouped import grouped_linear
from satlab.model.init import Normal
from satlab.model.layers import Linear, output_std
from satlab.spec.model import ModelSpec


class Experts(FeedForward):
    """The sum of w_e SwiGLU_e(x) over the `top_k` experts that the router scores highest."""

    bias: Tensor

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__(spec, index)
        self.options = moe = spec.moe
        inward, std = (moe.experts, self.d_ff, spec.d_model), spec.init_std
        self.gate = self.declare("gate", *inward, init=Normal(std))
        self.up = self.declare("up", *inward, init=Normal(std))
        outward = (moe.experts, spec.d_model, self.d_ff)
        self.down = self.declare("down", *outward, init=Normal(output_std(spec)))
        self.router = Linear(spec.d_model, moe.experts, std)
        self.shared = SwiGLU(spec, index) if moe.shared else None
        for name in ("gate", "up", "down"):
            self.set_role(name, matrix=True)
        self.set_role("router", matrix=False)
        # It shifts the choice of experts, and never their weights.
        self.register_buffer("bias", torch.zeros(moe.experts))
        self.has_fast_kernel = False  # until training has checked it on its device

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.route(x)  # [batch, time, top_k]
        outputs = self.run_experts(x.flatten(0, 1), chosen.flatten(0, 1))
        y = (weights.unsqueeze(-1) * outputs.unflatten(0, x.shape[:2])).sum(2)
        return y if self.shared is None else y + self.shared(x)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        moe = self.options
        with torch.autocast(x.device.type, enabled=False):  # In bf16, many scores would tie.
            logits = self.router(x.to(self.bias.dtype))
        scores = logits.softmax(-1) if moe.router == "softmax" else logits.sigmoid()
        chosen = (scores + self.bias).topk(moe.top_k).indices
        weights = scores.gather(-1, chosen)
        if moe.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)

        uses = torch.zeros_like(scores).scatter(-1, chosen, 1.0)
        self.add_tally("uses", uses)
        if moe.balance == "loss":
            # The shares are those within each sequence, which no micro-batch changes.
            shares = uses.mean(1, keepdim=True) / moe.top_k
            balance = moe.experts * (shares * scores).sum(-1) / scores.sum(-1)
            self.add_loss("balance_loss", moe.loss_weight * balance)
        if moe.z_loss:
            self.add_loss("z_loss", moe.z_loss * logits.logsumexp(-1).square())
        return moe.scale * weights, chosen

    def run_experts(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Each token's output from each of its experts, [tokens, top_k, d_model]."""
        if torch.is_autocast_enabled(x.device.type):  # which does not reach grouped products
            x = x.to(torch.get_autocast_dtype(x.device.type))
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(self.options.experts, device=x.device)
        ends = (experts <= numbers[:, None]).sum(1, dtype=torch.int32)
        fast = self.has_fast_kernel and self.training

        def project(rows: Tensor, weights: Tensor) -> Tensor:
            return grouped_linear(rows, weights.to(x.dtype), ends, fast)

        # Rows are only ever permuted, since adding into them is not deterministic on a GPU.
        rows = x.unsqueeze(1).expand(-1, chosen.shape[1], -1).flatten(0, 1).index_select(0, order)
        rows = project(F.silu(project(rows, self.gate)) * project(rows, self.up), self.down)
        return rows.index_select(0, order.argsort()).unflatten(0, chosen.shape)

    def use_tallies(self, totals: dict[str, Tensor]) -> dict[str, Tensor]:
        uses = totals["uses"]
        if self.options.balance == "bias":
            self.bias += self.options.bias_rate * (uses.mean() - uses).sign()
        return {"imbalance": uses.max() / uses.mean().clamp(min=1e-9) - 1}
