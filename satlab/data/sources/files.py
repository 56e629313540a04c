"""The user's own files, as a source of text."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

from satlab.data.paths import VALIDATION_WORDS, find_files, list_some, named_with, without
from satlab.data.sources.columns import BadRecord, Columns
from satlab.data.sources.streamed import read_columnar
from satlab.data.sources.text import Records, TextSource
from satlab.data.sources.text_formats import COMPRESSIONS, TextFile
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
HOW_TO_NAME = f"Set data.format to one of {', '.join(get_args(FileFormat))}."


class Listing(NamedTuple):
    paths: list[Path]
    passed_over: list[Path]


def file_format(path: Path, options: Source) -> str | None:
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return options.format or FORMATS.get(plain.suffix.lower())


def list_files(options: Source) -> tuple[Listing, Listing | None]:
    """The files for training, and those for validation if it has its own."""
    train, val = list_data(str(options.path), "data.path", options), None
    if options.val_path:
        val = list_data(options.val_path, "data.val_path", options)
        train = _leave_out(train, val, "data.val_path")
    if options.test_path:
        test = list_data(options.test_path, "data.test_path", options)
        train = _leave_out(train, test, "data.test_path")
    return train, val


def _leave_out(train: Listing, held_out: Listing, key: str) -> Listing:
    if not (paths := without(train.paths, held_out.paths)):
        raise SatlabError(f"{key} names every file of data.path. Leave some for training.")
    return Listing(paths, without(train.passed_over, held_out.paths))


def list_data(pattern: str, key: str, options: Source) -> Listing:
    named, inside = find_files(pattern, key)
    if unknown := [path for path in named if not file_format(path, options)]:
        raise SatlabError(
            f"{key}={pattern}: the name of {list_some(unknown)} tells no format. {HOW_TO_NAME}"
        )
    data = {p for p in inside if file_format(p, options) and p.name.lower() not in NOT_DATA}
    if not named and not data:
        raise SatlabError(
            f"{key}={pattern} holds no data in a known format, only {list_some(inside)}. "
            f"{HOW_TO_NAME}"
        )
    return Listing(sorted([*named, *data]), [path for path in inside if path not in data])


def open_files(listing: Listing, options: Source) -> TextSource:
    paths = listing.paths
    formats = Counter(file_format(path, options) for path in paths)
    listed = ", ".join(counted(n, f"{name} file") for name, n in formats.items())
    source = TextSource(
        [partial(_read, path, options) for path in paths],
        origin=f"{options.path} ({listed})",
        sizes=[path.stat().st_size for path in paths],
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
    """One that matches nothing would leave each file whole, without a word."""
    plain = [path for path in listing.paths if file_format(path, options) == "text"]
    if options.separator and plain == listing.paths:
        files = (TextFile(path, options) for path in plain[:SEARCHED_FILES])
        with _damage_explained(str(options.path)):
            if not any(file.has_separator() for file in files):
                raise SatlabError(
                    f"data.separator={options.separator!r} does not occur at the start of "
                    f"{list_some(plain[:SEARCHED_FILES])}. Correct it, or leave it out."
                )


@contextmanager
def _damage_explained(where: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno:  # the system's; the decompressor's have no number
            raise
        raise SatlabError(f"{where} is damaged or cut short ({error}). Copy it again.") from None


def _read(path: Path, options: Source) -> Records:
    kind, columns = str(file_format(path, options)), Columns(options)
    with _damage_explained(str(path)):
        if kind in ("parquet", "arrow"):
            yield from read_columnar(path, kind, columns)
        else:
            yield from _read_text(TextFile(path, options), kind, columns)


def _read_text(file: TextFile, kind: str, columns: Columns) -> Records:
    unit = "line"
    if kind == "text":
        rows = file.plain()
    elif kind in ("csv", "tsv"):
        rows = file.table("," if kind == "csv" else "\t", columns)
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
