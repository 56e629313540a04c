"""Read a table of results, as spreadsheets save it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from satlab.errors import SatlabError
from satlab.study.outside.results import KEYS, Results, by_arm, check_columns

SCALES = ("params", "tokens", "flops")
DELIMITERS = ",;\t"
NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "none", "diverged", "failed")
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?"


class Rows(NamedTuple):
    runs: list[tuple[str, int | str]]  # each row's arm and seed
    numbers: dict[str, list[float]]  # by column: the metrics, and those of SCALES that it has

    def results(self, metric: str, source: str, labels: Sequence[str] | None = None) -> Results:
        """`labels` replace the rows' arms."""
        arms = labels or [arm for arm, _ in self.runs]
        rows = zip(arms, self.runs, self.numbers[metric], strict=True)
        return by_arm(((arm, seed, value) for arm, (_, seed), value in rows), source)


def read_table(path: Path, metrics: Sequence[str]) -> Rows:
    """A column's name matches in any case."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SatlabError(f'{path} is not in UTF-8. Save it as "CSV UTF-8".') from None
    except OSError as error:
        raise SatlabError(f"{path} cannot be read: {error.strerror}.") from None
    readings = {one: _rows(text, one, path) for one in DELIMITERS}
    delimiter, rows = max(readings.items(), key=lambda reading: _keys_in_header(reading[1]))
    wanted = {name.casefold(): name for name in (*KEYS, *SCALES, *metrics)}
    header = [wanted.get(name.casefold(), name) for name in rows[0][1]] if rows else []
    check_columns(header, metrics, str(path))
    records = []
    for line, fields in rows[1:]:
        if any(fields[len(header) :]):
            raise SatlabError(
                f"{path}, line {line}: the row has more fields than the header. Put quotes around "
                "a name or a number that holds a comma."
            )
        record = dict.fromkeys(header, "") | dict(zip(header, fields, strict=False))
        if lacking := [key for key in KEYS if not record[key]]:
            raise SatlabError(f"{path}, line {line}: the {lacking[0]} is empty. Fill it in.")
        records.append((line, record))
    if not records:
        raise SatlabError(f"{path} has no rows.")
    runs = [(record["arm"], _seed(record["seed"])) for _, record in records]
    # With one row for each arm and seed there is no ladder, and such a column may hold anything.
    scales = [name for name in SCALES if name in header and len(set(runs)) < len(runs)]
    numbers = {}
    for name in (*metrics, *scales):
        cells = [(line, record[name]) for line, record in records]
        _check_marks(cells, delimiter, name, path)
        numbers[name] = _numbers(cells, name, path)
    return Rows(runs, numbers)


def _rows(text: str, delimiter: str, path: Path) -> list[tuple[int, list[str]]]:
    """The rows from the header on that are not blank, each with the number of its line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        rows = [(reader.line_num, [field.strip() for field in row]) for row in reader]
    except csv.Error as error:
        raise SatlabError(f"{path}, line {reader.line_num}: {error}.") from None
    rows = [(line, fields) for line, fields in rows if any(fields)]
    # A title, or Excel's line that names the delimiter, may stand before the header.
    headers = (n for n, row in enumerate(rows) if _keys_in_header([row]) >= len(KEYS))
    return rows[next(headers, 0) :]


def _keys_in_header(rows: list[tuple[int, list[str]]]) -> int:
    return sum(name.casefold() in KEYS for name in rows[0][1]) if rows else 0


def _seed(text: str) -> int | str:
    """A spreadsheet may write seed 1 as 1.0."""
    return int(found[1]) if (found := re.fullmatch(r"(\d+)([.,]0+)?", text)) else text


def _check_marks(cells: list[tuple[int, str]], delimiter: str, metric: str, path: Path) -> None:
    """Refuse a comma or a point that could as well separate thousands as decimals.

    Spreadsheets write semicolons where the comma is the decimal mark.
    """
    texts = [text for _, text in cells]
    has_whole_numbers = any(re.fullmatch(r"[-+]?\d{3,}", text) for text in texts)
    for mark, name, other in ((",", "comma", "."), (".", "point", ",")):
        marked = [(line, text) for line, text in cells if mark in text]
        grouped = rf"[-+]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+"
        could_group = all(re.fullmatch(grouped, text) for _, text in marked)
        if delimiter == ";":
            is_unclear = could_group and has_whole_numbers
        else:
            is_unclear = could_group and mark == ","
        if marked and (is_unclear or any(other in text for text in texts)):
            line, text = marked[0]
            raise SatlabError(
                f"{path}, line {line}: the {name} in {text} could be a decimal mark or separate "
                f"thousands. Save {metric} with one decimal mark, and with no other."
            )


def _numbers(cells: list[tuple[int, str]], metric: str, path: Path) -> list[float]:
    numbers = []
    for line, text in cells:
        plain = text.casefold().replace(",", ".").replace("\N{MINUS SIGN}", "-")
        if plain in NO_VALUE:
            numbers.append(math.nan)
        elif re.fullmatch(NUMBER, plain):
            numbers.append(float(plain))
        else:
            raise SatlabError(
                f"{path}, line {line}: {metric} is {text!r}, which is not a plain number. "
                "Correct it, or leave it empty for a run without a result."
            )
    return numbers
