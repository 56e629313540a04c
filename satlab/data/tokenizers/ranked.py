"""Byte-level BPE from a ranked list of tokens, run by tiktoken."""

import base64
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import tiktoken

from satlab.data.tokenizers.base import Tokenizer, Tokens

SEPARATOR = "<|endoftext|>"
SINGLE_BYTES = tuple(bytes([value]) for value in range(256))
# A million spaces in a row overflow the stack of the pattern that splits text.
MAX_RUN_CHARS = 2**18


def cut_long_runs(text: str) -> list[str]:
    """Cut a text only where it has over `MAX_RUN_CHARS` of white space in a row."""
    step = MAX_RUN_CHARS
    cuts = [at for at in range(step, len(text), step) if text[at - step : at].isspace()]
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


class RankedTokenizer(Tokenizer):
    def __init__(
        self, pattern: str, tokens: Sequence[bytes], specials: Mapping[str, int] | None = None
    ) -> None:
        """`pattern` splits text into the pieces within which bytes merge. `tokens` are by id.

        Without `specials`, the separator follows the last token.
        """
        self.pattern, self.tokens = pattern, tuple(tokens)
        self.specials = dict(specials or {SEPARATOR: len(tokens)})
        self.separator = self.specials[SEPARATOR]
        self.vocab_size = max(self.specials.values()) + 1

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        tokens = [base64.b64decode(token) for token in stored["tokens"]]
        return cls(stored["pattern"], tokens, stored.get("specials"))

    def to_dict(self) -> dict[str, Any]:
        tokens = [base64.b64encode(token).decode() for token in self.tokens]
        stored = {"pattern": self.pattern, "tokens": tokens}
        if self.specials == {SEPARATOR: len(tokens)}:
            return stored
        return stored | {"specials": self.specials}

    @cached_property
    def encoding(self) -> tiktoken.Encoding:
        return tiktoken.Encoding(
            "satlab",
            pat_str=self.pattern,
            mergeable_ranks={token: rank for rank, token in enumerate(self.tokens)},
            special_tokens=self.specials,
        )

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        if self.tokens == SINGLE_BYTES:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return list(map(self._encode, texts))

    def _encode(self, text: str) -> Tokens:
        # To an array, because building a list of ids would hold the interpreter's lock.
        if len(text) <= MAX_RUN_CHARS:
            return self.encoding.encode_to_numpy(text, disallowed_special=())
        pieces = cut_long_runs(text)
        return np.concatenate(
            [self.encoding.encode_to_numpy(piece, disallowed_special=()) for piece in pieces]
        )

    def decode(self, ids: Tokens) -> str:
        spellings = {number: name.encode() for name, number in self.specials.items()}
        pieces = (
            self.tokens[n] if n < len(self.tokens) else spellings.get(n, b"") for n in ids.tolist()
        )
        return b"".join(pieces).decode(errors="replace")

    def _count_bytes(self) -> list[int]:
        return [*map(len, self.tokens), *[0] * (self.vocab_size - len(self.tokens))]
