"""Rows from Parquet and from Arrow, whose columns have types."""

import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from logitree.integrations.arrow_values import NotUtf8, values
from logitree.integrations.padding import unpadded
from logitree_cli.jobs.readers.rows import MAX_ROW, TOO_LONG, Bad, Reading, Row, Stored
from logitree_cli.jobs.readers.table import Records, is_blank, is_header, no_header, read_table

_ROWS = 256


def read_parquet(file: BinaryIO, reading: Reading) -> Iterator[Row | Bad]:
    reading.notice_unused("the file is Parquet", "--column", "--format")
    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return _rows(table.schema_arrow, table.iter_batches(_ROWS, use_threads=False), reading)


def read_arrow(file: BinaryIO, reading: Reading) -> Iterator[Row | Bad]:
    """A stream, as `datasets` saves one, or a file, which is also called Feather."""
    reading.notice_unused("the file is Arrow", "--column", "--format")
    file.seek(0)
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    table = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
    whole = map(table.get_batch, range(table.num_record_batches)) if is_file else table
    batches = (x.slice(at, _ROWS) for x in whole for at in range(0, len(x), _ROWS))
    return _rows(table.schema, batches, reading)


def _rows(schema: Any, batches: Iterator[Any], reading: Reading) -> Iterator[Row | Bad]:
    if not (is_header(schema.names, reading) or reading.filled):
        raise no_header(reading, ", ".join(schema.names), can_be_named=False)
    reading.on_schema(schema)
    latest, wrong, for_model = None, None, (reading.known | {"functions"}) - {"key"}

    def records() -> Records:
        nonlocal latest, wrong
        yield "the schema", schema.names
        number = 0
        for batch in (own for whole in batches for own in _within_limit(whole)):
            if batch is None:
                yield Bad(f"row {(number := number + 1)}", TOO_LONG, None)
                continue
            for at, cells in enumerate(zip(*map(values, batch.columns), strict=True)):
                latest, number = Stored(batch, at), number + 1
                wrong = next((n for n, x in enumerate(cells) if isinstance(x, NotUtf8)), None)
                if reading.keeps_blank or not is_blank(cells):
                    yield f"row {number}", cells
                else:
                    reading.notice("Blank rows are left out, and `i` does not count them")

    for row in read_table(records(), reading, keeps_blank=True):
        if isinstance(row, Row) and wrong is not None:
            yield Bad(row.place, f"the column {schema.names[wrong]!r} is not UTF-8", row.columns)
        elif isinstance(row, Row):
            asked = {name: unpadded(row.fields[name]) for name in row.fields.keys() & for_model}
            yield row._replace(fields=row.fields | asked, stored=latest)
        else:
            yield row


def _within_limit(batch: Any) -> Iterator[Any]:
    """In slices, with None for a row that is too long."""
    if batch.nbytes <= MAX_ROW:
        yield batch
        return
    for at in range(len(batch)):
        yield row if sum(map(_own_bytes, (row := batch.slice(at, 1)).columns)) <= MAX_ROW else None


def _own_bytes(column: Any) -> int:
    """A slice of views or of a dictionary counts what it shares with the others too."""
    if column.nbytes > MAX_ROW and re.search("view|dictionary", str(column.type)):
        return len(str(values(column)))
    return int(column.nbytes)
