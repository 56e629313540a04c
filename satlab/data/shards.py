"""One long sequence of token ids, stored in flat files and read at any position."""

import errno
import hashlib
import os
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from satlab.data.paths import Stamp, stamp
from satlab.data.tokenizers.base import Tokens
from satlab.errors import SatlabError

MAX_VERIFIED_TOKENS = 2**27  # beyond this, reading it all would make opening slow
MAX_OPEN_FILES = 64

Span = tuple[int, int]


class Shard(BaseModel):
    file: str  # in the corpus's folder, or the absolute path of a user's
    tokens: int
    dtype: str
    offset: int = 0  # in bytes
    stamp: Stamp | None = None  # of a user's file


class Split(BaseModel):
    shards: list[Shard]
    spans: list[Span] | None = None  # the stretches of the joined shards in use, if not all
    sha256: str  # of the ids, however they are cut into shards


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def remedy_for(folder: Path) -> str:
    return f"Delete {folder}, and the data will be prepared again."


class _Piece(NamedTuple):
    """Tokens that lie together in one file."""

    path: Path
    dtype: np.dtype[Any]
    offset: int  # in bytes
    tokens: int


class _OpenFile:
    """The file closes once nothing refers to it, so a cache can drop it while a thread reads."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class TokenStream:
    """Reads with `pread`. A memory map would count every page it touched as the job's memory."""

    def __init__(self, folder: Path, split: Split, vocab_size: int) -> None:
        self._folder, self._split, self._vocab_size = folder, split, vocab_size
        self._open = lru_cache(MAX_OPEN_FILES)(_OpenFile)
        self._pieces = list(_pieces(folder, split))
        self._starts = [0, *accumulate(piece.tokens for piece in self._pieces)]
        self._remedy = remedy_for(folder)

    def __len__(self) -> int:
        return self._starts[-1]

    def verify(self) -> None:
        """Check that the files are those that were prepared."""
        for shard in self._split.shards:
            path, size = self._folder / shard.file, shard.tokens * np.dtype(shard.dtype).itemsize
            if not path.is_file() or path.stat().st_size < shard.offset + size:
                raise SatlabError(f"{path} is missing or cut short. {self._remedy}")
            if shard.stamp and shard.stamp != stamp(path):
                raise SatlabError(f"{path} has changed since it was read. Run the command again.")
        is_users = any(shard.stamp for shard in self._split.shards)
        if len(self) <= MAX_VERIFIED_TOKENS and not is_users:
            checksum = hashlib.sha256()
            for start in range(0, len(self), 2**22):
                checksum.update(self.read_as_stored(start, start + 2**22).data)
            if checksum.hexdigest() != self._split.sha256:
                raise SatlabError(
                    f"The tokens in {self._folder} have changed since they were written. "
                    f"{self._remedy}"
                )

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        """The ids from `start` up to `stop`, or up to the end if that comes first."""
        return self.read_as_stored(start, stop).astype(np.int64)

    def read_as_stored(self, start: int, stop: int) -> Tokens:
        """Read tokens as `read` does, in the type of prepared shards."""
        arrays = [self._read_piece(piece) for piece in self._within(start, stop)]
        dtype = token_dtype(self._vocab_size)
        if len(arrays) == 1:
            return arrays[0].astype(dtype, copy=False)
        return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype, casting="unsafe")

    def is_unwritten(self, start: int, stop: int) -> bool:
        """Whether that range is a hole in a sparse file, which reads as zeros."""
        for piece in self._within(start, stop):
            file, end = self._open(piece.path), piece.offset + piece.tokens * piece.dtype.itemsize
            try:
                if os.lseek(file.descriptor, piece.offset, os.SEEK_DATA) < end:
                    return False
            except OSError as error:
                if error.errno != errno.ENXIO:  # which says that only a hole follows
                    return False
        return True

    def _within(self, start: int, stop: int) -> Iterator[_Piece]:
        for index, skipped, tokens in _overlaps(self._starts, start, min(stop, len(self))):
            path, dtype, offset, _ = self._pieces[index]
            yield _Piece(path, dtype, offset + skipped * dtype.itemsize, tokens)

    def _read_piece(self, piece: _Piece) -> Tokens:
        file, size = self._open(piece.path), piece.tokens * piece.dtype.itemsize
        content = os.pread(file.descriptor, size, piece.offset)
        if len(content) < size:
            raise SatlabError(f"{piece.path} was cut short while in use. Restore it.")
        ids = np.frombuffer(content, piece.dtype)
        if ids.max() >= self._vocab_size or (piece.dtype.kind == "i" and ids.min() < 0):
            ours = piece.path.parent == self._folder
            raise SatlabError(
                f"Token id {ids.max() if ids.min() >= 0 else ids.min()} in {piece.path} is beyond "
                f"the vocabulary of {self._vocab_size}. "
                + (self._remedy if ours else "Check tokenizer and data.dtype against its maker's.")
            )
        return ids


def _pieces(folder: Path, split: Split) -> Iterator[_Piece]:
    starts = [0, *accumulate(shard.tokens for shard in split.shards)]
    files = [(folder / shard.file, np.dtype(shard.dtype), shard.offset) for shard in split.shards]
    for start, stop in [(0, starts[-1])] if split.spans is None else split.spans:
        for index, skipped, tokens in _overlaps(starts, start, stop):
            path, dtype, offset = files[index]
            yield _Piece(path, dtype, offset + skipped * dtype.itemsize, tokens)


def _overlaps(starts: list[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For each interval of `starts` that the range touches, yield its index, offset and length."""
    while start < stop:
        index = bisect_right(starts, start) - 1
        tokens = min(stop, starts[index + 1]) - start
        yield index, start - starts[index], tokens
        start += tokens
