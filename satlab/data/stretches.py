"""Find long stretches of held-out text in other text, where both are arrays of bytes or of ids.

A window is a quarter of the shortest stretch. The index holds the hashes of the held-out text's
windows, and the other text is probed so often that every stretch holds a probe. Each hit is then
compared element by element. Of bytes, only every third window is indexed, to save memory. They are
probed three times as often, at a stride that three does not divide, so one probe meets the index.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from satlab.data.shards import Span
from satlab.data.shuffle import permute
from satlab.data.tokenizers.base import Tokens

SHORTEST_BYTES = 200  # without white space; about 45 English words
MAX_PLACES = 4  # at which a window that the held-out text repeats is compared
MAX_CHECKED_WINDOWS = 1024  # of one match
CHUNK_WINDOWS = 2**18
# Boilerplate is known by how often it stands in a sample of the training text.
SAMPLE_SIZE, PIECE_SIZE = 2**22, 2**15
MIN_REPEATS, MANY_REPEATS = 8, 64
MAX_LONE_BOILERPLATE = 20  # in shortest stretches, where the held-out text has it only once
MOST, NEARLY_ALL = 0.5, 0.9  # of a held-out document, or of them all

# They are odd and fixed, so that the same text is found on every machine.
FACTORS = np.frombuffer(hashlib.shake_128(b"stretches").digest(2**12), "<u8") | np.uint64(1)
HALF = np.uint64(32)

Hashes = NDArray[np.uint64]
Piece = TypeVar("Piece")


class Match(NamedTuple):
    start: int
    stop: int
    held_start: int  # where the held-out text has it


class RepeatedWindows(NamedTuple):
    """The hashes of the held-out windows that a sample of training text repeats."""

    common: Hashes
    widespread: Hashes  # These stand in very many documents, or in most of a small sample's.


class HeldOutIndex:
    def __init__(
        self, documents: Sequence[Tokens], shortest: int, samples: Iterable[Sequence[Tokens]]
    ) -> None:
        """Each of `samples` holds pieces of one source's training text.

        The documents are joined, so that short ones are found where they follow each other.
        """
        self._held = np.concatenate(documents)
        self._shortest, self.window = shortest, 8 * (shortest // 32)
        self._longest_lone = MAX_LONE_BOILERPLATE * shortest
        self._index_stride = 3 if self._held.itemsize == 1 else 1
        self._stride = (shortest - self.window + 1) // self._index_stride
        if math.gcd(self._stride, self._index_stride) > 1:
            self._stride -= 1
        self._is_common = np.zeros(max(0, len(self._held) - self.window + 1), bool)
        self._build()
        repeated = [self._repeated_windows(pieces) for pieces in samples]
        if any(len(windows.common) for windows in repeated):
            common, widespread = map(np.concatenate, zip(*repeated, strict=True))
            self._mark_boilerplate(np.unique(common), widespread, documents)
            self._build()

    def find(self, text: Tokens) -> list[Match]:
        """The stretches of `text` that are held out, in order. They may overlap."""
        return sorted(filter(self._is_leak, self._matches(text, MAX_PLACES, self._shortest)))

    @property
    def boilerplate_share(self) -> float:
        """The share of the held-out text that is long enough to be found, but is boilerplate."""
        lengths = np.diff(true_runs(self._is_common)) + self.window - 1
        return float(lengths[lengths >= self._shortest].sum() / max(1, len(self._held)))

    def _hash(self, text: Tokens, stride: int) -> Hashes:
        count = max(0, (len(text) - self.window) // stride + 1)
        words = self.window * text.itemsize // 8
        windows = np.ndarray((count, words), "<u8", text.data, 0, (stride * text.itemsize, 8))
        hashes: Hashes = windows @ FACTORS[:words]
        return hashes

    def _held_hashes(self, stride: int) -> Iterator[tuple[NDArray[np.int64], Hashes]]:
        """The places and hashes of the held-out windows, a chunk at a time to save memory."""
        size = CHUNK_WINDOWS * stride
        for start in range(0, len(self._is_common), size):
            hashes = self._hash(self._held[start : start + size + self.window - 1], stride)
            yield start + stride * np.arange(len(hashes)), hashes

    def _build(self) -> None:
        """An entry is the upper half of a window's hash, and then the window's number."""
        entries = np.empty(len(self._is_common) // self._index_stride + 1, np.uint64)
        bits = min(27, len(entries).bit_length() + (5 if len(entries) < 2**19 else 3))
        # Most probes end at this table, which is quicker than a search of the entries.
        self._may_hold, self._shift = np.zeros(2**bits, bool), np.uint64(64 - bits)
        used = 0
        for places, hashes in self._held_hashes(self._index_stride):
            # A window that is half boilerplate would be hit by chance in most documents.
            halves = (places - self.window // 2, places, places + self.window // 2)
            is_own = ~np.any([self._is_common.take(at, mode="clip") for at in halves], axis=0)
            hashes = hashes[is_own]
            numbers = (places[is_own] // self._index_stride).astype(np.uint64)
            entries[used : used + len(hashes)] = hashes >> HALF << HALF | numbers
            self._may_hold[(hashes >> self._shift).view(np.int64)] = True
            used += len(hashes)
        self._entries = entries[:used]
        self._entries.sort()

    def _matches(self, text: Tokens, places: int, shortest: int) -> Iterator[Match]:
        hashes = self._hash(text, self._stride)
        probes = np.flatnonzero(self._may_hold.take((hashes >> self._shift).view(np.int64)))
        keys = hashes[probes] >> HALF
        order, firsts = keys.argsort(), np.empty(len(keys), np.int64)
        # In order, the searches pass through the same entries, which the CPU has cached.
        firsts[order] = self._entries.searchsorted(keys[order] << HALF)
        is_hit = self._entries.take(firsts, mode="clip") >> HALF == keys
        reached = 0
        for probe, first in zip(probes[is_hit].tolist(), firsts[is_hit].tolist(), strict=True):
            start = probe * self._stride
            if start + self.window <= reached:
                continue
            entries = self._entries[first : first + places].tolist()
            for entry in entries:
                if entry >> 32 != entries[0] >> 32:
                    break
                match = self._extend(text, start, self._index_stride * (entry % 2**32))
                if match.stop - match.start >= shortest:
                    reached = max(reached, match.stop)
                    yield match

    def _extend(self, text: Tokens, start: int, held_start: int) -> Match:
        before = _common_start(text[:start][::-1], self._held[:held_start][::-1])
        after = _common_start(text[start:], self._held[held_start:])
        return Match(start - before, start + after, held_start - before)

    def _is_leak(self, match: Match) -> bool:
        """Boilerplate adds nothing to a match's length, and nor does a repeat, as in a ruler."""
        held = self._held[match.held_start : match.held_start + match.stop - match.start]
        needed = self._shortest - self.window + 1
        is_common = self._is_common[match.held_start :][: len(held) - self.window + 1]
        own = np.flatnonzero(~is_common)
        if len(own) < needed:
            return False
        checked = own[:: max(1, len(own) // MAX_CHECKED_WINDOWS)].tolist()
        return len({held[at : at + self.window].tobytes() for at in checked}) >= needed

    def _repeated_windows(self, pieces: Sequence[Tokens]) -> RepeatedWindows:
        shared = [np.empty(0, np.uint64)]
        for piece in pieces:
            spans = merge(match[:2] for match in self._matches(piece, 1, self.window))
            shared += [self._hash(piece[start:stop], 1) for start, stop in spans]
        hashes, counts = np.unique(np.concatenate(shared), return_counts=True)
        # The more pieces there are, the more copies of a passage they may hold by chance.
        is_common = counts >= max(MIN_REPEATS, math.sqrt(len(pieces)) / 2)
        # A long piece counts as several documents.
        documents = max(len(pieces), sum(map(len, pieces)) / self._longest_lone)
        is_widespread = is_common & (counts >= min(MANY_REPEATS, MOST * documents))
        return RepeatedWindows(hashes[is_common], hashes[is_widespread])

    def _mark_boilerplate(
        self, common: Hashes, widespread: Hashes, documents: Sequence[Tokens]
    ) -> None:
        """Mark the common windows, but for those that are the held-out text's own content."""
        lengths = np.array([len(document) for document in documents])
        edges = np.cumsum([0, *lengths])

        def by_window(by_document: NDArray[np.bool]) -> NDArray[np.bool]:
            return np.repeat(by_document, lengths)[: len(self._is_common)]

        is_original = by_window(_is_first_copy(documents))
        kinds = np.empty(len(self._is_common), np.int32)
        repeats = np.zeros(len(common), np.int64)
        for places, hashes in self._held_hashes(1):
            found = np.minimum(common.searchsorted(hashes), len(common) - 1)
            is_common = common[found] == hashes
            kinds[places], self._is_common[places] = found, is_common
            repeats += np.bincount(found[is_common & is_original[places]], minlength=len(common))

        # Overlapping chunks repeat everything, in the held-out text as in training.
        own_windows = np.count_nonzero(is_original & ~self._is_common)
        if len(common) > max(self._longest_lone, NEARLY_ALL * (len(common) + own_windows)):
            self._is_common[:] = False
            return
        starts, stops = true_runs(self._is_common).T
        shares = _shares_covered(starts, stops + self.window - 1, edges)
        # A long passage, or nearly a whole document, is boilerplate only if other held-out text
        # has it too. Most of a document is boilerplate only if it is widespread.
        must_repeat = by_window(shares > NEARLY_ALL)
        is_long = stops - starts > self._longest_lone
        for start, stop in zip(starts[is_long], stops[is_long], strict=True):
            must_repeat[start:stop] = True
        self._is_common &= ~must_repeat | (repeats > 1)[kinds]
        self._is_common &= by_window(shares <= MOST) | np.isin(common, widespread)[kinds]


def _is_first_copy(documents: Sequence[Tokens]) -> NDArray[np.bool]:
    firsts: dict[bytes, int] = {}
    for number, document in enumerate(documents):
        firsts.setdefault(hashlib.sha256(document.data).digest(), number)
    return np.isin(np.arange(len(documents)), list(firsts.values()))


def _shares_covered(
    starts: NDArray[np.int64], stops: NDArray[np.int64], edges: NDArray[np.int64]
) -> NDArray[np.float64]:
    """The share of each document, from one edge to the next, that lies in any of the spans."""
    covered = np.zeros(edges[-1], bool)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        covered[start:stop] = True
    counts = [np.count_nonzero(covered[start:stop]) for start, stop in pairwise(edges.tolist())]
    return np.array(counts) / np.maximum(1, np.diff(edges))


def fixed_sample(pieces: Sequence[Piece], count: int) -> list[Piece]:
    """Choose `count` of the pieces in a way that looks random, and is always the same."""
    if len(pieces) <= count:
        return list(pieces)
    return [pieces[number] for number in permute(np.arange(count), len(pieces), "sample").tolist()]


def merge(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged


def spans_between(span: Span, gaps: Iterable[Span]) -> list[Span]:
    """The parts of the span that the gaps leave. Each gap must overlap it."""
    edges = [span[0], *(edge for gap in merge(gaps) for edge in gap), span[1]]
    return [
        (start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop
    ]


def true_runs(flags: NDArray[np.bool]) -> NDArray[np.int64]:
    """The start and stop of each run of true values, as a row."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _common_start(first: Tokens, second: Tokens) -> int:
    done, step, length = 0, 256, min(len(first), len(second))
    while done < length:
        stop = min(done + step, length)
        differs = first[done:stop] != second[done:stop]
        if differs[at := int(differs.argmax())]:
            return done + at
        done, step = stop, 4 * step
    return length
