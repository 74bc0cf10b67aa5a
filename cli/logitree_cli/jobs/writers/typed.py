"""Rows as Arrow, in which every column has its type. Each batch is a stream of its own."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any

import msgspec
import pyarrow as pa

from logitree.core import arrow
from logitree.integrations.arrow_values import retyped
from logitree_cli.jobs.writers.layout import FORMAT_VERSION, Cell, Layout, Line
from logitree_cli.jobs.writers.typed_files import FAILURES, SPARSE_KEYS, as_text, count_keys


def encode(lines: Sequence[Line], layout: Layout) -> bytes:
    """Rows that are not kept still say which columns there are."""
    runs = groupby(lines, lambda line: line.stored and id(line.stored.batch))
    return b"".join(_stream(_table(list(run), layout)) for _, run in runs)


def encode_none(layout: Layout, copied: Any = None) -> bytes:
    """The columns of no rows. `copied` is the schema of the input's own."""
    fields = dict(_own_types(layout.declared))
    for field in copied or ():
        fields[layout.free_name(field.name, fields) if field.name != "key" else "key"] = field.type
    schema = pa.schema(fields | {"format_version": pa.int64()}, copied and copied.metadata)
    return _stream(schema.empty_table())


@cache
def _own_types(declared: tuple[type[msgspec.Struct], ...]) -> dict[str, Any]:
    types = (x for struct in declared for x in arrow.types(struct).items())
    return {name: kind for name, kind in types if kind is not None}


def _table(lines: Sequence[Line], layout: Layout) -> Any:
    kept, own = [line for line in lines if line.is_kept], _own_types(layout.declared)
    source = _stored_rows(kept, lines[0].stored.batch) if lines[0].stored else None
    examples = {name: x for line in lines for name, x in line.row.items()}
    first, columns = ["i", *["key"] * ("key" in examples), *own], {}
    for name in dict.fromkeys([*first, *examples]):
        values = [line.row.get(name) for line in kept]
        if source is not None and isinstance(cell := examples.get(name), Cell):
            columns[name] = _compact(source.column(cell.column))
        elif name in own:
            columns[name] = pa.array(msgspec.to_builtins(values), own[name])
        else:
            columns[name] = _inferred(values or [examples[name]])[: len(values)]
    columns["format_version"] = pa.array([FORMAT_VERSION] * len(kept), pa.int64())
    return pa.table(columns, metadata=None if source is None else source.schema.metadata)


def _stored_rows(lines: Sequence[Line], batch: Any) -> Any:
    """By slices, which every type has."""
    places = [line.stored.at for line in lines if line.stored]
    runs = (list(run) for _, run in groupby(enumerate(places), lambda x: x[1] - x[0]))
    slices = [batch.slice(run[0][1], len(run)) for run in runs]
    return pa.Table.from_batches(slices, batch.schema).combine_chunks()


def _compact(column: Any) -> Any:
    """A slice of views, as Polars writes them, would be stored with all of its batch's text."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    own = retyped(column, lambda kind: next((y for x, y in plain.items() if x == kind), kind))
    if own is column or not own.chunks:
        return column
    return pa.concat_arrays(own.chunks).cast(column.type)  # Which copies only what is in use.


def _inferred(values: Sequence[Any]) -> Any:
    """Of JSON's values, or of cells. Those that share no type become JSON text."""
    with suppress(*FAILURES):
        plain = [msgspec.json.decode(x) if isinstance(x, msgspec.Raw) else x for x in values]
        is_mixed = {bool, float} <= set(map(type, plain))  # Arrow would make 1.0 of true.
        if not is_mixed and _can_be_stored(pa.infer_type(plain), plain):
            return pa.array(plain)
    return as_text(values)


def _can_be_stored(kind: Any, values: Sequence[Any]) -> bool:
    """Parquet has no object without fields, and gives every row the keys of all."""
    if (keys := count_keys(kind)) > SPARSE_KEYS:
        present = msgspec.json.encode(values).count(b'":')
        if keys * len(values) > 2 * present:
            return False
    return "struct<>" not in str(kind)


def _stream(table: Any) -> bytes:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
