"""The bytes of a data file, on disk or on the Hub, and compressed or not."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

from satlab.data.hub import HubFile
from satlab.errors import SatlabError

COMPRESSIONS = {
    ".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd",
    ".bz2": "bz2", ".lz4": "lz4", ".xz": "xz",
}  # fmt: skip
LFS_POINTER = b"version https://git-lfs"

Location = Path | str  # a file on disk, or its hf:// address


def compression_of(path: Location) -> str | None:
    return COMPRESSIONS.get(PurePath(path).suffix.lower())


def open_stored(path: Location, reads_ahead: bool = True) -> Any:
    """Open the file without decompressing it."""
    if isinstance(path, str):
        return HubFile(path, reads_ahead)
    file = path.open("rb")
    if file.peek().startswith(LFS_POINTER):
        file.close()
        raise SatlabError(f"{path} is only a Git LFS pointer. Fetch its content: git lfs pull")
    return file


def open_stream(path: Location) -> Any:
    import pyarrow

    if compression_of(path) == "xz":  # which Arrow lacks
        return pyarrow.input_stream(lzma.LZMAFile(open_stored(path)), None)
    return pyarrow.input_stream(open_stored(path), compression_of(path))


def open_bytes(path: Location) -> IO[bytes]:
    return io.BufferedReader(open_stream(path), 2**18)


@contextmanager
def damage_explained(where: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:  # The decompressors' have no number.
            raise
        if "too much memory" in str(error):
            raise SatlabError(
                f"{where} was compressed with a long window. Unpack it: zstd -d --long=31"
            ) from None
        raise SatlabError(f"{where} is damaged or cut short ({error}). Copy it again.") from None
