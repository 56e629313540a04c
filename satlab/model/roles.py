"""Each parameter's role: what its shape and place imply, unless a part has declared otherwise."""

from typing import Any

from torch import nn

from satlab.model.init import Initialised
from satlab.spec.roles import Role


def declared_roles(module: nn.Module) -> dict[str, dict[str, Any]]:
    """What `set_role` has said of each parameter, by name. The innermost owner has the last word,
    and within one owner the longest name."""
    found: dict[str, dict[str, Any]] = {}
    for path, owner in module.named_modules():
        if not isinstance(owner, Initialised):
            continue
        for name, stated in sorted(owner.declared_roles.items()):
            covered = [
                own for own, _ in owner.named_parameters() if f"{own}.".startswith(f"{name}.")
            ]
            if not covered:
                raise ValueError(
                    f"set_role names {name}, and {type(owner).__name__} has no such parameter"
                )
            for own in covered:
                whole = f"{path}.{own}".removeprefix(".")
                found[whole] = found.get(whole, {}) | stated
    return found


def roles_of(module: nn.Module) -> dict[str, Role]:
    """Give each parameter's role, by name. Two dimensions make a matrix, except in a stream."""
    declared, roles = declared_roles(module), {}
    streams = [part for part in module.modules() if getattr(part, "axis", None) == "stream"]
    coefficients = {parameter for stream in streams for parameter in stream.parameters()}
    for name, parameter in module.named_parameters():
        stated = declared.get(name, {})
        by_default = parameter.ndim == 2 and parameter not in coefficients
        # A bias within a submodule of matrices stays a vector.
        is_matrix = stated.get("matrix", by_default) and parameter.ndim >= 2
        decays = stated.get("decay", is_matrix or by_default)
        roles[name] = Role(is_matrix, decays, stated.get("rate", 1.0))
    return roles


def matrix_parameters(module: nn.Module) -> list[nn.Parameter]:
    """List the parameters that `Cost.matrices` counts: two-dimensional ones and declared stacks."""
    roles = roles_of(module)
    return [
        weight
        for name, weight in module.named_parameters()
        if weight.ndim == 2 or roles[name].matrix
    ]
