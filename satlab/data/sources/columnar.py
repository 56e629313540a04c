"""Read Parquet and Arrow files. Only the columns in use are decoded, or downloaded."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

from satlab.data.sources.columns import BadRecord, Columns
from satlab.data.sources.opening import Location, compression_of, open_bytes, open_stored
from satlab.data.sources.text import Records
from satlab.errors import SatlabError, summarise

BATCH_ROWS = 64
ARROW_FILE = b"ARROW1"  # An Arrow stream has no such start.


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
