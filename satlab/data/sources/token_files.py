"""Find a user's files of token ids, the split of each, and where in it the ids lie."""

import json
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from satlab.data.paths import by_split, find_files, list_some, stamp, without
from satlab.data.shards import Shard, token_dtype
from satlab.data.sources.opening import open_stored
from satlab.errors import SatlabError
from satlab.spec.config import Source

SUFFIXES = (".bin", ".npy")
SAMPLE_BYTES = 2**16
NUMPY = b"\x93NUMPY"
LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the header's first number
LLM_C_HEADER_BYTES = 1024
# The mark, a version, the code of the type, and the numbers of sequences and documents.
MEGATRON, MEGATRON_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The mark, a version, the code of the type as in Megatron, and the number of tokens.
PACKED, PACKED_HEADER = b"LITPKDS", struct.Struct("<7sQBQ")
HEADER_SIZES = (*range(4, 68, 4), 128, 256, 512, 1024, 4096)  # that an unknown header may have
# A word of six letters, or of four before a version. Either spans three ids, of which about one in
# a hundred looks like two such letters.
HEADER_NAME = rb"[A-Z]{6}|[A-Za-z][a-z]{5}|([A-Z]{4}|[A-Za-z][a-z]{3})[\x01-\x09]\0"
SAVE_AS_NUMPY = "Save the ids alone with numpy.save."
# Each pattern spans two ids or more, so that real ids hardly ever begin like it.
OTHER_KINDS = {
    rb"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write",
    rb"\x80[\x04\x05]\x95.{3}\0{5}|\x80\x02\x8a\nl\xfc": "a pickle",
    rb"\x1f\x8b\x08[\0\x08]|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "a compressed file",
    rb'.{3}\0{5}\{"': "a safetensors file",
    rb"PAR1|ARROW1|\x89HDF|GGUF": "a Parquet, Arrow, HDF5 or GGUF file",
    rb"MMIDIDX|TNTIDX": "the index of a Megatron or fairseq file",
}


class TokenFiles(NamedTuple):
    train: list[Path]
    val: list[Path]
    passed_over: list[Path]
    notes: list[str]


def list_token_files(options: Source) -> TokenFiles:
    """The makers of token files mark the splits by name, so names count without `val_path`."""
    paths, notes = _list(str(options.path), "data.path")
    splits = by_split(paths)
    val, test = splits["val"], splits["test"]
    if len(paths) == 1:
        val, test = [], []
    train = without(paths, [*val, *test])
    if options.val_path:
        val, _ = _list(options.val_path, "data.val_path")
    if not (train := without(train, val)):
        raise SatlabError(
            f"data.path={options.path} has only validation and test files: {list_some(paths)}."
        )
    return TokenFiles(train, val, without(paths, [*train, *val]), notes)


def _list(pattern: str, key: str) -> tuple[list[Path], list[str]]:
    if not Path(pattern).exists() and Path(f"{pattern}.bin").exists():  # as Megatron names a pair
        pattern += ".bin"
    named, inside, notes = find_files(pattern, key)
    named = [path.with_suffix(".bin") if _is_index(path) else path for path in named]
    paths = sorted({path for path in (*named, *inside) if path.suffix.lower() in SUFFIXES})
    if others := [path for path in named if path not in paths] or (inside if not paths else []):
        is_packed = any(path.with_suffix("").suffix.lower() in SUFFIXES for path in others)
        raise SatlabError(
            f"{key}={pattern}: token files end in .bin or .npy, unlike {list_some(others)}. "
            + ("Unpack them first." if is_packed else "For text, use data=files.")
        )
    return paths, notes


def _is_index(path: Path) -> bool:
    return path.suffix == ".idx" and path.with_suffix(".bin").exists()


