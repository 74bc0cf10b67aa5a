"""`datasets` and DuckDB, before and after a run."""

import pytest

from tests.support import commands, corpora
from tests.support.corpora import documents, write

pytestmark = pytest.mark.corpus


def run(llama, *arguments):
    status, said = commands.run("perplexity", *arguments, "--model", llama, "--keep-input")
    assert status == 0, said


def test_they_read_a_filtered_folder(llama, tmp_path):
    """A shard of each format loses all its rows."""
    import datasets
    import duckdb

    expected = {row["id"]: corpora.perplexity(llama, row["text"]) for row in documents(30)}
    least, most = corpora.between(expected.values())
    kept = sorted(n for n, x in expected.items() if least <= x <= most)
    worst = documents(1, max(expected, key=expected.get))
    for at, suffix in enumerate([".jsonl.gz", ".jsonl.zst", ".parquet"]):
        for name, rows in ("a", worst), ("b", documents(10, 10 * at)):
            write(tmp_path / f"in/{name}{suffix}", corpora.typed(rows) if at == 2 else rows)
    out, bounds = tmp_path / "out", ("--min-perplexity", least, "--max-perplexity", most)
    run(llama, tmp_path / "in", "-o", out, *bounds)

    columns = "select id, perplexity, meta.source from"
    query = f"{columns} '{out}/*.jsonl.*' union all {columns} '{out}/*.parquet' order by id"
    rows = [(n, pytest.approx(expected[n], 1e-4), "ab"[n % 2]) for n in kept]
    assert (
        duckdb.sql(query.replace(f"'{out}/*.jsonl.*'", f"read_json('{out}/*.jsonl.*')")).fetchall()
        == rows
    )

    loaded = [
        datasets.load_dataset(kind, data_files=f"{out}/{files}", cache_dir=tmp_path / "cache")[
            "train"
        ]
        for kind, files in [("json", "*.gz"), ("json", "*.zst"), ("parquet", "*.parquet")]
    ]
    assert [(x["id"], x["perplexity"], x["meta"]["source"]) for own in loaded for x in own] == rows
    assert loaded[2].features["seen"].dtype == "timestamp[ns, tz=UTC]"


def test_a_saved_data_set_keeps_its_features(llama, tmp_path):
    import datasets

    saved = datasets.Dataset.from_list([{"text": "Hi", "label": n % 2} for n in range(4)])
    saved = saved.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    saved.save_to_disk(tmp_path / "in", num_shards=2)
    run(llama, tmp_path / "in", "-o", tmp_path / "out")
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")["train"]
    assert loaded.select_columns(["text", "label"]).features == saved.features
    assert list(loaded["perplexity"]) == pytest.approx([corpora.perplexity(llama, "Hi")] * 4, 1e-4)
