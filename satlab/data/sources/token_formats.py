"""Where the ids lie in a token file: NumPy's, llm.c's, Megatron's, or one of bare ids."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from satlab.data.paths import stamp
from satlab.data.shards import Shard, token_dtype
from satlab.data.sources.opening import open_stored
from satlab.errors import SatlabError
from satlab.spec.config import Source

SAMPLE_BYTES = 2**16
NUMPY = b"\x93NUMPY"
LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the header's first number
LLM_C_HEADER_BYTES = 1024
# The mark, a version, the code of the type, and the numbers of sequences and documents.
MEGATRON, MEGATRON_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# Each pattern spans two ids or more, so that real ids hardly ever begin like it.
OTHER_KINDS = {
    rb"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write",
    rb"\x80[\x04\x05]\x95.{3}\0{5}|\x80\x02\x8a\nl\xfc": "a pickle",
    rb"\x1f\x8b\x08[\0\x08]|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "a compressed file",
    rb'.{3}\0{5}\{"': "a safetensors file",
    rb"PAR1|ARROW1|\x89HDF|GGUF": "a Parquet, Arrow, HDF5 or GGUF file",
    rb"MMIDIDX": "the index of a Megatron file",
}


def describe_shard(path: Path, options: Source, vocab_size: int) -> Shard:
    with open_stored(path) as file:
        start = file.read(SAMPLE_BYTES)
    if start.startswith(NUMPY):
        return _numpy_shard(path)
    if len(start) >= 12 and int.from_bytes(start[:4], "little") in LLM_C_DTYPES:
        mark, _, tokens = struct.unpack_from("<3i", start)
        return _counted(path, np.dtype(LLM_C_DTYPES[mark]), tokens, LLM_C_HEADER_BYTES, "header")
    if path.with_suffix(".idx").is_file() and (shard := _megatron_shard(path)):
        return shard
    dtype = np.dtype(options.dtype or token_dtype(vocab_size)).newbyteorder("<")
    _check_kind(path, start)
    _check_width(path, start, dtype)
    size = path.stat().st_size
    if size % dtype.itemsize or not size:
        hint = " If they are uint16, set data.dtype=uint16." if size % 4 == 2 else ""
        raise SatlabError(
            f"{path} is cut short: {size:,} bytes are no {dtype} ids. Copy it again.{hint}"
        )
    return Shard(file=str(path), tokens=size // dtype.itemsize, dtype=dtype.str, stamp=stamp(path))


def _check_kind(path: Path, start: bytes) -> None:
    for pattern, kind in OTHER_KINDS.items():
        if re.match(pattern, start, re.DOTALL):
            raise SatlabError(f"{path} is {kind}, and no token ids. Save those with numpy.save.")
    # Among real ids, some always have a byte that is a control character.
    if len(start) >= 128 and not re.search(rb"[\0-\x08\x0e-\x1f]", start):
        raise SatlabError(f"{path} holds text, and no token ids. For text, use data=files.")


def _check_width(path: Path, start: bytes, dtype: np.dtype[Any]) -> None:
    """Ids that are read too narrow have their empty upper half as every other one."""
    if (width := _true_width(start, dtype.itemsize)) != dtype.itemsize:
        name = "uint32" if width == 4 else "int64"
        raise SatlabError(
            f"{path} does not say how wide its ids are. As {dtype}, at least every other one is "
            f"near 0. Set data.dtype={name}."
        )


def _true_width(start: bytes, width: int) -> int:
    while width < 8:
        ids = np.frombuffer(start, f"<u{width}", len(start) // width)
        if len(ids) <= 32 or not ids[1::2].max() <= 3 < ids[::2].max():
            break
        width *= 2
    return width


def _counted(path: Path, dtype: np.dtype[Any], tokens: int, offset: int, by: str) -> Shard:
    size = path.stat().st_size
    if size != offset + tokens * dtype.itemsize:
        raise SatlabError(
            f"{path} is cut short or damaged: its {by} counts {tokens:,} tokens, and it "
            f"holds {max(0, size - offset) // dtype.itemsize:,}. Copy it again."
        )
    return Shard(file=str(path), tokens=tokens, offset=offset, dtype=dtype.str, stamp=stamp(path))


def _megatron_shard(path: Path) -> Shard | None:
    """None if the index beside the file is another program's."""
    index, size = path.with_suffix(".idx"), MEGATRON_HEADER.size
    with open_stored(index) as file:
        header = file.read(size)
    if not header.startswith(MEGATRON):
        return None
    _, _, code, sequences, _ = MEGATRON_HEADER.unpack(header.ljust(size, b"\xff"))
    if code not in MEGATRON_DTYPES or index.stat().st_size < size + 4 * sequences:
        raise SatlabError(
            f"{index} is cut short, or is not an index of whole numbers. Copy it again."
        )
    tokens = int(np.fromfile(index, "<i4", sequences, offset=size).sum(dtype=np.int64))
    return _counted(path, np.dtype(MEGATRON_DTYPES[code]), tokens, 0, "index")


def _numpy_shard(path: Path) -> Shard:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # A damaged header fails in Python's own parser, in many ways.
        raise SatlabError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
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