def describe_shard(path: Path, options: Source, vocab_size: int) -> Shard:
    """Locate the ids, which follow their maker's header or are alone in the file."""
    with open_stored(path) as file:
        start = file.read(SAMPLE_BYTES)
    if start.startswith(NUMPY):
        return _numpy_shard(path)
    if len(start) >= 12 and int.from_bytes(start[:4], "little") in LLM_C_DTYPES:
        mark, _, tokens = struct.unpack_from("<3i", start)
        return _counted(path, np.dtype(LLM_C_DTYPES[mark]), tokens, LLM_C_HEADER_BYTES, "header")
    if start.startswith(PACKED):
        return _packed_shard(path, start)
    if offset := _litdata_header_size(start):
        return _litdata_shard(path, offset)
    if path.with_suffix(".idx").is_file() and (shard := _megatron_shard(path)):
        return shard
    dtype = np.dtype(options.dtype or token_dtype(vocab_size)).newbyteorder("<")
    _check_kind(path, start)
    _check_width(path, start, dtype)
    size = path.stat().st_size
    if _has_header(start, size, dtype):
        raise SatlabError(
            f"{path} begins with a header of a kind that satlab does not know "
            f"({start[:12]!r}). {SAVE_AS_NUMPY}"
        )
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


def _has_header(start: bytes, size: int, dtype: np.dtype[Any]) -> bool:
    """Headers begin with a name or with a date, or they count what follows them."""
    fields = np.frombuffer(start, "<u4", min(16, len(start) // 4)).tolist()
    if re.match(HEADER_NAME, start):
        return True
    if len(fields) == 16 and 20200101 <= fields[0] <= 20391231 and not any(fields[12:]):
        return True
    # A wider id may equal such a count by chance. A large count is refused as no id at all.
    return dtype.itemsize == 2 and any(
        field in (size - header, (size - header) / 2)
        for header in HEADER_SIZES
        for field in fields[: header // 4]
        if size > 2 * header
    )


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


def _packed_shard(path: Path, start: bytes) -> Shard:
    """Read a chunk of lit-llama or TinyLlama. A corpus's last is filled up with separators."""
    size = PACKED_HEADER.size
    _, version, code, tokens = PACKED_HEADER.unpack(start[:size].ljust(size, b"\xff"))
    if version != 1 or code not in MEGATRON_DTYPES or not tokens:
        raise SatlabError(f"{path} has a LITPKDS header that satlab cannot read. {SAVE_AS_NUMPY}")
    shard = _counted(path, np.dtype(MEGATRON_DTYPES[code]), tokens, size, "header")
    ids = np.memmap(path, shard.dtype, "r", size)
    if tokens > 1 and ids[-1] == ids[-2]:
        differs = ids[::-1] != ids[-1]
        shard.tokens = tokens - int(differs.argmax()) + 1 if differs.any() else 1
    return shard


def _litdata_header_size(start: bytes) -> int | None:
    """A chunk begins with the number of its items and their offsets, of which the first is the
    header's size."""
    if len(start) < 12:
        return None
    items, first, second = struct.unpack_from("<3I", start)
    if not items or first != 4 * (items + 2):
        return None
    offsets = np.frombuffer(start, "<u4", min(items + 1, len(start) // 4 - 1), 4)
    return first if first < second and (offsets[:-1] <= offsets[1:]).all() else None


def _litdata_shard(path: Path, offset: int) -> Shard:
    """Only the index beside the chunk tells whether its items are bare ids, and how many."""
    try:
        index = json.loads((path.parent / "index.json").read_bytes())
        (kind,) = index["config"]["data_format"]
        (tokens,) = [chunk["dim"] for chunk in index["chunks"] if chunk["filename"] == path.name]
        width = (path.stat().st_size - offset) // tokens
        is_bare = kind.startswith("no_header_") and width in (1, 2, 4, 8)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
        is_bare = False
    if not is_bare:
        raise SatlabError(
            f"{path} is a litdata chunk, and no index.json beside it lists it as tokens. Copy that "
            "file too, write the chunks with litdata's TokensLoader, or use numpy.save."
        )
    return _counted(path, np.dtype(f"<u{width}"), tokens, offset, "index")


def _megatron_shard(path: Path) -> Shard | None:
    """Read Megatron's index beside the file. Returns None if it is another program's."""
    index, size = path.with_suffix(".idx"), MEGATRON_HEADER.size
    with open_stored(index) as file:
        header = file.read(size)
    if header.startswith(b"TNTIDX"):  # Its ids may have been saved one too high.
        raise SatlabError(f"{index} is an index in fairseq's old format. {SAVE_AS_NUMPY}")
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
    return _counted(path, array.dtype, array.size, array.offset, "header")
