"""Multiply each group of consecutive rows by a matrix of its own."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

# An exported model holds a copy of this file, whose operators must not replace these.
NAMESPACE = "".join(letter if letter.isalnum() and letter.isascii() else "_" for letter in __name__)


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor, fast: bool) -> Tensor:
    """`x` is [rows, in] and `weights` [groups, out, in]. `ends` is the running count of rows.

    With `fast` it is one kernel, which needs a GPU, bf16 and widths that are multiples of 8.
    """
    if fast:
        return torch.nn.functional.grouped_mm(x, weights.mT, offs=ends)
    return _products(x, weights.mT, ends)


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*bounds) for bounds in pairwise([0, *ends.tolist()]))


# The groups' sizes depend on the data. As operators, these loops stay inside a compiled graph.
@torch.library.custom_op(f"{NAMESPACE}::products", mutates_args=())
def _products(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    y = x.new_empty(len(x), matrices.shape[2])
    for group, rows in _groups(ends):
        torch.mm(x[rows], matrices[group], out=y[rows])
    return y


@torch.library.custom_op(f"{NAMESPACE}::outer_products", mutates_args=())
def _outer_products(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """A group without rows gets zeros, so an idle expert has a gradient like any other."""
    sums = a.new_empty(len(ends), a.shape[1], b.shape[1])
    for group, rows in _groups(ends):
        torch.mm(a[rows].T, b[rows], out=sums[group])
    return sums


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, matrices, ends = ctx.saved_tensors
    return _products(grad, matrices.mT, ends), _outer_products(grad, x, ends).mT, None


_products.register_fake(lambda x, matrices, ends: x.new_empty(len(x), matrices.shape[2]))
_outer_products.register_fake(lambda a, b, ends: a.new_empty(len(ends), a.shape[1], b.shape[1]))
_products.register_autograd(_backward, setup_context=_keep_inputs)
