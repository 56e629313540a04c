"""The fast kernels that a mixer may be given. Without them it runs in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class KeyRange(NamedTuple):
    """The first and last key that each query sees, as [batch or 1, time]. It may be empty."""

    oldest: Tensor
    newest: Tensor


class Selection(NamedTuple):
    """Keys belong to slots, and each query has chosen some of the slots."""

    chosen: Tensor  # [batch, kv_heads, time, slots]
    slots: Tensor  # [batch or 1, keys]


class Visible(NamedTuple):
    """An attention mask in a form that does not grow with the square of the context.

    A query sees the keys in any of the ranges, and with a selection only those that it chose.
    """

    ranges: tuple[KeyRange, ...]
    selection: Selection | None = None


# The arguments are q, k, v, what is visible, and the scale of the scores.
AttentionKernel = Callable[[Tensor, Tensor, Tensor, Visible, float | None], Tensor]
# The arguments are q, k, v and log_decay as for `scan`, and which tokens begin a document.
ScanKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]
# The same for `delta_rule`, whose beta comes after log_decay.
DeltaRuleKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]


class Kernels(NamedTuple):
    attention: AttentionKernel | None = None
    scan: ScanKernel | None = None
    delta_rule: DeltaRuleKernel | None = None


NO_KERNELS = Kernels()
