"""Keep the initial values that a plug-in's constructor gives to satlab's own layers.

A parameter's usual values depend on its name, which is known only once the part is built. So the
part is built with stand-in values first. If it changes any, it is built again with the real ones,
which it may then overwrite, scale or copy.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from satlab.model.init import EARLY_VALUES, Initialised, Rule, initial_values

Built = TypeVar("Built", bound=nn.Module)


def sets_own_values(make: Callable[[], nn.Module]) -> bool:
    return bool(_changed(_with_stand_ins(make)[0]))


def keeping_own_values(make: Callable[[], Built], seed: int, prefix: str) -> Built:
    """`make` must give the same part each time. `prefix` completes its parameters' names."""
    if torch.get_default_device().type == "meta":
        return make()
    part, declared = _with_stand_ins(make)
    if not _changed(part):
        return part
    names: dict[Tensor, str] = {parameter: name for name, parameter in part.named_parameters()}
    in_order = (names.get(parameter, str(at)) for at, parameter in enumerate(declared))

    def real_values(parameter: Tensor, rule: Rule) -> Tensor:
        return initial_values(rule, parameter.shape, seed, prefix + next(in_order))

    part = _built(make, real_values)
    for owner, name in _changed(part):
        del owner.init_rules[name]
    return part


def _with_stand_ins(make: Callable[[], Built]) -> tuple[Built, list[Tensor]]:
    """The part, and its declared parameters in order. No two random ones start alike."""
    declared: list[Tensor] = []

    def stand_in(parameter: Tensor, rule: Rule) -> Tensor:
        declared.append(parameter)
        # One row stands in for all, which spares a large model most of the random draws.
        return initial_values(rule, parameter.shape[-1:], 0, str(len(declared)))

    return _built(make, stand_in), declared


def _built(make: Callable[[], Built], values_of: Callable[[Tensor, Rule], Tensor]) -> Built:
    before = EARLY_VALUES.set(values_of)
    try:
        return make()
    finally:
        EARLY_VALUES.reset(before)


def _changed(part: nn.Module) -> list[tuple[Initialised, str]]:
    """The owner and name of each parameter that has left its early values, which are then freed."""
    candidates, untouched = [], set()
    for owner in part.modules():
        if isinstance(owner, Initialised):
            for name, early in owner.early_values.items():
                now = getattr(owner, name, None)
                if isinstance(now, nn.Parameter) and now.numel() and _holds(now, early):
                    untouched.add(now)
                elif now is not None:
                    candidates.append((owner, name, now))
            owner.early_values = {}
    # A parameter that two layers share is untouched if it is so for the one that declared it.
    return [(owner, name) for owner, name, now in candidates if now not in untouched]


def _holds(parameter: Tensor, values: Tensor) -> bool:
    is_alike = not values.ndim or values.shape == parameter.shape[-values.ndim :]
    return is_alike and bool((parameter == values.to(parameter)).all())
