"""A seeded permutation that can be read at any index, in constant time and memory."""

import hashlib

import numpy as np
from numpy.typing import NDArray

ROUNDS = 8


def permute(indices: NDArray[np.int64], size: int, key: str) -> NDArray[np.int64]:
    """Where the permutation of range(size) named by `key` sends `indices`.

    A Feistel network shuffles the next power of four. An index that lands beyond `size` is sent
    through again. NumPy's own generators may change between releases; this cannot.
    """
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * ROUNDS), dtype="<u8")
    result = indices.astype(np.uint64)
    pending = np.ones(len(result), dtype=bool)
    while pending.any():
        left, right = result[pending] >> half_bits, result[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_scramble(right + round_key) & mask)
        result[pending] = (left << half_bits) | right
        pending = result >= size
    return result.astype(np.int64)


def permute_by_epoch(numbers: NDArray[np.int64], size: int, key: str) -> NDArray[np.int64]:
    """Map each number to an item of range(size). Every epoch visits all, in an order of its own."""
    epochs, items = np.divmod(numbers, size)
    for epoch in np.unique(epochs):
        items[epochs == epoch] = permute(items[epochs == epoch], size, f"{key}/{epoch}")
    return items


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
