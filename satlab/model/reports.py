"""What parts report in training, beside their outputs: losses, logged values and tallies."""

from typing import Literal, NamedTuple

from torch import Tensor

Kind = Literal["loss", "value", "tally"]


class Report(NamedTuple):
    kind: Kind
    place: str  # the part's name within its block, or `stream`
    name: str
    by_token: Tensor  # [batch, time, ...]


class Reports:
    """Pass one to `Transformer.hidden_states`, to collect the reports of that forward pass."""

    def __init__(self) -> None:
        self.by_layer: list[tuple[int, Report]] = []

    def add(self, layer: int, reports: tuple[Report, ...]) -> None:
        self.by_layer += [(layer, report) for report in reports]


def take(pending: list[Report]) -> tuple[Report, ...]:
    """Empty the list. One that is empty already is not touched, which compiled code would note."""
    taken = tuple(pending)
    if taken:
        pending.clear()
    return taken
