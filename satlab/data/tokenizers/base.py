"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from satlab.files import digest

Tokens = NDArray[np.integer[Any]]


class Tokenizer(ABC):
    separator: int  # the id after each document
    vocab_size: int

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text's ids, without a separator. A special token's spelling stays text."""

    @abstractmethod
    def decode(self, ids: Tokens) -> str: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Returns all that it takes to run this tokenizer."""

    def start_tokens(self) -> tuple[int, ...]:
        """Returns the ids that its makers put before a text. satlab's training data has none."""
        return ()

    @abstractmethod
    def _count_bytes(self) -> list[int]: ...

    @cached_property
    def byte_lengths(self) -> NDArray[np.int64]:
        """How many bytes of text each id stands for; none for a special token."""
        return np.array(self._count_bytes(), dtype=np.int64)

    @cached_property
    def sha256(self) -> str:
        return digest(self.to_dict())
