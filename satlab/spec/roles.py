"""How the optimiser treats a parameter."""

from typing import NamedTuple


class Role(NamedTuple):
    matrix: bool  # Muon takes it, or each matrix in its stack
    decay: bool
    rate: float = 1.0  # a multiple of the learning rate

    def __str__(self) -> str:
        name = {
            (True, True): "matrices",
            (True, False): "matrices without decay",
            (False, True): "decaying vectors",
            (False, False): "vectors",
        }[self.matrix, self.decay]
        return name if self.rate == 1 else f"{name} at {self.rate:g}x the rate"


MATRIX, VECTOR, DECAYING_VECTOR = Role(True, True), Role(False, False), Role(False, True)
