"""Read CSV and TSV files, with every field as the text that it is."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from satlab.data.sources.columns import TOO_LONG, BadRecord, Columns
from satlab.data.sources.text import MAX_RECORD_CHARS
from satlab.data.sources.text_formats import Rows, TextFile
from satlab.errors import SatlabError

SEPARATORS = ",;\t|"


def read_table(file: TextFile, default_separator: str, columns: Columns) -> Rows:
    options, numbered = file.options, file.lines()
    line, first = next(((number, text) for number, text in numbered if text.strip()), (1, ""))
    skipped = line - 1
    separator = options.separator or _separator_of(first, default_separator, columns)
    if len(separator) != 1 or separator in '\n\r"':
        raise SatlabError(
            f"data.separator={separator!r} cannot separate the fields of {file.path}. "
            "Give one character, such as ; or \\t."
        )
    csv.field_size_limit(MAX_RECORD_CHARS)
    row_lines: list[str] = []

    def lines() -> Iterator[str]:
        for text in chain([first], (text for _, text in numbered)):
            row_lines.append(text)
            yield text

    def parse(texts: Iterable[str], skips_spaces: bool) -> Any:
        quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
        return csv.reader(
            texts, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=skips_spaces
        )

    # Python takes a quote after a space for text. In a tab-separated file it usually is.
    skips_spaces = separator not in " \t"
    is_spaced = f"{separator} " in first  # Then that space is the file's style, and no text.
    reader, header = parse(lines(), skips_spaces), None
    try:
        for fields in reader:
            if skips_spaces and not is_spaced:
                fields = _with_own_spaces(fields, parse(row_lines, False))
            if not any(field.strip() for field in fields):
                pass
            elif header is None:
                header = [name.strip() for name in fields]
                _check_header(header, columns)
            elif len(fields) < len(header) or any(fields[len(header) :]):
                raise BadRecord(
                    f"the row has {len(fields)} fields, and the header {len(header)}. "
                    f"Put quotes around a field that holds {separator!r} or a line break."
                )
            else:
                if separator == "\t" and options.quotes is None:
                    _check_quote(row_lines, len(header))
                yield line, dict(zip(header, fields, strict=False))
            row_lines.clear()
            line = skipped + reader.line_num + 1
    except BadRecord as bad:
        raise file.fault(line, bad) from None
    except csv.Error as error:
        reason = (
            f"this is not valid CSV ({error}). Close each quote and double those in text, "
            "or set data.quotes=false if quotes are only text."
        )
        raise file.fault(line, TOO_LONG if "field limit" in str(error) else reason) from None


def _separator_of(header: str, default: str, columns: Columns) -> str:
    """The one at which the header has the columns in use, or else the most columns."""
    split = {
        one: [name.strip(' "\n') for name in header.split(one)] for one in default + SEPARATORS
    }
    for separator, names in split.items():
        with suppress(BadRecord):
            columns.locate(names)
            return separator
    return max(split, key=lambda separator: len(split[separator]))


def _with_own_spaces(fields: list[str], plain_reader: Iterator[list[str]]) -> list[str]:
    """Spaces that begin a field are its text, unless a quoted field follows them."""
    with suppress(csv.Error):
        plain = next(plain_reader, [])
        if [one.lstrip(" ") for one in plain] == [one.lstrip(" ") for one in fields]:
            return plain
    return fields


def _check_quote(lines: list[str], fields: int) -> None:
    """Many tab-separated files quote nothing, and then a text's own quote would join rows."""
    if len(lines) > 1 and all(line.count("\t") == fields - 1 for line in lines if line.strip()):
        raise BadRecord(
            f"a quote joins {len(lines)} lines that could each be a row. Set data.quotes=true if "
            "quotes enclose fields, or data.quotes=false if they are text."
        )


def _check_header(header: list[str], columns: Columns) -> None:
    try:
        names = columns.locate(header).values()
    except BadRecord as bad:
        hint = " If these are several, set data.separator." if len(header) == 1 else ""
        raise BadRecord(f"{bad}{hint}") from None
    for name in names:
        if header.count(name) > 1:
            raise BadRecord(f"two columns are called {name!r}. Rename one.")
