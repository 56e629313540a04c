"""Cut token streams into batches. A training batch is a pure function of its step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from satlab.data.corpus import OpenSource
from satlab.data.facts import Planter
from satlab.data.shards import TokenStream
from satlab.data.shuffle import permute_by_epoch
from satlab.spec.model import UNSCORED

Ids = NDArray[np.int64]


class Batch(NamedTuple):
    inputs: Ids  # [sequences, time]
    targets: Ids
    documents: Ids | None  # each input's document, when masking


def to_batch(windows: Ids, mask_at: int | None) -> Batch:
    """`mask_at` is the separator's id, or None for no masking between documents.

    A separator belongs to the document that it ends. The target after it is another document's
    first token, and is not scored.
    """
    inputs, targets = windows[:, :-1], windows[:, 1:]
    if mask_at is None:
        return Batch(inputs, targets, None)
    ends = inputs == mask_at
    return Batch(inputs, np.where(ends, UNSCORED, targets), ends.cumsum(axis=1) - ends)


def count_windows(stream: TokenStream, seq_len: int) -> int:
    """A window is seq_len + 1 tokens, and its last is the next one's first."""
    return (len(stream) - 1) // seq_len


@dataclass(frozen=True)
class TrainingBatches:
    sources: Sequence[OpenSource]
    seq_len: int
    sequences: int  # in the global batch
    seed: int
    mask_at: int | None
    planter: Planter | None = None

    def at(self, step: int, rank: int = 0, ranks: int = 1) -> Batch:
        """Returns one rank's rows of the global batch. Steps count from 0."""
        first, last = (
            step * self.sequences + n * self.sequences // ranks for n in (rank, rank + 1)
        )
        owners, numbers = deal(range(first, last), [source.weight for source in self.sources])
        windows = np.empty((last - first, self.seq_len + 1), np.int64)
        for index, source in enumerate(self.sources):
            rows = np.flatnonzero(owners == index)
            starts = self._window_ids(source, numbers[rows]) * self.seq_len
            for row, start in zip(rows.tolist(), starts.tolist(), strict=True):
                windows[row] = source.train.read_as_stored(start, start + self.seq_len + 1)
        if self.planter:
            self.planter.plant(windows, first)
        return to_batch(windows, self.mask_at)

    def _window_ids(self, source: OpenSource, numbers: Ids) -> Ids:
        key = f"{self.seed}/{source.name}" if len(self.sources) > 1 else str(self.seed)
        return permute_by_epoch(numbers, count_windows(source.train, self.seq_len), key)


def deal(samples: range, weights: Sequence[Fraction]) -> tuple[Ids, Ids]:
    """Returns each sample's source, and how many earlier samples that source has had.

    Each source in turn takes its share of what those before it left, rounded down. So the weights
    hold to within a few samples over any stretch, and no sample depends on an earlier one.
    """
    shares = [(w / sum(weights[n:])).as_integer_ratio() for n, w in enumerate(weights)]
    owners, numbers = [], []
    for left in samples:
        for owner, (numerator, denominator) in enumerate(shares):
            taken = left * numerator // denominator
            if (left + 1) * numerator // denominator > taken:
                owners.append(owner)
                numbers.append(taken)
                break
            left -= taken
    return np.array(owners, np.int64), np.array(numbers, np.int64)


def validation_batches(
    stream: TokenStream, seq_len: int, sequences: int, mask_at: int | None
) -> Iterator[Batch]:
    """Every token after the first is a target once. A short last window is a batch of its own."""
    windows = count_windows(stream, seq_len)
    for first in range(0, windows, sequences):
        starts = range(first * seq_len, min(first + sequences, windows) * seq_len, seq_len)
        yield to_batch(np.stack([stream.read(at, at + seq_len + 1) for at in starts]), mask_at)
    if windows * seq_len + 1 < len(stream):
        yield to_batch(stream.read(windows * seq_len, len(stream))[None], mask_at)
