"""Read plain text, JSON and CSV. Each reader yields rows with the number of their line or record.

The loaders of `datasets` are not used for these. They guess types, so that a text can come out as
a date or a null, name no line, and read a record of any size before they can refuse it.
"""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from satlab.data.sources.columns import TOO_LONG, BadRecord, Columns
from satlab.data.sources.text import MAX_RECORD_CHARS, break_near
from satlab.errors import SatlabError
from satlab.spec.config import Source

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
MAX_JSON_CHARS = 2**30  # of a file that is one JSON value, and so is read whole
# Plain text that runs on for longer than any book is cut into documents.
MAX_WHOLE_CHARS, PIECE_CHARS, READ_CHARS = 2**23, 2**17, 2**20
SEARCHED_CHUNKS = 16

Rows = Iterator[tuple[int, Any]]


def _stream(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path.open("rb"), COMPRESSIONS.get(path.suffix.lower()))


def open_bytes(path: Path) -> IO[bytes]:
    return io.BufferedReader(_stream(path), 2**18)


@dataclass(frozen=True)
class TextFile:
    path: Path
    options: Source

    def fault(self, line: int, message: object) -> SatlabError:
        return SatlabError(f"{self.path}, line {line}: {message}")

    def _open(self) -> IO[str]:
        """The file as text, without a byte-order mark, whatever its encoding."""
        import pyarrow

        utf8 = pyarrow.transcoding_input_stream(_stream(self.path), self.options.encoding, "utf-8")
        return io.TextIOWrapper(utf8, "utf-8-sig")

    @property
    def _separator(self) -> str | None:
        """The separator, with its line ends as they are once the file is read."""
        given = self.options.separator
        return given and given.replace("\r\n", "\n").replace("\r", "\n")

    def has_separator(self) -> bool:
        return str(self._separator) in "".join(islice(self._chunks(), SEARCHED_CHUNKS))

    def _lines(self, any_length: bool = False) -> Iterator[tuple[int, str]]:
        number = 1
        try:
            with self._open() as file:
                while line := file.readline(MAX_RECORD_CHARS + 1):
                    if len(line) > MAX_RECORD_CHARS and not any_length:
                        raise self.fault(number, TOO_LONG)
                    yield number, line
                    number += line.endswith("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # it decodes some lines ahead
                ahead = error.object[: error.start].decode(error.encoding, "replace")
                number += ahead.count("\n")
            raise self.fault(number, self._not_encoded()) from None

    def _not_encoded(self) -> str:
        return (
            f"this is not text in {self.options.encoding}. Set data.encoding to the file's, "
            "such as cp1252 or utf-16."
        )

    def _chunks(self) -> Iterator[str]:
        try:
            with self._open() as file:
                first = file.read(READ_CHARS)
                if "\0" in first[:64]:  # Binary data can be valid UTF-8, and would be trained on.
                    raise self.fault(1, self._not_encoded())
                yield first
                yield from iter(lambda: file.read(READ_CHARS), "")
        except UnicodeError:
            for _ in self._lines(any_length=True):  # which names the line
                pass
            raise

    def plain(self) -> Rows:
        """The file is one document, or one for each stretch up to `data.separator`."""
        separator, pending, runs_on = self._separator, "", False
        for chunk in self._chunks():
            pending += chunk
            if separator and separator in pending:
                *texts, pending = pending.split(separator)
                yield from ((0, text) for text in texts)
                runs_on = False
            runs_on = runs_on or len(pending) > MAX_WHOLE_CHARS
            while runs_on and len(pending) > 2 * PIECE_CHARS:
                end = break_near(pending, PIECE_CHARS // 2, PIECE_CHARS)
                yield 0, pending[:end]
                pending = pending[end:]
        if pending.strip() or not separator:
            yield 0, pending

    def json_lines(self) -> Rows:
        for number, line in self._lines():
            if line.strip():
                yield number, self._parse(line.rstrip("\n"), number)

    def holds_json_lines(self) -> bool:
        """Many files called .json hold JSON Lines, as do all that `datasets` writes."""
        start = next(self._chunks(), "").lstrip()
        first_line, ends, _ = start.partition("\n")
        return not start.startswith("[") and (not ends or first_line.rstrip().endswith("}"))

    def json_array(self) -> Rows:
        chunks = []
        for chunk in self._chunks():
            chunks.append(chunk)
            if len(chunks) * READ_CHARS > MAX_JSON_CHARS:
                raise SatlabError(
                    f"{self.path} is one JSON value of over {MAX_JSON_CHARS:,} characters. "
                    "Save it as JSON Lines, which is read a line at a time."
                )
        value = self._parse("".join(chunks), 1)
        return enumerate(value if isinstance(value, list) else [value], start=1)

    def _parse(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            line = first_line + error.lineno - 1
        except (ValueError, RecursionError) as error:
            reason, line = str(error), first_line
        message = f"this is not valid JSON ({reason}). Repair or remove it."
        if text.strip() == "[":
            message += " For one array over several lines, set data.format=json."
        raise self.fault(line, message)

    def table(self, default_separator: str, columns: Columns) -> Rows:
        separator = self.options.separator or default_separator
        if len(separator) != 1 or separator in '\n\r"':
            raise SatlabError(
                f"data.separator={separator!r} cannot separate the fields of {self.path}. "
                "Give one character, such as ; or \\t."
            )
        csv.field_size_limit(MAX_RECORD_CHARS)
        row_lines: list[str] = []

        def lines() -> Iterator[str]:
            for _, text in self._lines():
                row_lines.append(text)
                yield text

        quoting: Any = csv.QUOTE_NONE if self.options.quotes is False else csv.QUOTE_MINIMAL
        reader = csv.reader(lines(), delimiter=separator, quoting=quoting, strict=True)
        header: list[str] | None = None
        line = 1  # at which the next row begins
        try:
            for fields in reader:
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
                    if separator == "\t" and self.options.quotes is None:
                        _check_quote(row_lines, len(header))
                    yield line, dict(zip(header, fields, strict=False))
                row_lines.clear()
                line = reader.line_num + 1
        except BadRecord as bad:
            raise self.fault(line, bad) from None
        except csv.Error as error:
            reason = (
                f"this is not valid CSV ({error}). Close each quote and double those in text, "
                "or set data.quotes=false if quotes are only text."
            )
            raise self.fault(line, TOO_LONG if "field limit" in str(error) else reason) from None


def _check_quote(lines: list[str], fields: int) -> None:
    """Many tab-separated files quote nothing, and then a text's own quote would join rows."""
    if len(lines) > 1 and all(line.count("\t") == fields - 1 for line in lines if line.strip()):
        raise BadRecord(
            f"a quote joins {len(lines)} lines that could each be a row. Set data.quotes=true if "
            "quotes enclose fields, or data.quotes=false if they are text."
        )


def _check_header(header: list[str], columns: Columns) -> None:
    try:
        columns.check(header)
    except BadRecord as bad:
        hint = " If these are several, set data.separator." if len(header) == 1 else ""
        raise BadRecord(f"{bad}{hint}") from None
    for name in columns.names:
        if header.count(name) > 1:
            raise BadRecord(f"two columns are called {name!r}. Rename one.")
