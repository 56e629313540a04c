"""Turn tokens into text one at a time."""

from collections.abc import Sequence

import numpy as np

from satlab.data.tokenizers.base import Tokenizer

MAX_CHARACTER_BYTES = 4


class TextStream:
    """A token is decoded after those before it, since a decoder may drop a text's first space."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._shown = list(before)
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        """Returns the token's text, or none while the rest of a character's bytes may yet come."""
        self._waiting.append(token)
        is_open = self._pending().endswith("\N{REPLACEMENT CHARACTER}")
        return "" if is_open and len(self._waiting) < 4 * MAX_CHARACTER_BYTES else self.flush()

    def flush(self) -> str:
        text = self._pending()
        self._shown, self._waiting = self._waiting or self._shown, []
        return text

    def _pending(self) -> str:
        before, after = (
            self._tokenizer.decode(np.array(ids, np.int64))
            for ids in (self._shown, self._shown + self._waiting)
        )
        return after[len(before) :]
