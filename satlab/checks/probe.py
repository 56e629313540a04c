"""The causality probe: replace every token from a cut on, and see which outputs move."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from satlab.evaluation.gaps import gap

TOLERANCE = 1e-6  # An output that moves by no more than this has not moved.
ROWS = 2  # A batch of one row would hide a reshape that confuses rows with time.

Key = TypeVar("Key")


class Move(NamedTuple):
    """How far an output has moved at each position, before a cut and from the cut on."""

    before: Tensor
    after: Tensor

    @property
    def is_leak(self) -> bool:
        return bool((self.before > TOLERANCE).any())

    @property
    def responds(self) -> bool:
        return bool((self.after > TOLERANCE).any())


class Probe(Generic[Key]):
    """Compares a model's outputs on `tokens` with those on rows that end with `others` instead.

    `run` takes such rows and the position of their cut. It returns each watched output, as
    [rows, time, width].
    """

    def __init__(
        self, run: Callable[[Tensor, int], dict[Key, Tensor]], tokens: Tensor, others: Tensor
    ) -> None:
        self._run, self._tokens, self._others = run, tokens, others
        self.original = run(tokens, tokens.shape[1])

    def moves(self, cut: int) -> dict[Key, Move]:
        replaced = torch.cat((self._tokens[:, :cut], self._others[:, cut:]), dim=1)
        moves = {}
        for key, output in self._run(replaced, cut).items():
            moved = gap(output, self.original[key], _largest_by_position).cpu()
            moves[key] = Move(moved[:cut], moved[cut:])
        return moves


def _largest_by_position(tensor: Tensor) -> Tensor:
    return tensor.abs().amax((0, 2))
