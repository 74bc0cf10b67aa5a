"""Rows from Parquet and from Arrow, whose columns have types."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from logitree.files.rows import Bad, Reading, Row, Stored
from logitree.files.table import is_header, no_header, read_table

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
    latest = None

    def records() -> Iterator[tuple[str, Any]]:
        nonlocal latest
        yield "the schema", schema.names
        number = 0
        for batch in batches:
            for at, cells in enumerate(zip(*map(_values, batch.columns), strict=True)):
                latest, number = Stored(batch, at), number + 1
                yield f"row {number}", cells

    for row in read_table(records(), reading):
        yield row if isinstance(row, Bad) else row._replace(stored=latest)


def _values(column: Any) -> Any:
    kind = _without_nanoseconds(column.type)
    return (column if kind == column.type else column.cast(kind)).to_pylist()


def _without_nanoseconds(kind: Any) -> Any:
    """Python has none, and pandas stores its times in them. They are read as text."""
    if pa.types.is_struct(kind):
        return pa.struct([x.with_type(_without_nanoseconds(x.type)) for x in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = _without_nanoseconds(kind.value_type)
        return kind if item == kind.value_type else pa.large_list(item)
    return pa.string() if getattr(kind, "unit", None) == "ns" else kind
