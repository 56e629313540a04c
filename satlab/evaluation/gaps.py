"""How far a tensor is from the one that was expected. Every check compares tensors with this."""

from collections.abc import Callable

import torch
from torch import Tensor


def largest(tensor: Tensor) -> Tensor:
    return tensor.detach().abs().max()


def euclidean(tensor: Tensor) -> Tensor:
    return tensor.detach().norm()


def gap(
    found: Tensor,
    expected: Tensor,
    norm: Callable[[Tensor], Tensor] = largest,
    scale: Tensor | float = 1.0,
) -> Tensor:
    """norm(found - expected) / scale. NaN gives infinity, so that it passes no tolerance."""
    return (norm(found - expected) / scale).nan_to_num(nan=torch.inf, posinf=torch.inf)
