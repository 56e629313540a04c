"""Optimisers, schedules, objectives, callbacks and measures, sound and faulty."""

import random
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor

from satlab.model import UNSCORED, Cost, Objective


class Plain(torch.optim.Optimizer):
    """Its step takes no closure, as many researchers' do not."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(
                    self.update(parameter.grad, self.state[parameter], group) * group["lr"]
                )

    def update(self, grad, state, group):
        return grad


class OddState(Plain):
    """It keeps nested state of several types and shapes, in its groups and for itself too."""

    def update(self, grad, state, group):
        if not state:
            state["count"], state["kind"], state["history"] = 0, "odd", []
            state["moments"] = {"half": torch.zeros_like(grad, dtype=torch.bfloat16), "none": None}
            state["signs"] = torch.zeros_like(grad, dtype=torch.int8)
            state["table"] = torch.arange(3.0, dtype=torch.float64)
        state["count"] += 1
        state["table"] *= 1.01
        state["history"] = [*state["history"][-2:], (grad.clone(), state["count"])]
        state["moments"]["half"].lerp_(grad.bfloat16(), 0.5)
        state["signs"] += grad.sign().to(torch.int8)
        group["grown"] = group.get("grown", 1.0) * 1.001
        self.state["calls"] = self.state.get("calls", 0) + 1
        scale = group["grown"] * float(state["table"][1]) / (1 + self.state["calls"] / 1000)
        recent = sum(gradient for gradient, _ in state["history"])
        return scale * (recent + state["moments"]["half"] + 1e-5 * state["signs"])


class Factored(Plain):
    """It has one number for each column, which needs all of a matrix's rows."""

    def update(self, grad, state, group):
        squares = grad.square().mean(0, keepdim=True)
        if isinstance(squares, DTensor):
            squares = squares.redistribute(placements=[torch.distributed.tensor.Replicate()])
        state["columns"] = 0.9 * state.get("columns", squares) + 0.1 * squares
        return grad / (state["columns"].sqrt() + 1e-6)


class LocalNorm(Plain):
    """Under FSDP it would normalise each shard by itself."""

    def update(self, grad, state, group):
        own = grad.to_local() if isinstance(grad, DTensor) else grad
        own.div_(own.norm() + 1e-9)
        return grad


class Decomposing(Plain):
    def update(self, grad, state, group):
        if grad.ndim != 2:
            return grad
        u, _, v = np.linalg.svd(grad.numpy(), full_matrices=False)
        return torch.from_numpy(u @ v)


class Noisy(Plain):
    def update(self, grad, state, group):
        return grad + 1e-3 * torch.randn_like(grad)


class Forgetful(Plain):
    calls = 0

    def update(self, grad, state, group):
        self.calls += 1
        return grad / self.calls


class Unseeded(Plain):
    def update(self, grad, state, group):
        return grad * random.Random().random()


class Queueing(Plain):
    def update(self, grad, state, group):
        state.setdefault("last", deque(maxlen=2)).append(grad.clone())
        return sum(state["last"])


def only_matrices(groups, lr):
    return torch.optim.SGD(groups[:1], lr)


def halving(step, steps, every=2):
    return 0.5 ** ((step - 1) // every)


def negative_at_the_end(step, steps):
    return 1 - 1.1 * step / steps


class Smoothed(Objective):
    replaces_next_token = True

    def __init__(self, spec, smoothing):
        super().__init__(spec)
        self.smoothing = smoothing

    def forward(self, outputs, targets):
        logits = F.linear(outputs.hidden, outputs.head).flatten(0, 1)
        return F.cross_entropy(
            logits, targets.flatten(), label_smoothing=self.smoothing, reduction="sum"
        )


class Averaged(Objective):
    def forward(self, outputs, targets):
        return (outputs.hidden.square().sum(-1) * (targets != UNSCORED)).mean()


class IgnoresTargets(Objective):
    def forward(self, outputs, targets):
        return outputs.hidden.square().sum()


class BatchNormed(Smoothed):
    def __init__(self, spec):
        super().__init__(spec, smoothing=0.1)
        self.norm = torch.nn.BatchNorm1d(spec.d_model)

    def forward(self, outputs, targets):
        return super().forward(outputs._replace(hidden=self.norm(outputs.hidden.mT).mT), targets)


class RandomTargets(Objective):
    def targets(self, tokens, next_tokens):
        return next_tokens.masked_fill(torch.rand(tokens.shape) < 0.3, UNSCORED)

    def forward(self, outputs, targets):
        return outputs.cross_entropy(outputs.hidden, targets)


class ReadsLosses(Callback):
    def on_validation_end(self, trainer, module):
        figures = trainer.callback_metrics
        module.log("gap", figures["val_loss"] - figures["train_loss"])


class Miscounted(Objective):
    @classmethod
    def count(cls, spec, seq_len):
        return Cost(matrices=5)


class Counting(Callback):
    """It logs through every way that Lightning offers."""

    def __init__(self):
        self.steps = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        grads = [parameter.grad for parameter in module.parameters()]
        module.log("seen/grad_norm", torch.nn.utils.get_total_norm(grads))

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.steps += 1
        module.log_dict({"seen/steps": self.steps, "seen/global_step": trainer.global_step})
        module.log("seen/rank", trainer.global_rank, sync_dist=True)
        module.eval()
        with torch.no_grad():
            module.model.hidden_states(batch.micro_batches[0].inputs)
        torch.rand(3)

    def on_validation_end(self, trainer, module):
        trainer.logger.log_metrics({"seen/validated": trainer.global_step})

    def on_train_end(self, trainer, module):
        module.log("seen/ended", 1)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Meddling(Callback):
    def __init__(self, how):
        self.how = how

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step < 3:
            return
        if self.how == "weights":
            module.model.norm.weight.data.mul_(1.01)
        if self.how == "gradients":
            module.model.embedding.grad.zero_()
        if self.how == "decay":
            optimizer.param_groups[0]["weight_decay"] = 0.5
        if self.how == "moments":
            optimizer.state.clear()
        if self.how == "option":
            module.model.norm.eps = 0.1
        if self.how == "stop":
            trainer.should_stop = True
        if self.how == "name":
            module.log("val_loss", 0.0)


class PerValidationBatch(Callback):
    def on_validation_batch_end(self, *arguments):
        raise AssertionError


def erasing(model):
    norm = model.embedding.norm()
    model.embedding.zero_()
    return norm


def vocabulary(model, tokenizer):
    return {
        "rows": len(model.embedding),
        "tokens": tokenizer.vocab_size,
        "norm": model.embedding.norm(),
    }


def val_loss(model):
    return 0.0
