"""Find a user's files of token ids, and the split that each belongs to."""

from pathlib import Path
from typing import NamedTuple

from satlab.data.paths import by_split, find_files, list_some, without
from satlab.errors import SatlabError
from satlab.spec.config import Source

SUFFIXES = (".bin", ".npy")


class TokenFiles(NamedTuple):
    train: list[Path]
    val: list[Path]
    passed_over: list[Path]
    notes: list[str]


def list_token_files(options: Source) -> TokenFiles:
    """Their makers mark validation files by name, and that holds without `val_path`."""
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
