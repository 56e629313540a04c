"""muP's and CompleteP's rules for the optimiser. docs/scaling.md has them as a table."""

import math
from typing import NamedTuple

from torch import Tensor

from satlab.model.growth import Growth
from satlab.spec.model import ModelSpec


class Multiples(NamedTuple):
    """A parameter's rate, weight decay and Adam's epsilon, over those at the base shape."""

    rate: float = 1.0
    decay: float = 1.0
    epsilon: float = 1.0


def outside_blocks(spec: ModelSpec) -> Multiples:
    return Multiples(epsilon=1 / spec.width_multiple)


def within_blocks(
    spec: ModelSpec, parameter: Tensor, growth: Growth | None, is_muon: bool, decay_falls: bool
) -> Multiples:
    """The multiples inside a block. Gradients shrink with width and depth, so epsilon does."""
    epsilon = 1 / (spec.width_multiple * spec.depth_multiple)
    if not growth:
        return Multiples(epsilon=epsilon)
    rate = _muon_rate(parameter, growth) if is_muon else 1 / growth.inputs
    return Multiples(rate, 1 / (rate * growth.inputs) if decay_falls else 1 / rate, epsilon)


def _muon_rate(parameter: Tensor, growth: Growth) -> float:
    """An update should grow as sqrt(rows / columns). Muon does that itself for a tall matrix."""
    wanted = growth.outputs / growth.inputs
    proportions = parameter.shape[-2] / parameter.shape[-1]
    return math.sqrt(wanted * max(1, proportions / wanted) / max(1, proportions))
