"""Parts that reach across layers, route tokens or set their own values; sound and faulty."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from satlab.model import (
    Cost,
    FeedForward,
    Linear,
    Residual,
    RMSNorm,
    SharedAccess,
    Stream,
    ValueAccess,
)


class LateLeak(Residual):
    """It reads the next token, but only in every fourth block."""

    def forward(self, x, branch):
        return x + (branch.roll(-1, 1) if self.index % 4 == 3 else branch)


class LeakyFinish(Stream):
    def finish(self, state):
        return state + 0.1 * state.roll(-1, 1)


class OwnSum(Stream):
    def write(self, kept, branch, sublayer):
        return kept + branch


class NeedsItsWidth(LateLeak):
    def __init__(self, spec, index, groups):
        super().__init__(spec, index)
        self.norm = nn.GroupNorm(groups, spec.d_model)


class OwnValues(FeedForward):
    def __init__(self, spec, index, how):
        super().__init__(spec, index)
        self.up = Linear(spec.d_model, self.d_ff, spec.init_std)
        self.down = Linear(self.d_ff, spec.d_model, spec.init_std, bias=True)
        self.norm = RMSNorm(spec, spec.d_model)
        self.twin = copy.deepcopy(self.up)
        nn.init.zeros_(self.down.bias)  # as it would be anyway
        if how == "zeros":
            nn.init.zeros_(self.down.weight)
        if how == "eye":
            nn.init.eye_(self.down.weight)
        if how == "constant":
            nn.init.constant_(self.norm.weight, 0.1)
        if how == "scaled":
            self.down.weight.data.mul_(0.5)
        if how == "some_rows" and index == 2:
            self.down.weight.data[:3] = 0
        if how == "replaced":
            self.down.weight = nn.Parameter(torch.ones_like(self.down.weight))
        if how == "copied":
            self.down.weight.data = self.up.weight.data.T.clone()

    def forward(self, x):
        return self.down(F.silu(self.up(self.norm(x))) * self.twin(x))


class Remembering(Residual):
    """It hands its branch to the next rule through the class."""

    last = None

    def forward(self, x, branch):
        is_late = self.index > 0
        earlier, Remembering.last = Remembering.last, branch
        return x + branch * (earlier if is_late else 1)

    @classmethod
    def count(cls, spec, index, seq_len):
        return Cost()


class PassesALoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, loss):
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


class Routed(FeedForward):
    """Four stacked experts, which all run. A mask keeps one."""

    def __init__(self, spec, index, loss=None, declared=False):
        super().__init__(spec, index)
        self.loss, self.router = loss, Linear(spec.d_model, 4, spec.init_std)
        self.up = nn.Parameter(torch.randn(4, self.d_ff, spec.d_model) * spec.init_std)
        self.down = nn.Parameter(torch.randn(4, spec.d_model, self.d_ff) * spec.init_std)
        self.register_buffer("bias", torch.zeros(4))
        if declared:
            self.set_role("up", matrix=True)
            self.set_role("down", matrix=True, decay=False, rate=0.5)
            self.set_role("router", matrix=False)

    def forward(self, x):
        p = self.router(x).softmax(-1)
        mask = F.one_hot((p + self.bias).argmax(-1), 4)
        hidden = torch.einsum("btd,efd->btef", x, self.up).relu()
        y = (torch.einsum("btef,edf->bted", hidden, self.down) * (p * mask)[..., None]).sum(2)
        sharpness = p.square().sum(-1)
        if self.loss == "by_token":
            self.add_loss("sharpness", sharpness)
            self.log_value("largest", p.amax(-1))
        if self.loss == "scalar":
            self.add_loss("sharpness", sharpness.mean())
        if self.loss == "trick" and self.training:
            y = PassesALoss.apply(y, 0.01 * sharpness.mean())
        if self.loss == "buffer" and self.training:
            self.bias -= 0.1 * (mask.float().mean((0, 1)) - 0.25).sign()
        return y


class Shares(SharedAccess):
    def __init__(self, spec):
        super().__init__(spec)
        self.logits = nn.Parameter(torch.arange(len(spec.layers)).float())

    def offer(self, index, values):
        return self.logits.softmax(0)[index] * values


class Previous(ValueAccess):
    """A share of the values of the layer before."""

    shared_part = Shares

    def source_layers(self):
        return self.index - 1

    def before(self, x, v, v_first):
        self.seen = v.detach(), v_first.detach()
        return v + v_first


class Hungry(Residual):
    @classmethod
    def count(cls, spec, index, seq_len):
        return Cost(memory=1000)
