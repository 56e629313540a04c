"""Find the files that a path, folder or glob names, and tell when they have changed."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from satlab.errors import SatlabError
from satlab.files import file_sha256

MAX_HASHED_BYTES = 2**28  # beyond this, reading it all for every run would be slow
VALIDATION_WORDS = {"val", "valid", "validation", "dev", "eval"}

Stamp = tuple[int, int, int]


def absolute_pattern(given: str) -> str:
    """What names the same files from any working folder."""
    path = Path(given).expanduser()
    if path.is_absolute() or path.exists() or glob.escape(given) == given:
        return str(path.absolute())
    return str(glob.escape(str(Path.cwd())) / path)


def find_files(pattern: str, key: str) -> tuple[list[Path], list[Path]]:
    """The files that it names itself, and those in the folders that it names; none hidden."""
    matches = [Path(pattern)] if Path(pattern).exists() else _glob(pattern)
    named = {path for path in matches if not path.is_dir()}
    inside = {
        path
        for folder in matches
        if folder.is_dir()
        for path in _glob(f"{glob.escape(str(folder))}/**")
        if not path.is_dir()
    }
    if not named | inside:
        raise SatlabError(f"{key}={pattern} matches no file. Check the path, or quote a glob.")
    return sorted(named), sorted(inside - named)


def _glob(pattern: str) -> list[Path]:
    return [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207


def without(paths: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    taken = {path.resolve() for path in others}
    return [path for path in paths if not taken or path.resolve() not in taken]


def named_with(words: set[str], paths: Sequence[Path]) -> list[Path]:
    """The paths with one of the words in their name, or in a folder that not all of them are in."""
    names = zip(paths, short_names(paths), strict=True)
    return [path for path, name in names if words & set(re.findall("[a-z]+", name.lower()))]


def short_names(paths: Sequence[Path]) -> list[str]:
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return [str(path.relative_to(root)) for path in paths]


def stamp(path: Path) -> Stamp:
    """A stamp has the time of the last change, since that of modification can be set back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def identify_files(paths: Sequence[Path]) -> list[Any]:
    """Changes whenever their content does. A small corpus keeps it when it is only touched."""
    stamps = [stamp(path) for path in paths]
    if sum(size for size, *_ in stamps) <= MAX_HASHED_BYTES:
        return [file_sha256(path) for path in paths]
    return [[str(path), *one] for path, one in zip(paths, stamps, strict=True)]


def list_some(paths: Sequence[Path], among: Sequence[Path] = ()) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(short_names([*paths, *among])[: min(3, len(paths))]) + more
