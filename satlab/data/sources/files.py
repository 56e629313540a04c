"""The user's own files, as a source of text."""

from collections import Counter
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple, get_args

from satlab.data.paths import (
    VALIDATION_WORDS,
    by_split,
    find_files,
    list_some,
    named_with,
    short_names,
    without,
)
from satlab.data.sources.columns import BadRecord, Columns
from satlab.data.sources.opening import COMPRESSIONS, Location, damage_explained
from satlab.data.sources.tables import read_columnar, read_csv
from satlab.data.sources.text import Records, TextSource
from satlab.data.sources.text_formats import TextFile
from satlab.errors import SatlabError, counted
from satlab.spec.config import FileFormat, Source

FORMATS = {
    ".txt": "text", ".text": "text", ".md": "text",
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json",
    ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow",
}  # fmt: skip
# What lies beside the data in a download, or in a folder that `datasets` saved.
NOT_DATA = {
    "readme", "readme.md", "readme.txt", "license", "license.md", "license.txt",
    "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json",
}  # fmt: skip
SEARCHED_FILES = 100
ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar"}


class Listing(NamedTuple):
    paths: list[Path]
    passed_over: list[Path]
    notes: list[str]


def file_format(path: PurePath, options: Source) -> str | None:
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return options.format or FORMATS.get(plain.suffix.lower())


def list_files(options: Source) -> tuple[Listing, Listing | None]:
    """List the files for training, and those for validation if it has its own."""
    train, val = list_data(str(options.path), "data.path", options), None
    splits = by_split(train.paths)
    has_splits = _names_splits(splits, train.paths)
    if options.val_path:
        val = list_data(options.val_path, "data.val_path", options)
        train = _leave_out(train, val, "data.val_path")
    if options.test_path:
        test = list_data(options.test_path, "data.test_path", options)
        train = _leave_out(train, test, "data.test_path")
    if has_splits:
        return _honour_names(train, val, splits)
    return train, val


def _names_splits(splits: dict[str | None, list[Path]], paths: list[Path]) -> bool:
    """A few such words among many titles, as in "The Night Train", name no split."""
    parts = (part for name in short_names(paths) for part in Path(name).parts)
    is_plain = any(part.lower().partition(".")[0] == "train" for part in parts)
    return bool(splits["train"]) and (is_plain or len(splits[None]) <= len(paths) / 2)


def _honour_names(
    rest: Listing, val: Listing | None, splits: dict[str | None, list[Path]]
) -> tuple[Listing, Listing | None]:
    left = set(rest.paths)
    named_val, unread = ([path for path in splits[key] if path in left] for key in ("val", "test"))
    if not named_val and not unread:
        return rest, val
    paths = without(rest.paths, [*named_val, *unread])
    if not paths:
        raise SatlabError("data.val_path or data.test_path names every file of the train split.")
    note = f"By their names, training reads {list_some(paths, rest.paths)}"
    if named_val and not val:
        val = Listing(named_val, [], [])
        note += f", and validation {list_some(named_val, rest.paths)}"
    else:
        unread = [*named_val, *unread]
    if unread:
        note += f". Not read: {list_some(unread, rest.paths)}. data.test_path names a test split"
    return Listing(paths, rest.passed_over, [*rest.notes, f"{note}."]), val


def _leave_out(train: Listing, held_out: Listing, key: str) -> Listing:
    if not (paths := without(train.paths, held_out.paths)):
        raise SatlabError(f"{key} names every file of data.path. Leave some for training.")
    return Listing(paths, without(train.passed_over, held_out.paths), train.notes)


def list_data(pattern: str, key: str, options: Source) -> Listing:
    named, inside, notes = find_files(pattern, key)
    if unknown := [path for path in named if not file_format(path, options)]:
        raise SatlabError(
            f"{key}={pattern}: the name of {list_some(unknown)} tells no format. "
            f"{_how_to_read(unknown)}"
        )
    data = {p for p in inside if file_format(p, options) and p.name.lower() not in NOT_DATA}
    if not named and not data:
        raise SatlabError(
            f"{key}={pattern} holds no data in a known format, only {list_some(inside)}. "
            f"{_how_to_read(inside)}"
        )
    return Listing(sorted([*named, *data]), [path for path in inside if path not in data], notes)


def _how_to_read(paths: list[Path]) -> str:
    suffixes = {suffix.lower() for path in paths for suffix in path.suffixes}
    if suffixes & ARCHIVES:
        return "Unpack the archive first."
    if suffixes & {".bin", ".npy"}:
        return "For token ids, use data=tokens."
    return f"Set data.format to one of {', '.join(get_args(FileFormat))}."


def open_files(listing: Listing, options: Source) -> TextSource:
    paths = listing.paths
    formats = Counter(file_format(path, options) for path in paths)
    listed = ", ".join(counted(n, f"{name} file") for name, n in formats.items())
    source = TextSource(
        [partial(read_file, path, options) for path in paths],
        origin=f"{options.path} ({listed})",
        sizes=[path.stat().st_size for path in paths],
        notes=list(listing.notes),
    )
    if listing.passed_over:
        source.notes.append(
            f"Not read, as no data in a known format: {list_some(listing.passed_over)}."
        )
    if empty := [path for path in paths if not path.stat().st_size]:
        if packed := [path for path in empty if path.suffix.lower() in COMPRESSIONS]:
            raise SatlabError(f"{packed[0]} is cut short: it has no bytes. Copy it again.")
        source.notes.append(f"Empty, or cut short: {list_some(empty, paths)}.")
    if named_with({"train"}, paths) and (
        suspects := named_with({"test", *VALIDATION_WORDS}, paths)
    ):
        source.notes.append(
            f"Training also reads {list_some(suspects, paths)}. To hold a file out, name it in "
            "data.val_path or data.test_path, or narrow data.path."
        )
    return source


def check_separator(listing: Listing, options: Source) -> None:
    """Refuse a separator that matches nothing, since it would silently leave each file whole."""
    plain = [path for path in listing.paths if file_format(path, options) == "text"]
    if options.separator and plain == listing.paths:
        files = (TextFile(path, options) for path in plain[:SEARCHED_FILES])
        with damage_explained(str(options.path)):
            if not any(file.has_separator() for file in files):
                raise SatlabError(
                    f"data.separator={options.separator!r} does not occur at the start of "
                    f"{list_some(plain[:SEARCHED_FILES])}. Correct it, or leave it out."
                )


def read_file(path: Location, options: Source) -> Records:
    kind, columns = str(file_format(PurePath(path), options)), Columns(options)
    with damage_explained(path):
        if kind in ("parquet", "arrow"):
            yield from read_columnar(path, kind, columns)
        else:
            yield from _read_text(TextFile(path, options), kind, columns)


def _read_text(file: TextFile, kind: str, columns: Columns) -> Records:
    unit = "line"
    if kind == "text":
        rows = file.plain()
    elif kind in ("csv", "tsv"):
        rows = read_csv(file, "," if kind == "csv" else "\t", columns)
    elif kind == "jsonl" or file.holds_json_lines():
        rows = file.json_lines()
    else:
        rows, unit = file.json_array(), "record"
    for number, row in rows:
        try:
            yield columns.document(row)
        except BadRecord as bad:
            where = f"{file.path}, {unit} {number}" if number else file.path
            raise SatlabError(f"{where}: {bad}") from None
