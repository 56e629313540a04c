"""Find copies of validation documents among token ids."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from satlab.data.shards import Span, TokenStream, token_dtype
from satlab.data.tokenizers.base import Tokenizer, Tokens

Positions = NDArray[np.int64]


def find_separator(stream: TokenStream, start: int, limit: int, separator: int) -> int:
    """The first at or after `start`; without one, `limit` or the stream's end."""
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
        """Those that follow a separator in `ids`, each with the separator after it.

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
    """Equal for equal documents and rarely for others, so that few need comparing."""
    first, middle = (ids[at].astype(np.int64) for at in (starts, starts + lengths // 2))
    return (lengths << 40) ^ (first << 20) ^ middle
