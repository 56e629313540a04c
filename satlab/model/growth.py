"""How much wider each matrix is than at the base shape, and muP's rule for its initial values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from satlab.errors import SatlabError
from satlab.model.init import Normal, init_rule
from satlab.model.layers import Linear
from satlab.model.roles import declared_roles, roles_of


class Growth(NamedTuple):
    """A weight's outputs and inputs, over those of the same weight at the base shape."""

    outputs: float
    inputs: float


def growth_of(module: nn.Module, base: nn.Module) -> dict[str, Growth]:
    """The growth of each weight that is summed over its inputs, from the narrower `base`."""
    found, theirs = {}, dict(base.named_parameters())
    roles, declared = roles_of(module), declared_roles(module)
    for name, parameter in module.named_parameters():
        owner = module.get_submodule(name.rpartition(".")[0])
        is_matrix = roles[name].matrix and not isinstance(owner, nn.Embedding)
        is_projection = isinstance(owner, Linear | nn.Linear) and parameter is owner.weight
        if not declared.get(name, {}).get("readout", is_matrix or is_projection):
            continue
        if name not in theirs:
            raise SatlabError(
                f"{name} does not exist at param.base, so muP has no rule for it. A part needs the "
                "same parameters at every width."
            )
        (*_, outputs, inputs), (*_, base_outputs, base_inputs) = (
            (1, *weight.shape) for weight in (parameter, theirs[name])
        )
        found[name] = Growth(outputs / base_outputs, inputs / base_inputs)
    return found


@torch.no_grad()
def scale_initial_values(
    part: nn.Module, base: nn.Module, growth: dict[str, Growth], prefix: str = ""
) -> None:
    """Give each weight the spread that it has in `base`, over the root of its growth in inputs.

    `prefix` completes the names, where `part` is a part of what `base` is a copy of.
    """
    for name, parameter in part.named_parameters():
        grown = growth.get(prefix + name)
        if parameter.is_meta or not grown:
            continue
        own, theirs = init_rule(part, name), init_rule(base, prefix + name)
        if isinstance(own, Normal) and isinstance(theirs, Normal):
            change = own.std / theirs.std if own.std and theirs.std else 1.0
        else:
            change = _measured_change(parameter, base.get_parameter(prefix + name), grown.inputs)
        parameter.div_(change * math.sqrt(grown.inputs))


def _measured_change(own: Tensor, base: Tensor, inputs: float) -> float:
    """How a plug-in's own init has changed the spread. It is taken to be a power of sqrt(inputs),
    which removes the noise of measuring it."""
    if inputs == 1 or not own.any() or not base.any():
        return 1.0
    mean_squares = own.square().mean().item() / base.square().mean().item()
    return float(inputs ** (round(math.log(mean_squares, inputs)) / 2))
