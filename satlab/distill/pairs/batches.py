"""Batches of sentence pairs. As for a language model, each is a pure function of its step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from satlab.data.batches import Ids
from satlab.data.shuffle import permute, permute_by_epoch
from satlab.distill.pairs.bitext import Bitext
from satlab.distill.pairs.sources import Pair
from satlab.distill.pairs.words import PAD


class PairBatch(NamedTuple):
    """Each row ends with END, and then PAD."""

    source: Ids
    target: Ids


def padded(rows: Sequence[Sequence[int]]) -> Ids:
    ids = np.full((len(rows), max(map(len, rows))), PAD, np.int64)
    for row, own in zip(ids, rows, strict=True):
        row[: len(own)] = own
    return ids


class Sentences:
    def __init__(self, bitext: Bitext, pairs: Sequence[Pair]) -> None:
        self._source = [bitext.source.encode(source) for source, _ in pairs]
        self._target = [bitext.target.encode(target) for _, target in pairs]
        self._lengths = np.maximum([*map(len, self._source)], [*map(len, self._target)])
        self._counts: dict[int, int] = {}
        self._epoch: tuple[str, list[Ids]] = ("", [])

    def __len__(self) -> int:
        return len(self._source)

    def take(self, rows: Ids) -> PairBatch:
        return PairBatch(
            *(padded([side[n] for n in rows]) for side in (self._source, self._target))
        )

    def at_random(self, step: int, size: int, seed: int) -> Ids:
        """Draw rows of any length, shortest first. A student has weights for each position."""
        numbers = np.arange(step * size, (step + 1) * size)
        return self._by_length(permute_by_epoch(numbers, len(self), str(seed)))

    def of_like_length(self, step: int, tokens: int, seed: int) -> Ids:
        """Draw rows of similar length that fill at most `tokens`, padding included."""
        count = self.batches_in_epoch(tokens)
        epoch, number = divmod(step, count)
        if (key := f"{seed}/{epoch}/{tokens}") != self._epoch[0]:
            self._epoch = (
                key,
                list(self._cut(permute(np.arange(len(self)), len(self), key), tokens)),
            )
        return self._epoch[1][permute(np.array([number]), count, key)[0]]

    def batches_in_epoch(self, tokens: int) -> int:
        if tokens not in self._counts:
            self._counts[tokens] = sum(1 for _ in self._cut(np.arange(len(self)), tokens))
        return self._counts[tokens]

    def in_order(self, tokens: int) -> Iterator[PairBatch]:
        return map(self.take, self._cut(np.arange(len(self)), tokens))

    def _by_length(self, rows: Ids) -> Ids:
        return rows[np.argsort(self._lengths[rows], kind="stable")]

    def _cut(self, rows: Ids, tokens: int) -> Iterator[Ids]:
        rows, first = self._by_length(rows), 0
        for at, length in enumerate(self._lengths[rows].tolist()):
            if at > first and (at + 1 - first) * length > tokens:
                yield rows[first:at]
                first = at
        yield rows[first:]
