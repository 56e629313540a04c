"""Which mixer each layer gets."""

import hashlib
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

Placement = Literal["latin", "periodic", "blocks", "shuffled", "explicit"]


def place(mixers: Sequence[str], placement: Placement, layers: int, seed: int = 0) -> list[str]:
    n = len(mixers)
    if placement == "explicit":
        return list(mixers)
    if placement == "periodic":
        return [mixers[layer % n] for layer in range(layers)]
    if placement == "blocks":
        return [mixers[layer * n // layers] for layer in range(layers)]
    square = [mixers[(layer // n + layer % n) % n] for layer in range(layers)]
    if placement == "latin":
        return square
    # Ordered by a hash, which unlike `random.shuffle` is the same in every Python.
    order = sorted(range(layers), key=lambda at: hashlib.sha256(f"{seed}/{at}".encode()).digest())
    return [square[at] for at in order]


def mean_depths(stack: Sequence[str]) -> dict[str, float]:
    """Give each mixer the mean number of its layers, which count from 0."""
    return {
        mixer: fmean(depth for depth, placed in enumerate(stack) if placed == mixer)
        for mixer in dict.fromkeys(stack)
    }


def placement_note(
    mixers: Sequence[str], placement: Placement, layers: int, key: str = "size.layers"
) -> str | None:
    """What keeps the mixers from being spread evenly at this depth, and the depth that would."""
    n = len(mixers)
    period = n * n if placement == "latin" else n
    if placement == "explicit" or layers % period == 0:
        return None
    below = layers // period * period
    depths = " or ".join(f"{key}={depth}" for depth in (below, below + period) if depth)
    placed = place(mixers, placement, layers)
    absent = [mixer for mixer in dict.fromkeys(mixers) if mixer not in placed]
    lacking = f", and no layer has {', '.join(absent)}" if absent else ""
    if placement == "latin":
        return (
            f"The {n} x {n} Latin square is incomplete at {layers} layers{lacking}. "
            f"{depths} completes it."
        )
    return f"{n} mixers do not share {layers} layers evenly{lacking}. {depths} evens it out."
