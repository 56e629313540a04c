"""Read CSV and TSV text in its own dialect, with every field as the text that it is.

`csv.Sniffer` proposes the delimiter, and the columns that the caller expects confirm it. It sees
only the header, since the commas and quotes in fields of prose or code mislead it.
"""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

DELIMITERS = ",;\t|"
HEADER_LINES = 10  # A quoted name may run over several lines.
MAX_TITLE_LINES = 100
SNIFFED_CHARS = 2**12  # The sniffer's patterns are slow on a long line.


class Row(NamedTuple):
    line: int  # the number of its first line, from 1
    fields: list[str]
    texts: list[str]  # its lines, as they are written


class Table(NamedTuple):
    delimiter: str
    rows: Iterator[Row]  # The header comes first, and blank rows are left out.


class MalformedRow(Exception):
    """Carries the parser's reason. The caller names the file and the way out."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


def read_delimited(
    lines: Iterable[str],
    is_header: Callable[[list[str]], bool],
    *,
    delimiter: str | None = None,
    default: str = ",",
    quotes: bool = True,
    lenient: bool = False,
) -> Table:
    """Stream the rows of `lines`, which keep their line ends.

    `is_header` tells whether some names include the columns in use. If none do, the first row is
    the header. `default` is the delimiter of a table with one column. A `lenient` reading passes
    over a title before the header, and allows text after a closing quote.
    """
    numbered = dropwhile(lambda pair: not pair[1].strip(), enumerate(lines, start=1))
    title_lines = MAX_TITLE_LINES if lenient else 0
    start = list(islice(numbered, title_lines + HEADER_LINES))
    dialect = _Dialect(delimiter or default, quotes, is_strict=not lenient)
    if not start:
        return Table(dialect.delimiter, iter([]))
    texts = [text for _, text in start]

    def candidates(text: str) -> list[_Dialect]:
        delimiters = delimiter or dict.fromkeys(_sniff(text) + default + DELIMITERS)
        return [replace(dialect, delimiter=candidate) for candidate in delimiters]

    confirmed = (
        (skipped, candidate)
        for skipped, text in enumerate(texts[: title_lines + 1])
        for candidate in candidates(text)
        if is_header(candidate.first_names(texts[skipped:]))
    )
    skipped, found = next(confirmed, (0, candidates(texts[0])[0]))
    rest = chain(texts[skipped:], (text for _, text in numbered))
    return Table(found.delimiter, found.rows(rest, first_line=start[skipped][0]))


def _sniff(header: str) -> str:
    """The header's delimiter, or an empty text if it shows none."""
    try:
        return csv.Sniffer().sniff(header[:SNIFFED_CHARS], DELIMITERS).delimiter
    except csv.Error:
        return ""


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    has_quotes: bool
    is_strict: bool

    def first_names(self, texts: list[str]) -> list[str]:
        with suppress(MalformedRow):
            for row in self.rows(texts, first_line=1):
                return [name.strip() for name in row.fields]
        return []

    def rows(self, texts: Iterable[str], first_line: int) -> Iterator[Row]:
        own_texts: list[str] = []

        def remembered() -> Iterator[str]:
            for text in texts:
                own_texts.append(text)
                yield text

        # Python takes a quote after a space for text. In a tab-separated file it usually is.
        skips_spaces = self.delimiter not in " \t"
        line, is_spaced = first_line, None
        try:
            for fields in self._parse(remembered(), skips_spaces):
                if is_spaced is None:  # Spaces in the first line are the file's style, and no text.
                    is_spaced = f"{self.delimiter} " in own_texts[0]
                if any(field.strip() for field in fields):
                    if skips_spaces and not is_spaced:
                        fields = self._with_own_spaces(fields, own_texts)
                    yield Row(line, fields, own_texts.copy())
                line += len(own_texts)
                own_texts.clear()
        except csv.Error as error:
            raise MalformedRow(line, str(error)) from None

    def _with_own_spaces(self, fields: list[str], texts: list[str]) -> list[str]:
        """Spaces that begin a field are its text, unless a quoted field follows them."""
        with suppress(csv.Error):
            plain = next(self._parse(texts, skips_spaces=False), [])
            if [field.lstrip(" ") for field in plain] == [field.lstrip(" ") for field in fields]:
                return plain
        return fields

    def _parse(self, texts: Iterable[str], skips_spaces: bool) -> Iterator[list[str]]:
        quoting: Any = csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE
        return csv.reader(
            texts,
            delimiter=self.delimiter,
            quoting=quoting,
            strict=self.is_strict,
            skipinitialspace=skips_spaces,
        )
