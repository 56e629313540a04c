"""Fill the table of results from any trainer's runs, in a CSV file or a pandas frame."""

import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from satlab.delimited import MalformedRow, read_delimited
from satlab.errors import SatlabError, suggest
from satlab.study.results import UNKNOWN, Arm, Plan, Results, Row, Scale, Seed
from satlab.study.statistics import MIN_SEEDS

if TYPE_CHECKING:
    import pandas as pd

KEYS = ("arm", "seed")
SCALES = ("params", "tokens", "flops")
NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "none", "failed")
# Loggers and databases store infinity as the largest number of a type, from float32's up.
STAND_IN = 3.4e38
SUMMARY = r"(grand |sub)?(total|sum|mean|average|avg|median|std|stdev|sd|min|max)"
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?"

Line = tuple[int, list[str]]  # a line's number in the file, and its fields


class Columns(NamedTuple):
    """An outside table as it was read, before its rows are grouped into arms."""

    runs: list[tuple[str, Seed]]  # each row's arm and seed
    numbers: dict[str, list[float]]  # by column: the metrics, and those of SCALES that it has


def from_table(path: Path, metrics: Sequence[str], max_seeds: int | None = None) -> Results:
    """Read a CSV file. Give `max_seeds` if seeds were added until a verdict appeared."""
    columns = _read_columns(path, metrics)
    return _results(path, columns, _scales(columns, str(path)), metrics, max_seeds)


def from_frame(frame: "pd.DataFrame", metric: str, max_seeds: int | None = None) -> Results:
    """Read a frame's columns `arm`, `seed` and `metric`. All its runs count as of one size."""
    _check_columns(list(frame.columns), [metric], "The frame")
    if frame["arm"].hasnans or frame["seed"].hasnans:
        raise SatlabError("The frame has a row without an arm or a seed.")
    try:
        values = frame[metric].to_numpy(float, na_value=math.nan).tolist()
    except (TypeError, ValueError) as error:
        raise SatlabError(f"The frame's {metric} is not all numbers: {error}.") from None
    runs = list(zip(map(str, frame["arm"]), frame["seed"], strict=True))
    return _results(Path("The frame"), Columns(runs, {metric: values}), None, [metric], max_seeds)


def _results(
    path: Path,
    columns: Columns,
    scales: list[Scale] | None,
    metrics: Sequence[str],
    max_seeds: int | None,
) -> Results:
    """Group the rows into arms. Each size of an arm becomes an arm of its own, in a series."""
    if not columns.runs:
        raise SatlabError(f"{path} has no rows.")
    arms: dict[str, Arm] = {}
    series: dict[str, list[Arm]] = {}
    for number, (name, seed) in enumerate(columns.runs):
        scale = scales[number] if scales else None
        label = _label(name, scale)
        if label not in arms:
            arms[label] = Arm(label, [], scale)
            if scale:
                series.setdefault(name, []).append(arms[label])
        values = {metric: columns.numbers[metric][number] for metric in metrics}
        finite = {metric: value for metric, value in values.items() if abs(value) < STAND_IN}
        has_diverged = any(abs(value) >= STAND_IN for value in values.values())
        arms[label].rows.append(Row(seed, "diverged" if has_diverged else UNKNOWN, finite))
    _check_summaries(columns.runs, str(path))
    _check_repeats(arms.values(), str(path))
    _check_spelling(arms.values(), str(path))
    plan = Plan(MIN_SEEDS, max_seeds) if max_seeds else None
    return Results(path, list(arms.values()), series, plan=plan)


def _label(name: str, scale: Scale | None) -> str:
    if not scale:
        return name
    if scale.params:
        return f"{name},params={scale.params:.6g},tokens={scale.tokens:.6g}"
    return f"{name},flops={scale.flops:.6g}"


def _scales(columns: Columns, source: str) -> list[Scale] | None:
    """Returns each row's scale, if there are sizes. FLOPs = 6 x params x tokens fills a gap."""
    params, tokens, flops = (columns.numbers.get(key) for key in ("params", "tokens", "flops"))
    if len(set(columns.runs)) == len(columns.runs) or not (flops or (params and tokens)):
        return None
    if not all(
        0 < count < math.inf for column in (params, tokens, flops) for count in column or ()
    ):
        raise SatlabError(f"In {source}, every row needs params, tokens and flops above 0.")
    if params and flops and not tokens:  # The parameters tell which rows share a size.
        tokens = [c / (6 * n) for c, n in zip(flops, params, strict=True)]
    if not params or not tokens:
        return [Scale(count) for count in flops or ()]
    flops = flops or [6 * n * d for n, d in zip(params, tokens, strict=True)]
    return [Scale(*counts) for counts in zip(flops, params, tokens, strict=True)]


