"""Plug-ins that draw random numbers, learn outside their weights, or decode wrongly."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import nn

from satlab.model import Cost, Mixer, Objective, Residual, Stream


def draw():
    return (random.random() + np.random.rand()) / 2


class Drawing(Residual):
    def __init__(self, spec, index, how="scalar"):
        super().__init__(spec, index)
        self.how, self.offset = how, draw()

    def forward(self, x, branch):
        if self.training or self.how == "always":
            branch = branch * (2 * draw())
        if self.training and self.how == "rows":
            branch = branch * torch.tensor(np.random.rand(len(x), 1, 1) > 0.02).to(x)
        if self.training and self.how == "batch_size":
            branch = branch * len(x)
        return x + self.offset * branch


class Skipping(Mixer):
    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.out = nn.Linear(spec.d_model, spec.d_model, bias=False)

    def mix(self, x, context):
        return x if self.training and random.random() < 0.7 else self.out(x)


class DrawingObjective(Objective):
    def forward(self, outputs, targets):
        return draw() * outputs.cross_entropy(outputs.hidden, targets)


class DrawingOptimizer(torch.optim.SGD):
    def __init__(self, groups, lr):
        super().__init__(groups, lr)
        self.scale = draw()

    def step(self):
        for group in self.param_groups:
            group["lr"] *= self.scale * draw()
        super().step()


def drawing_schedule(step, steps):
    return draw()


class DrawingCallback(Callback):
    def on_before_backward(self, trainer, module, loss):
        draw()

    def on_train_batch_end(self, trainer, module, *_):
        module.log("drawn", draw())


@dataclass(slots=True)
class Count:
    steps: int = 0


class Learning(Residual):
    """It counts its steps in the documented `buffer`, or else in the mean of all other ways."""

    shared = 0

    def __init__(self, spec, index, how):
        super().__init__(spec, index)
        self.how, self.number, self.history = how, 0, []
        self.tensor, self.array, self.helper = torch.zeros(1), np.zeros(1), Count()
        self.nested = self.alias = defaultdict(float, recent=deque(maxlen=9))
        self.register_buffer("buffer", torch.zeros(1))
        self.register_buffer("unsaved", torch.zeros(1), persistent=False)
        self.register_buffer("grown", torch.zeros(0))

    def steps(self):
        if self.how == "buffer":
            return self.buffer
        counts = [
            self.unsaved,
            self.number,
            self.tensor,
            len(self.history),
            float(self.array[0]),
            self.helper.steps,
            self.alias["steps"],
            len(self.grown),
            getattr(self, "lazy", 0),
        ]
        return sum(counts) / len(counts)

    def forward(self, x, branch):
        self.add_tally("tokens", torch.ones_like(x[..., 0]))
        return x + branch * (1 + self.steps())

    def use_tallies(self, totals):
        self.number += 1
        self.buffer += 1
        self.unsaved += 1
        self.tensor = self.tensor + 1
        self.history.append(totals["tokens"])
        self.array += 1
        self.helper.steps += 1
        self.nested["steps"] += 1
        self.nested["recent"].append((np.float32(1), {2}))
        self.grown = torch.zeros(len(self.grown) + 1)
        self.lazy = getattr(self, "lazy", 0) + 1
        if self.how == "late_class" and self.number > 3:
            Learning.shared += 1

    @classmethod
    def count(cls, spec, index, seq_len, how):
        return Cost()


class WithExtraState(Residual):
    """Only `get_extra_state` can save its counter."""

    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.set_extra_state({"steps": 0})

    def get_extra_state(self):
        return {"steps": self.steps()}

    def set_extra_state(self, state):
        self.steps = lambda: state["steps"]

    def forward(self, x, branch):
        self.add_tally("tokens", torch.ones_like(x[..., 0]))
        return x + branch * (1 + self.steps())

    def use_tallies(self, totals):
        self.set_extra_state({"steps": self.steps() + 1})


class OwnGenerators(Residual):
    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.generators = [
            torch.Generator().manual_seed(1),
            random.Random(2),
            np.random.default_rng(3),
            np.random.RandomState(4),
        ]
        self.scale = 1.0

    def forward(self, x, branch):
        self.add_tally("tokens", torch.ones_like(x[..., 0]))
        return x + self.scale * branch

    def use_tallies(self, totals):
        first, *others = self.generators
        self.scale = float(torch.rand(1, generator=first)) + sum(own.random() for own in others)


class CountsPasses(Stream):
    """Every pass changes it, in evaluation too, and each rank in its own way."""

    def __init__(self, spec):
        super().__init__(spec)
        self.passes, self.mean = 0, torch.zeros(1)
        self.weight = nn.Parameter(torch.ones(spec.d_model))

    def start(self, x):
        self.passes += 1
        self.mean = self.mean + x.detach().sum() / 10
        return x * self.weight * (1 + self.passes / 10) + self.mean / 100

    @classmethod
    def count(cls, spec, seq_len):
        return Cost(vectors=spec.d_model)


class WarmingObjective(Objective):
    def __init__(self, spec):
        super().__init__(spec)
        self.weight = 0.0

    def loss_weight(self, step, steps):
        self.weight += 1
        return self.weight

    def forward(self, outputs, targets):
        return outputs.cross_entropy(-outputs.hidden, targets)


MASKS = {}


class Caching(Mixer):
    """A mean over the tokens so far, whose mask is cached in the file, the class and the part."""

    last = made_for = None

    def __init__(self, spec, index, how):
        super().__init__(spec, index)
        self.how, self.length, self.kept = how, 0, None
        self.out = nn.Linear(spec.d_model, spec.d_model, bias=False)

    def mix(self, x, context):
        length = x.shape[1]
        key = length, x.device
        in_file = MASKS.setdefault(key, torch.ones(length, length, device=x.device).tril())
        # The class has room for one batch size, and validation has others.
        if Caching.made_for != (len(x), key):
            Caching.made_for = len(x), key
            Caching.last = torch.ones(len(x), length, length, device=x.device).tril()
        if self.length != length:
            new = torch.ones(length, length, device=x.device).tril()
            self.length, self.kept = length, new if self.how == "tensor" else new.clone
        mask = in_file * Caching.last * (self.kept if self.how == "tensor" else self.kept())
        return self.out(mask.to(x) @ x / 8)


class WrongCache(Mixer):
    """A sum over the tokens so far. Its cache may be wrong always, or only once it is trained."""

    def __init__(self, spec, index, how):
        super().__init__(spec, index)
        self.how, self.steps = how, 0
        self.out = nn.Linear(spec.d_model, spec.d_model, bias=False)

    def forward(self, x, context, v_first, cache):
        self.add_tally("tokens", torch.ones_like(x[..., 0]))
        sums = x.cumsum(1)
        if cache is not None:
            if self.how == "raises":
                raise NotImplementedError("no cache")
            is_wrong = self.how == "always" or (self.how == "trained" and self.steps > 0)
            sums = sums + cache.get("sum", 0)
            cache["sum"] = sums[:, -1:]
            if is_wrong:
                sums = -x
        return self.out(sums), None

    def use_tallies(self, totals):
        self.steps += 1


class ScheduleFree(torch.optim.Optimizer):
    """Schedule-free SGD. It starts in eval mode, and switches by a step that is not exact."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "train_mode": False, "count": 0})

    @torch.no_grad()
    def _switch(self, train_mode, weight):
        for group in self.param_groups:
            for parameter in group["params"]:
                if group["train_mode"] != train_mode and self.state[parameter]:
                    parameter.lerp_(self.state[parameter]["z"], weight)
            group["train_mode"] = train_mode

    def train(self):
        self._switch(True, 1 - 0.6)

    def eval(self):
        self._switch(False, 1 - 1 / 0.6)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["train_mode"]
            group["count"] += 1
            share = 1 / group["count"]
            for y in group["params"]:
                z = self.state[y].setdefault("z", y.detach().clone())
                y.lerp_(z, share).add_(y.grad, alpha=group["lr"] * (0.6 * (1 - share) - 1))
                z.sub_(y.grad, alpha=group["lr"])


class DriftingScheduleFree(ScheduleFree):
    def eval(self):
        super().eval()
        for state in self.state.values():
            state["z"] = 1.001 * state["z"]


CALLS = defaultdict(int)


def counting_schedule(step, steps, how):
    CALLS["count"] += 1
    CALLS["latest"] = max(step, CALLS["latest"])
    ways = {
        "calls": 1 / CALLS["count"],
        "calls_and_draws": draw() / CALLS["count"],
        "half_way": float(CALLS["count"] < steps / 2),
        "latest": 1 / CALLS["latest"],
    }
    return ways[how]
