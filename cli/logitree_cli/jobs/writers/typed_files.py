"""Turns a finished series of Arrow streams into one Parquet or Arrow file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from logitree.integrations import arrow_values
from logitree.integrations.padding import unpadded
from logitree_cli.jobs.writers.drafts import WriteError

_GROUP_BYTES = 1 << 24
SPARSE_KEYS = 256  # Objects that have more between them than each has are stored as JSON text.
FAILURES = pa.ArrowException, OverflowError, ValueError, msgspec.DecodeError


def convert(waiting: Path, file: BinaryIO, *, as_parquet: bool) -> None:
    schema = _unified(list(dict.fromkeys(table.schema for table in _tables(waiting))))
    try:
        writer = ParquetWriter(file, schema) if as_parquet else pa.ipc.new_stream(file, schema)
    except pa.ArrowNotImplementedError as error:
        raise WriteError(f"Parquet cannot hold a column ({error}): write .arrow") from None
    with writer:
        for group in _groups(_conformed(table, schema) for table in _tables(waiting)):
            writer.write_table(group)


def as_text(values: Sequence[Any]) -> Any:
    def text(value: Any) -> str | None:
        with suppress(msgspec.DecodeError):
            if isinstance(plain := msgspec.json.decode(msgspec.json.encode(value)), str | None):
                return plain
        return msgspec.json.encode(value).decode()

    return pa.array(list(map(text, values)), pa.string())


def count_keys(kind: Any) -> int:
    below = sum(count_keys(kind.field(at).type) for at in range(kind.num_fields))
    return below + kind.num_fields * isinstance(kind, pa.StructType)  # type: ignore[no-any-return]


def _tables(waiting: Path) -> Iterator[Any]:
    with pa.OSFile(str(waiting)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def _unified(schemas: Sequence[Any]) -> Any:
    kinds: dict[str, dict[Any, None]] = {}
    for field in (field for schema in schemas for field in schema):
        kinds.setdefault(field.name, {})[field.type] = None
    kinds["format_version"] = kinds.pop("format_version")
    return pa.schema({name: _common(list(own)) for name, own in kinds.items()}, schemas[0].metadata)


def _common(kinds: Sequence[Any]) -> Any:
    common, most = kinds[0], max(SPARSE_KEYS, 2 * max(map(count_keys, kinds)))
    try:
        for kind in kinds[1:]:
            both = [pa.schema({"": own}) for own in (common, kind)]
            common = pa.unify_schemas(both, promote_options="permissive").types[0]
            if count_keys(common) > most:
                return pa.string()
    except pa.ArrowException:
        return pa.string()
    return common


def _conformed(table: Any, schema: Any) -> Any:
    names = set(table.schema.names)

    def column(name: str, kind: Any) -> Any:
        if name not in names:
            return pa.nulls(len(table), kind)
        if (own := table.column(name)).type == kind:
            return own
        try:
            if kind == pa.string():
                return as_text(list(map(unpadded, arrow_values.values(own))))
            return pa.array(own.to_pylist(), kind)
        except FAILURES as error:
            raise WriteError(
                f"the column {name!r} has no one type ({error}): write .jsonl"
            ) from None

    return pa.table(list(map(column, schema.names, schema.types)), schema=schema)


def _groups(tables: Iterator[Any]) -> Iterator[Any]:
    held, size = [], 0
    for table in filter(len, tables):
        held.append(table)
        if (size := size + table.nbytes) >= _GROUP_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)