def _check_columns(columns: Sequence[Any], metrics: Sequence[str], source: str) -> None:
    names = list(map(str, columns))
    for name in (*KEYS, *metrics):
        if name not in names:
            raise SatlabError(f"{source} has no column {name}. {suggest(name, names)}")
        if names.count(name) > 1:
            raise SatlabError(f"{source} has two columns called {name}. Rename one.")


def _check_summaries(runs: Sequence[tuple[str, Seed]], source: str) -> None:
    """A row of means would count as a further seed that agrees with the others."""
    rows = Counter(arm for arm, _ in runs)
    for arm, seed in runs:
        for name in (seed, arm) if rows[arm] == 1 else (seed,):
            if re.fullmatch(SUMMARY, str(name).strip(" .:"), re.IGNORECASE):
                raise SatlabError(
                    f"{source} has a row for {name!r}, which looks like a summary of other rows. "
                    "Keep only one row for each run."
                )


def _check_repeats(arms: Iterable[Arm], source: str) -> None:
    runs = Counter((arm.label, row.seed) for arm in arms for row in arm.rows)
    for (arm, seed), count in runs.items():
        if count > 1:
            raise SatlabError(
                f"{source} has two rows for seed {seed} of {arm}. Keep one row for each run, and "
                "give each setting an arm of its own. Sizes need the columns params and tokens."
            )


def _check_spelling(arms: Iterable[Arm], source: str) -> None:
    """Refuse what looks like a misspelt arm, which would take a run out of its arm."""
    seen: dict[str, Arm] = {}
    for arm in arms:
        plain = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", arm.label).casefold())
        twin = seen.setdefault(plain, arm)
        if twin is not arm and arm.statuses.keys().isdisjoint(twin.statuses):
            raise SatlabError(
                f"{source} has the arms {twin.label!r} and {arm.label!r}, which share no seed. If "
                "they are one arm, spell them alike. Otherwise give them more distinct names."
            )


def _read_columns(path: Path, metrics: Sequence[str]) -> Columns:
    """Read the file as spreadsheets save it. A column's name matches in any case."""
    delimiter, lines = _read_lines(path)
    wanted = {name.casefold(): name for name in (*KEYS, *SCALES, *metrics)}
    header = [wanted.get(name.casefold(), name) for name in lines[0][1]] if lines else []
    _check_columns(header, metrics, str(path))
    records = []
    for line, fields in lines[1:]:
        if any(fields[len(header) :]):
            raise SatlabError(
                f"{path}, line {line}: the row has more fields than the header. Put quotes around "
                "a name or a number that holds a comma."
            )
        record = dict.fromkeys(header, "") | dict(zip(header, fields, strict=False))
        if lacking := [key for key in KEYS if not record[key]]:
            raise SatlabError(f"{path}, line {line}: the {lacking[0]} is empty. Fill it in.")
        records.append((line, record))
    runs = [(record["arm"], _seed(record["seed"])) for _, record in records]
    # With one row for each arm and seed there is no ladder, and such a column may hold anything.
    scales = [name for name in SCALES if name in header and len(set(runs)) < len(runs)]
    numbers = {}
    for name in (*metrics, *scales):
        cells = [(line, record[name]) for line, record in records]
        _check_marks(cells, delimiter, name, path)
        numbers[name] = _numbers(cells, name, path)
    return Columns(runs, numbers)


def _read_lines(path: Path) -> tuple[str, list[Line]]:
    """Returns the file's delimiter, and its lines from the header on that are not blank."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SatlabError(f'{path} is not in UTF-8. Save it as "CSV UTF-8".') from None
    except OSError as error:
        raise SatlabError(f"{path} cannot be read: {error.strerror}.") from None
    # A title, or Excel's line that names the delimiter, may stand before the header.
    delimiter, rows = read_delimited(io.StringIO(text), _is_header, lenient=True)
    try:
        return delimiter, [(row.line, [field.strip() for field in row.fields]) for row in rows]
    except MalformedRow as error:
        raise SatlabError(f"{path}, line {error.line}: {error}.") from None


def _is_header(names: list[str]) -> bool:
    return set(KEYS) <= {name.casefold() for name in names}


def _seed(text: str) -> int | str:
    """Read a seed as a number if it is one. A spreadsheet may write seed 1 as 1.0."""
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
        elif plain == "diverged":
            numbers.append(math.inf)
        elif re.fullmatch(NUMBER, plain):
            numbers.append(float(plain))
        else:
            raise SatlabError(
                f"{path}, line {line}: {metric} is {text!r}, which is not a plain number. "
                "Correct it, or leave it empty for a run without a result."
            )
    return numbers
