"""Find held-out documents, and stretches of them, among token ids."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from satlab.data.shards import Span, TokenStream, token_dtype
from satlab.data.stretches import (
    SAMPLE_SIZE,
    SHORTEST_BYTES,
    HeldOutIndex,
    fixed_sample,
    merge,
    spans_between,
)
from satlab.data.tokenizers.base import Tokenizer, Tokens

SHORTEST_TOKENS = 64
SPACED_BYTES = 1.2 * SHORTEST_BYTES  # Ids spell the white space too.
PIECE_TOKENS = 2**13
MAX_REREAD_TOKENS = 2**22

Positions = NDArray[np.int64]


def index_tokens(
    documents: Sequence[Tokens], tokenizer: Tokenizer, samples: Iterable[Sequence[Tokens]]
) -> HeldOutIndex:
    """Ids are compared as they are, since decoding would take many times as long as reading."""
    dtype = token_dtype(tokenizer.vocab_size)
    separator = np.array([tokenizer.separator], dtype)
    ended = [np.concatenate([ids.astype(dtype, copy=False), separator]) for ids in documents]
    text_bytes = sum(int(tokenizer.byte_lengths[ids].sum()) for ids in documents)
    tokens_per_byte = min(1, sum(map(len, documents)) / max(1, text_bytes))
    shortest = max(SHORTEST_TOKENS, round(SPACED_BYTES * tokens_per_byte))
    return HeldOutIndex(ended or [separator], shortest, samples)


def sample_tokens(stream: TokenStream, stop: int) -> list[Tokens]:
    """Sample enough of the ids before `stop` to show their boilerplate."""
    starts = fixed_sample(range(0, stop, PIECE_TOKENS), SAMPLE_SIZE // 4 // PIECE_TOKENS)
    return [stream.read_as_stored(start, min(start + PIECE_TOKENS, stop)) for start in starts]


def beyond_copies(
    found: Iterable[Span],
    copies: Sequence[Span],
    stream: TokenStream,
    index: HeldOutIndex,
    separator: int,
) -> list[Span]:
    """Returns the found stretches without the whole copies, which are left out anyway."""
    gaps = []
    for stretch in merge(found):
        first = bisect_right(copies, stretch[0], key=lambda copy: copy[1])
        inside = copies[first : bisect_left(copies, stretch[1], key=lambda copy: copy[0])]
        for start, stop in spans_between(stretch, inside):
            ids = stream.read_as_stored(start, min(stop, start + MAX_REREAD_TOKENS))
            if inside and len(ids) == stop - start and not index.find(ids):
                continue  # The match ran on beyond a copy by chance.
            ends = np.flatnonzero(ids == separator)
            if len(ends) and start and stream.read_as_stored(start - 1, start)[0] != separator:
                # One separator stays, to end the document that the stretch began in.
                kept = start + int(ends[0])
                gaps += spans_between((start, stop), [(kept, kept + 1)])
            else:
                gaps.append((start, stop))
    return gaps


def find_separator(stream: TokenStream, start: int, limit: int, separator: int) -> int:
    """Find the first separator from `start` on. Without one, return `limit` or the end."""
    limit, step = min(limit, len(stream)), 2**12
    while start < limit:
        ids = stream.read_as_stored(start, min(start + step, limit))
        if len(found := np.flatnonzero(ids == separator)):
            return start + int(found[0])
        start, step = start + len(ids), 2 * step
    return limit


class KnownDocuments:
    def __init__(self, documents: Sequence[Tokens], tokenizer: Tokenizer) -> None:
        dtype, self._separator = token_dtype(tokenizer.vocab_size), tokenizer.separator
        documents = [ids for ids in documents if len(ids)]
        self._contents = {ids.astype(dtype).tobytes() for ids in documents}
        lengths = np.array([len(ids) for ids in documents], np.int64)
        joined = np.concatenate([np.empty(0, dtype), *documents])
        self._longest = int(lengths.max(initial=0))
        self._signatures = _signatures(joined, lengths.cumsum() - lengths, lengths)

    def find_copies(
        self, stream: TokenStream, offset: int, ids: Tokens, separators: Positions
    ) -> list[Span]:
        """Find the known documents that follow a separator in `ids`, each with its own separator.

        `ids` are the stream's from `offset`. The last document may run on beyond them.
        """
        starts = np.concatenate([[0] if offset == 0 else [], separators + 1]).astype(np.int64)
        if not len(starts):
            return []
        last, lengths = offset + int(starts[-1]), np.diff(starts) - 1
        starts, lengths = starts[:-1][lengths > 0], lengths[lengths > 0]
        alike = np.isin(_signatures(ids, starts, lengths), self._signatures)
        copies = [
            (offset + start, offset + start + length + 1)
            for start, length in zip(starts[alike].tolist(), lengths[alike].tolist(), strict=True)
            if ids[start : start + length].tobytes() in self._contents
        ]
        end = find_separator(stream, last, last + self._longest + 1, self._separator)
        if stream.read_as_stored(last, end).tobytes() in self._contents:
            copies.append((last, end + 1))
        return copies


def _signatures(ids: Tokens, starts: Positions, lengths: Positions) -> Positions:
    """Signatures are equal for equal documents and rarely for others, so few need comparing."""
    first, middle = (ids[at].astype(np.int64) for at in (starts, starts + lengths // 2))
    return (lengths << 40) ^ (first << 20) ^ middle
