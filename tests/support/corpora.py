"""Shards as people publish them, written and read by other code than ours."""

import gzip
import json
import math
import random
from datetime import UTC, datetime

import pyarrow as pa
from pyarrow import parquet

from tests.support import oracle, tokenizers

WORDS = "the capital is Paris I like basketball yes no é 🦊 fox".split()  # noqa: SIM905


def documents(count, start=0, words=8):
    def document(n):
        own = random.Random(n)
        text = " ".join(own.choices(WORDS, k=own.randint(1, words)))
        return {"id": n, "text": text, "meta": {"source": "ab"[n % 2], "tags": ["x"] * (n % 3 + 1)}}

    return [document(n) for n in range(start, start + count)]


def typed(rows):
    """With a column of each type that JSON lacks."""
    count = len(rows)
    return (
        pa.Table.from_pylist(rows)
        .append_column("seen", pa.array(range(count), pa.timestamp("ns", "UTC")))
        .append_column("blob", pa.array([bytes([n % 256, 255]) for n in range(count)]))
        .append_column("small", pa.array([n % 100 for n in range(count)], pa.int8()))
        .append_column("days", pa.array([[datetime(2020, 1, 2, tzinfo=UTC)]] * count))
        .append_column("kind", pa.array(["web"] * count).dictionary_encode())
    )


def write(path, rows):
    """Rows, a table, or bytes, as the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".parquet", ".arrow") and not isinstance(rows, bytes):
        table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
        if path.suffix == ".parquet":
            parquet.write_table(table, path)
        else:
            with pa.ipc.new_stream(str(path), table.schema) as writer:
                writer.write_table(table)
        return path
    data = rows if isinstance(rows, bytes) else lines(rows)
    pack = {".gz": gzip.compress, ".zst": lambda x: pa.compress(x, "zstd", asbytes=True)}
    path.write_bytes(pack.get(path.suffix, bytes)(data))
    return path


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(path):
    is_parquet = path.suffix == ".parquet"
    return parquet.read_table(path) if is_parquet else pa.ipc.open_stream(str(path)).read_all()


def read(path):
    if path.suffix in (".parquet", ".arrow"):
        whole = table(path)
        return whole.drop_columns({"seen"} & {*whole.column_names}).to_pylist()
    data = (
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else pa.input_stream(path).read()
    )
    return [json.loads(line) for line in data.splitlines()]


def shards(folder):
    """All that a reader would see, by name, as bytes."""
    found = {str(x.relative_to(folder)): x for x in sorted(folder.rglob("*")) if x.is_file()}
    return {name: x.read_bytes() for name, x in found.items() if "/." not in f"/{name}"}


def perplexity(llama, text):
    """By the oracle, of a text that fits one window."""
    start, *ids = tokenizers.sentencepiece().encode(text).ids
    return math.exp(-oracle.score_pair(llama, [start], ids)["sum"] / len(ids))


def between(values):
    """Bounds that keep the middle half, and lie far from any value."""
    values = sorted(set(values))
    return [math.sqrt(values[at] * values[at + 1]) for at in (len(values) // 4, -len(values) // 4)]
