"""Initial values that depend on the seed and on a parameter's name, shape and rule alone."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from satlab.model.draws import named_seed


@dataclass(frozen=True)
class Normal:
    """Initial values from a normal distribution around 0."""

    std: float

    def draw(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * self.std


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float
    then: Callable[[Tensor], Tensor] = torch.positive

    def draw(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        unit = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return self.then(self.low + (self.high - self.low) * unit)


Rule = Normal | Uniform | float
# If it is set, it gives a parameter its values as soon as it is declared.
EARLY_VALUES: ContextVar[Callable[[Tensor, Rule], Tensor] | None] = ContextVar(
    "early", default=None
)


class Initialised(nn.Module):
    """A module that declares each of its own parameters together with its init rule."""

    initialises_itself = False  # whether it may also hold parameters that have no rule

    def __init__(self) -> None:
        super().__init__()
        self.init_rules: dict[str, Rule] = {}
        self.early_values: dict[str, Tensor] = {}
        self.declared_roles: dict[str, dict[str, Any]] = {}

    def declare(self, name: str, *shape: int, init: Rule) -> nn.Parameter:
        self.init_rules[name] = init
        parameter = nn.Parameter(torch.empty(shape))
        if values_of := EARLY_VALUES.get():
            self.early_values[name] = values_of(parameter, init)
            parameter.detach().copy_(self.early_values[name])
        return parameter

    def set_role(
        self,
        name: str,
        *,
        matrix: bool | None = None,
        decay: bool | None = None,
        rate: float | None = None,
        readout: bool | None = None,
    ) -> None:
        """Say how the optimiser treats the parameter `name`, or all in the submodule `name`.

        Muon takes a `matrix`, which is [out, in] or a stack of them, [..., out, in]. A matrix
        decays unless `decay` is false. `rate` multiplies the learning rate. A `readout` is no
        matrix, but is summed over its last dimension as one is, so muP scales it alike.
        """
        if rate is not None and not 0 < rate < float("inf"):
            raise ValueError(f"the rate of {name} must be above 0, and is {rate}")
        given = {"matrix": matrix, "decay": decay, "rate": rate, "readout": readout}
        stated = {key: value for key, value in given.items() if value is not None}
        self.declared_roles[name] = self.declared_roles.get(name, {}) | stated


def init_rule(model: nn.Module, name: str) -> Rule | None:
    owner_name, _, own_name = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    return owner.init_rules.get(own_name) if isinstance(owner, Initialised) else None


@torch.no_grad()
def initialise(model: nn.Module, seed: int, prefix: str = "") -> None:
    """Give each parameter its initial values. `prefix` completes the names in a part of a model."""
    owners = [module for module in model.modules() if getattr(module, "initialises_itself", False)]
    self_initialised = {parameter for owner in owners for parameter in owner.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            continue
        if (rule := init_rule(model, name)) is not None:
            parameter.copy_(initial_values(rule, parameter.shape, seed, prefix + name))
        elif parameter not in self_initialised:
            raise TypeError(f"{name} has no init rule. Declare it in an Initialised module.")


def initial_values(rule: Rule, shape: torch.Size, seed: int, name: str) -> Tensor:
    """Each name has its own generator on the CPU, so no other parameter or device shifts a draw."""
    if isinstance(rule, Normal | Uniform):
        return rule.draw(shape, torch.Generator().manual_seed(named_seed(seed, name)))
    return torch.tensor(rule, dtype=torch.float64, device="cpu")
