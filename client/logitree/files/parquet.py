"""Rows from Parquet."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from logitree.files.rows import Reading, Row
from logitree.files.table import is_header, no_header, read_table


def read_parquet(file: BinaryIO, reading: Reading) -> Iterator[Row]:
    reading.notice_unused("the file is Parquet", "--column", "--format")
    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    if not (is_header(names := table.schema_arrow.names, reading) or reading.filled):
        raise no_header(reading, ", ".join(names))
    batches = (list(map(_values, b.columns)) for b in table.iter_batches(256))
    rows = enumerate(chain.from_iterable(zip(*batch, strict=True) for batch in batches), 1)
    records = ((f"row {number}", cells) for number, cells in rows)
    return read_table(chain([("the schema", names)], records), reading)


def _values(column: Any) -> Any:
    """Python has no nanoseconds, which is what pandas stores times in."""
    in_nanoseconds = getattr(column.type, "unit", None) == "ns"
    return (column.cast(pa.string()) if in_nanoseconds else column).to_pylist()
