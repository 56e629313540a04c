"""Cut stretches of held-out text out of documents, whatever white space either has."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from satlab.data.sources.text import flaw, tidy
from satlab.data.stretches import (
    PIECE_SIZE,
    SAMPLE_SIZE,
    SHORTEST_BYTES,
    HeldOutIndex,
    fixed_sample,
    merge,
    spans_between,
)

# Unicode's white space beyond ASCII, the space of no width, and the byte-order mark.
WIDE_SPACES = (
    "\x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000\u200b\ufeff"
)
WIDE_CODES = np.sort([int.from_bytes(space.encode()) for space in WIDE_SPACES])
WIDTHS_BY_FIRST_BYTE = {space.encode()[0]: len(space.encode()) for space in WIDE_SPACES}
CHANCE_BYTES = 16  # A stretch may run this far into the next document by chance.


def without_spaces(content: bytes) -> NDArray[np.uint8]:
    """Drop the white space and the control characters from UTF-8."""
    return np.frombuffer(content, np.uint8).compress(_is_visible(content))


def _is_visible(content: bytes) -> NDArray[np.bool]:
    values = np.frombuffer(content, np.uint8)
    is_visible = values > ord(" ")
    for first_byte, width in WIDTHS_BY_FIRST_BYTE.items():
        if first_byte in content:
            starts = np.flatnonzero(values == first_byte)
            codes = np.zeros(len(starts), np.int64)
            for offset in range(width):
                codes = codes << 8 | values[starts + offset]
            spaces = starts[WIDE_CODES.take(WIDE_CODES.searchsorted(codes), mode="clip") == codes]
            is_visible[spaces[:, None] + np.arange(width)] = False
    return is_visible


def sample_pieces(texts: Iterable[str]) -> list[NDArray[np.uint8]]:
    """Sample enough of a source's text to show its boilerplate."""
    pieces = [(text, start) for text in texts for start in range(0, len(text), PIECE_SIZE)]
    size = sum(min(PIECE_SIZE, len(text) - start) for text, start in pieces)
    chosen = fixed_sample(pieces, len(pieces) * SAMPLE_SIZE // max(1, size))
    # Copies of one document would make all of it look like boilerplate.
    distinct = dict.fromkeys(text[start : start + PIECE_SIZE] for text, start in chosen)
    return [without_spaces(piece.encode()) for piece in distinct]


class Excision:
    def __init__(self, held_out: Sequence[str], samples: Iterable[Iterable[str]]) -> None:
        """Each of `samples` holds documents of one source, which show its boilerplate."""
        documents = [without_spaces(text.encode()) for text in held_out]
        self.index = HeldOutIndex(documents, SHORTEST_BYTES, map(sample_pieces, samples))

    def cut(
        self, contents: Sequence[bytes], before: bytes = b"", after: bytes = b""
    ) -> dict[int, list[str]]:
        """Returns what is left of each document that has a stretch, by the document's number.

        A stretch may run through many documents, and into the text `before` and `after` them.
        """
        joined = b"".join([before, *contents, after])
        matches = self.index.find(without_spaces(joined))
        if not matches:
            return {}
        visible = np.flatnonzero(_is_visible(joined))
        offsets = list(accumulate(map(len, [before, *contents])))
        edges = visible.searchsorted(offsets).tolist()
        gaps: dict[int, list[tuple[int, int]]] = {}
        for start, stop in merge(match[:2] for match in matches):
            first = max(0, bisect_right(edges, start) - 1)
            for number in range(first, min(len(contents), bisect_right(edges, stop))):
                own_start, own_stop = max(start, edges[number]), min(stop, edges[number + 1])
                length = edges[number + 1] - edges[number]
                if length and own_stop - own_start >= min(length, CHANCE_BYTES):
                    gap = visible[[own_start, own_stop - 1]] - offsets[number]
                    gaps.setdefault(number, []).append((int(gap[0]), int(gap[1]) + 1))
        return {number: _around(contents[number], own) for number, own in gaps.items()}


def _around(content: bytes, gaps: Sequence[tuple[int, int]]) -> list[str]:
    """Returns the texts between the gaps. A character that a gap holds in part goes with it."""
    pieces = (content[start:stop] for start, stop in spans_between((0, len(content)), gaps))
    texts = (piece.decode(errors="ignore") for piece in pieces if len(without_spaces(piece)))
    return [tidy(text) for text in texts if not flaw(text)]
