"""Files of token ids that users already have: nanoGPT's, llm.c's and NumPy's."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from satlab.data.paths import (
    VALIDATION_WORDS,
    find_files,
    list_some,
    named_with,
    stamp,
    without,
)
from satlab.data.shards import Shard, token_dtype
from satlab.errors import SatlabError
from satlab.spec.config import Source

SUFFIXES = (".bin", ".npy")
LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the header's first number
LLM_C_HEADER_BYTES = 1024


class TokenFiles(NamedTuple):
    train: list[Path]
    val: list[Path]
    passed_over: list[Path]


def list_token_files(options: Source) -> TokenFiles:
    """Both programs mark their validation files by name, and that holds without `val_path`."""
    paths = _list(str(options.path), "data.path")
    named_val = named_with(VALIDATION_WORDS, paths)
    val = _list(options.val_path, "data.val_path") if options.val_path else named_val
    train = without(paths, named_with({"test", *VALIDATION_WORDS}, paths))
    if len(paths) == 1:
        train, val = paths, val if options.val_path else []
    if not (train := without(train, val)):
        raise SatlabError(
            f"data.path={options.path} has only validation and test files: {list_some(paths)}."
        )
    return TokenFiles(train, val, without(paths, [*train, *val]))


def _list(pattern: str, key: str) -> list[Path]:
    named, inside = find_files(pattern, key)
    paths = sorted(path for path in (*named, *inside) if path.suffix.lower() in SUFFIXES)
    if others := [path for path in named if path not in paths] or (inside if not paths else []):
        raise SatlabError(
            f"{key}={pattern}: token files end in .bin or .npy, unlike {list_some(others)}. "
            "For text, use data=files."
        )
    return paths


def describe_shard(path: Path, options: Source, vocab_size: int) -> Shard:
    """Where the ids lie in the file, and their type."""
    size = path.stat().st_size
    if path.suffix.lower() == ".npy":
        return _numpy_shard(path)
    header = np.fromfile(path, "<i4", count=LLM_C_HEADER_BYTES // 4)
    if len(header) >= 3 and header[0] in LLM_C_DTYPES:
        dtype, offset = np.dtype(LLM_C_DTYPES[header[0]]), LLM_C_HEADER_BYTES
        tokens = int(header[2])
        if size != offset + tokens * dtype.itemsize:
            raise SatlabError(
                f"{path} is cut short or damaged: its header counts {tokens:,} tokens, and it "
                f"holds {max(0, size - offset) // dtype.itemsize:,}. Copy it again."
            )
    else:
        dtype, offset = np.dtype(options.dtype or token_dtype(vocab_size)).newbyteorder("<"), 0
        if size % dtype.itemsize or not size:
            raise SatlabError(
                f"{path} is cut short: {size:,} bytes are no {dtype} ids. Copy it again."
            )
        halves, tokens = header.view("<u2"), size // dtype.itemsize
        if not options.dtype and dtype.itemsize == 2 and len(halves) > 32 and _are_wide(halves):
            raise SatlabError(
                f"{path} does not say how wide its ids are, and as uint16 every other one is "
                "near 0. Set data.dtype=uint32, or data.dtype=uint16 if that is right."
            )
    return Shard(file=str(path), tokens=tokens, offset=offset, dtype=dtype.str, stamp=stamp(path))


def _are_wide(halves: NDArray[np.uint16]) -> bool:
    return bool(halves[1::2].max() <= 3 < halves[::2].max())


def _numpy_shard(path: Path) -> Shard:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise SatlabError(
            f"{path} is cut short or is no NumPy file ({error}). Bare ids belong in a .bin file."
        ) from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous or not array.size:
        raise SatlabError(
            f"{path} holds {array.dtype} of shape {array.shape}. Save integers, in C order."
        )
    return Shard(
        file=str(path),
        tokens=array.size,
        offset=array.offset,
        dtype=array.dtype.str,
        stamp=stamp(path),
    )
