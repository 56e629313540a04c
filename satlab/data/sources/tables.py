"""Read documents from the rows of tables: CSV, TSV, Parquet and Arrow.

Of Parquet and Arrow, only the columns in use are decoded, or downloaded.
"""

import csv
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

from satlab.data.sources.columns import TOO_LONG, BadRecord, Columns
from satlab.data.sources.opening import Location, compression_of, open_bytes, open_stored
from satlab.data.sources.text import MAX_RECORD_CHARS, Records
from satlab.data.sources.text_formats import Rows, TextFile
from satlab.delimited import MalformedRow, read_delimited
from satlab.errors import SatlabError, summarise

BATCH_ROWS = 64
ARROW_FILE = b"ARROW1"  # An Arrow stream has no such start.


def read_csv(file: TextFile, default_separator: str, columns: Columns) -> Rows:
    given, quotes = file.options.separator, file.options.quotes
    if given and (len(given) != 1 or given in '\n\r"'):
        raise SatlabError(
            f"data.separator={given!r} cannot separate the fields of {file.path}. "
            "Give one character, such as ; or \\t."
        )
    csv.field_size_limit(MAX_RECORD_CHARS)
    separator, rows = read_delimited(
        (text for _, text in file.lines()),
        columns.are_among,
        delimiter=given,
        default=default_separator,
        quotes=quotes is not False,
    )
    header = None
    try:
        for line, fields, texts in rows:
            if header is None:
                header = [name.strip() for name in fields]
                _check_header(header, columns)
                continue
            if len(fields) < len(header) or any(fields[len(header) :]):
                raise BadRecord(
                    f"the row has {len(fields)} fields, and the header {len(header)}. "
                    f"Put quotes around a field that holds {separator!r} or a line break."
                )
            if separator == "\t" and quotes is None:
                _check_quote(texts, len(header))
            yield line, dict(zip(header, fields, strict=False))
    except BadRecord as bad:
        raise file.fault(line, bad) from None
    except MalformedRow as error:
        reason = (
            f"this is not valid CSV ({error}). Close each quote and double those in text, "
            "or set data.quotes=false if quotes are only text."
        )
        raise file.fault(error.line, TOO_LONG if "field limit" in str(error) else reason) from None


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


def read_columnar(path: Location, file_format: str, columns: Columns) -> Records:
    import pyarrow

    with ExitStack() as stack:
        if compression_of(path):  # These formats need to seek.
            file = stack.enter_context(tempfile.TemporaryFile())
            with open_bytes(path) as packed:
                shutil.copyfileobj(packed, file)
            file.seek(0)
        else:
            file = stack.enter_context(open_stored(path, reads_ahead=file_format == "arrow"))
        batches = _parquet(file, columns) if file_format == "parquet" else _arrow(file)
        try:
            yield from documents_of(batches, columns, path)
        except (pyarrow.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # Arrow's own have no number.
                raise
            raise SatlabError(
                f"{path} could not be read ({summarise(error)}). Repair or remove it."
            ) from None


def _parquet(file: IO[bytes], columns: Columns) -> Iterator[Any]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, pre_buffer=False)
    names = list(columns.locate(table.schema_arrow.names).values())
    yield from table.iter_batches(BATCH_ROWS, columns=names, use_threads=False)


def _arrow(file: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ipc

    is_stream = file.read(len(ARROW_FILE)) != ARROW_FILE
    file.seek(0)
    if is_stream:
        batches = ipc.open_stream(file)
    else:
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        yield from (batch.slice(at, BATCH_ROWS) for at in range(0, len(batch), BATCH_ROWS))


def documents_of(batches: Iterator[Any], columns: Columns, where: Location) -> Records:
    number = 1
    try:
        for batch in batches:
            names = list(columns.locate(batch.column_names).values())
            for row in batch.select(names).to_pylist():
                yield columns.document(row)
                number += 1
    except BadRecord as bad:
        raise SatlabError(f"{where}, row {number}: {bad}") from None
