"""Write token ids to shards of a fixed size, so that where a job was killed leaves no trace."""

import hashlib
import os
from pathlib import Path

from satlab.data.shards import Shard, Split, token_dtype
from satlab.data.tokenizers.base import Tokens

SHARD_TOKENS = 2**27


class ShardWriter:
    def __init__(self, folder: Path, name: str, vocab_size: int) -> None:
        self._folder, self._name, self._dtype = folder, name, token_dtype(vocab_size)
        self._checksum = hashlib.sha256()
        self.tokens = self._synced = 0

    def _path(self, index: int) -> Path:
        return self._folder / f"{self._name}-{index:05d}.bin"

    def rewind(self, tokens: int, sha256: str) -> bool:
        """Keep that many ids of an earlier attempt if they are intact, and otherwise none."""
        checksum, left = hashlib.sha256(), tokens * self._dtype.itemsize
        for path in sorted(self._folder.glob(f"{self._name}-{'[0-9]' * 5}.bin")):
            if not left:
                path.unlink()
                continue
            size = min(left, path.stat().st_size)
            os.truncate(path, size)
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: checksum)
            left -= size
        if tokens and checksum.hexdigest() != sha256:
            self.rewind(0, "")
            return False
        self._checksum, self.tokens, self._synced = checksum, tokens, tokens
        return True

    def write(self, ids: Tokens) -> None:
        ids = ids.astype(self._dtype, copy=False)
        self._checksum.update(ids.data)
        while len(ids):
            index, used = divmod(self.tokens, SHARD_TOKENS)
            fitting, ids = ids[: SHARD_TOKENS - used], ids[SHARD_TOKENS - used :]
            with self._path(index).open("ab" if used else "wb") as file:
                file.write(fitting.data)
            self.tokens += len(fitting)

    def sync(self) -> Split:
        """Flush the shards to the disk, and describe them."""
        starts = range(0, self.tokens, SHARD_TOKENS)
        for index in range(self._synced // SHARD_TOKENS, len(starts)):
            with self._path(index).open("ab") as file:
                os.fsync(file.fileno())
        self._synced = self.tokens
        shards = [
            Shard(
                file=self._path(index).name,
                tokens=min(SHARD_TOKENS, self.tokens - start),
                dtype=self._dtype.str,
            )
            for index, start in enumerate(starts)
        ]
        return Split(shards=shards, sha256=self._checksum.hexdigest())
