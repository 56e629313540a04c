"""Find the files that a path, folder or glob names, and tell when they have changed."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from satlab.errors import SatlabError
from satlab.files import file_sha256

MAX_HASHED_BYTES = 2**28  # beyond this, reading it all for every run would be slow
VALIDATION_WORDS = {"val", "valid", "validation", "dev", "eval"}
SPLIT_WORDS = {"train": {"train", "training"}, "val": VALIDATION_WORDS, "test": {"test", "testing"}}
# Those of a run, a pretrained model's results and prepared data.
OWN_NAMES = (
    r"(-seed\d+-[0-9a-f]{10}|/pretrained/[^/]+-[0-9a-f]{10}"
    r"|/data/\w+-[0-9a-f]{16}(\.lock|\.partial|\.json)?)$"
)

Stamp = tuple[int, int, int]


def absolute_pattern(given: str) -> str:
    """Returns a pattern that names the same files from any working folder."""
    path = Path(given).expanduser()
    if path.is_absolute() or path.exists() or glob.escape(given) == given:
        return str(path.absolute())
    return str(glob.escape(str(Path.cwd())) / path)


class FoundFiles(NamedTuple):
    named: list[Path]  # by the pattern itself
    inside: list[Path]  # the folders that it names
    notes: list[str]


def find_files(pattern: str, key: str) -> FoundFiles:
    """List each file once, however many links lead to it, without hidden files or satlab's own."""
    matches = [Path(pattern)] if Path(pattern).exists() else _expand(pattern)
    named = {path for path in matches if not path.is_dir()}
    inside = {
        path
        for folder in matches
        if folder.is_dir()
        for path in _expand(f"{glob.escape(str(folder))}/**")
        if not path.is_dir()
    }
    if not named | inside:
        raise SatlabError(f"{key}={pattern} matches no file. Check the path, or quote a glob.")
    again = repeated(named | inside)
    notes = [f"Not read twice, through a link: {list_some(sorted(again))}."] if again else []
    return FoundFiles(sorted(named - again), sorted(inside - named - again), notes)


def _glob(pattern: str) -> list[Path]:
    return [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207


def _expand(pattern: str) -> list[Path]:
    """Expand `**` here, since `glob` would follow a link to a parent folder round and round."""
    parts = Path(pattern).parts
    if "**" not in parts:
        return _without_own(_glob(pattern))
    head, tail = parts[: parts.index("**")], parts[parts.index("**") + 1 :] or ("*",)
    return [
        path
        for top in _glob(str(Path(*head)))
        for folder in _folders_below(top)
        for path in _expand(str(Path(glob.escape(str(folder)), *tail)))
    ]


def _folders_below(top: Path) -> list[Path]:
    """Links come last, so that a folder is listed under its real name if it has one here."""
    found: dict[Path, Path] = {}
    waiting = deque([top] if top.is_dir() else [])
    while waiting:
        folder = waiting.popleft()
        if found.setdefault(real_path(folder), folder) is not folder:
            continue
        for child in sorted(_without_own(_glob(f"{glob.escape(str(folder))}/*/"))):
            if child.is_symlink():
                waiting.append(child)
            else:
                waiting.appendleft(child)
    return list(found.values())


def _without_own(paths: list[Path]) -> list[Path]:
    """A corpus may lie in the working folder, beside the runs and the cache."""
    return [path for path in paths if not (_is_own(path) or _holds_own(path))]


def _is_own(path: Path) -> bool:
    return bool(re.search(OWN_NAMES, path.as_posix()))


def _holds_own(path: Path) -> bool:
    is_report = (path / "report.json").exists() and (path / "report.html").exists()
    return is_report or (path / ".locks").is_dir()  # which every study has


def real_path(path: Path) -> Path:
    """Resolve links. Unlike `resolve`, this leaves a link to itself for the reader to report."""
    return Path(os.path.realpath(path))


def repeated(paths: Iterable[Path]) -> set[Path]:
    """Find the paths to a file which another of them names, more directly or earlier."""
    first: dict[Path, Path] = {}
    real = {path: real_path(path) for path in paths}
    for path in sorted(real, key=lambda path: (path.absolute() != real[path], path)):
        first.setdefault(real[path], path)
    return real.keys() - first.values()


def without(paths: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    taken = {real_path(path) for path in others}
    return [path for path in paths if not taken or real_path(path) not in taken]


def named_with(words: set[str], paths: Sequence[Path]) -> list[Path]:
    """The paths with one of the words in their name, or in a folder that not all of them are in."""
    names = zip(paths, short_names(paths), strict=True)
    return [path for path, name in names if words & set(re.findall("[a-z]+", name.lower()))]


def by_split(paths: Sequence[Path]) -> dict[str | None, list[Path]]:
    """The paths by the split that their name gives. The outermost folder that gives one decides."""
    splits: dict[str | None, list[Path]] = {split: [] for split in (*SPLIT_WORDS, None)}
    for path, name in zip(paths, short_names(paths), strict=True):
        splits[_split_of(Path(name))].append(path)
    return splits


def _split_of(path: Path) -> str | None:
    for folder in path.parent.parts:
        if len(set(named := _splits_in(folder))) == 1:  # unlike train_test_split
            return named[0]
    named = _splits_in(path.name)
    if "val" in named and "train" not in named:  # as in dev-test
        return "val"
    return named[-1] if named else None


def _splits_in(name: str) -> list[str]:
    words = re.findall("[a-z]+", name.lower())
    return [split for word in words for split, own in SPLIT_WORDS.items() if word in own]


def short_names(paths: Sequence[Path]) -> list[str]:
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return [str(path.relative_to(root)) for path in paths]


def stamp(path: Path) -> Stamp:
    """A stamp has the time of the last change, since that of modification can be set back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def identify_files(paths: Sequence[Path]) -> list[Any]:
    """Returns a value that changes with the files' content. Touching small files keeps it."""
    stamps = [stamp(path) for path in paths]
    if sum(size for size, *_ in stamps) <= MAX_HASHED_BYTES:
        return [file_sha256(path) for path in paths]
    return [[str(path), *own_stamp] for path, own_stamp in zip(paths, stamps, strict=True)]


def list_some(paths: Sequence[Path], among: Sequence[Path] = ()) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(short_names([*paths, *among])[: min(3, len(paths))]) + more
