"""Read plain text and JSON. Each reader yields rows with the number of their line or record.

The loaders of `datasets` are not used for these. They guess types, so that a text can come out as
a date or a null, name no line, and read a record of any size before they can refuse it.
"""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from satlab.data.sources.columns import TOO_LONG
from satlab.data.sources.opening import Location, open_stream
from satlab.data.sources.text import MAX_RECORD_CHARS, break_near
from satlab.errors import SatlabError
from satlab.spec.config import Source

MAX_JSON_CHARS = 2**30  # of a file that is one JSON value, and so is read whole
# Plain text that runs on for longer than any book is cut into documents.
MAX_WHOLE_CHARS, PIECE_CHARS, READ_CHARS = 2**23, 2**17, 2**20
SEARCHED_CHUNKS = 16

Rows = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class TextFile:
    path: Location
    options: Source

    def fault(self, line: int, message: object) -> SatlabError:
        return SatlabError(f"{self.path}, line {line}: {message}")

    def _open(self) -> IO[str]:
        """The file as text, without a byte-order mark, whatever its encoding."""
        import pyarrow

        stream = open_stream(self.path)
        utf8 = pyarrow.transcoding_input_stream(stream, self.options.encoding, "utf-8")
        return io.TextIOWrapper(utf8, "utf-8-sig")

    @property
    def _separator(self) -> str | None:
        """The separator, with its line ends as they are once the file is read."""
        given = self.options.separator
        return given and given.replace("\r\n", "\n").replace("\r", "\n")

    def has_separator(self) -> bool:
        return str(self._separator) in "".join(islice(self._chunks(), SEARCHED_CHUNKS))

    def lines(self, any_length: bool = False) -> Iterator[tuple[int, str]]:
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
            for _ in self.lines(any_length=True):  # which names the line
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
        for number, line in self.lines():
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
