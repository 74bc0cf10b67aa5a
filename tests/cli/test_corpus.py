"""A folder in, and a folder out."""

import json
import os

import pyarrow as pa
import pytest
from pyarrow import fs

from logitree_cli.jobs.locations import Location
from tests.support import corpora
from tests.support.commands import read_csv, run
from tests.support.corpora import documents, read, write

NAMES = "a.jsonl.gz", "b.jsonl.zst", "deep/c.parquet", "d.arrow", "e.json.gz"


@pytest.fixture
def corpus(tmp_path):
    for at, name in enumerate(NAMES):
        rows = documents(8, 8 * at)
        write(tmp_path / "in" / name, corpora.typed(rows) if name in NAMES[2:4] else rows)
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_mixed_shards_are_filtered_by_one_command(folder, corpus, out, llama):
    expected = {row["id"]: corpora.perplexity(llama, row["text"]) for row in documents(40)}
    least, most = corpora.between(expected.values())
    bounds = "--min-perplexity", least, "--max-perplexity", most
    ran = folder.run("perplexity", corpus, "-o", out, "--keep-input", *bounds)
    kept = [n for n, x in expected.items() if least <= x <= most]
    rows = [row for name in NAMES for row in read(out / name)]
    assert set(corpora.shards(out)) == set(NAMES) and 10 < len(kept) < 30
    assert [(row["id"], row["i"]) for row in rows] == [(n, n % 8) for n in kept]
    assert [row["perplexity"] for row in rows] == pytest.approx([expected[n] for n in kept], 1e-4)
    assert all(row.items() >= documents(1, row["id"])[0].items() for row in rows)
    assert (ran.summary["rows"], ran.summary["kept"]) == (40, len(kept))
    assert ran.summary["quantiles"]["0.5"] == pytest.approx(sorted(expected.values())[19], 0.006)
    assert f"Rows kept: {len(kept)} of 40" in ran.said
    for name in NAMES[2:4]:
        source, made = corpora.table(corpus / name), corpora.table(out / name)
        assert made.select(source.column_names).equals(source.take(made["i"]))


@pytest.mark.parametrize("command", ["perplexity", "score", "choose", "generate"])
@pytest.mark.parametrize("keep", [[], ["--keep-input"]])
def test_every_shard_has_the_same_columns(folder, tmp_path, out, command, keep):
    """Whether it is empty, or its rows are too long, or all of them are bad."""
    row = {
        "key": "k",
        "prompt": "Hi",
        "continuation": " yes",
        "choices": [" a"],
        "text": "Hi",
        "sum": b"1",
    }
    usual = pa.Table.from_pylist([row])
    shards = {"a": usual[:0], "b": usual, "c": [row | {"prompt": "é " * 400}]}
    shards["d"] = pa.Table.from_pylist([row | {"prompt": None, "text": None}], usual.schema)
    for name, rows in shards.items():
        write(tmp_path / f"in/{name}.parquet", rows)
    brief = ["--max-tokens", 1] * (command == "generate")
    assert folder.run(command, tmp_path / "in", "-o", out, "--on-error=skip", *keep, *brief).summary
    tables = [corpora.table(out / f"{name}.parquet") for name in shards]
    assert [len(table) for table in tables] == [0, 1, command != "generate", 0]
    types = [dict(zip(x.schema.names, x.schema.types, strict=True)) for x in tables]
    assert all(own == types[1] for own in types) and pa.null() not in types[1].values()


def test_the_same_command_does_only_what_is_missing(folder, corpus, out):
    command = "perplexity", corpus, "-o", out
    first, whole = folder.run(*command), corpora.shards(out)
    stamps = {name: (out / name).stat().st_ino for name in NAMES}
    again = folder.run(*command)
    assert "has already: 5 of 5" in again.said and again.summary["rows"] == 40
    assert again.summary["quantiles"] == first.summary["quantiles"]
    (out / NAMES[0]).unlink()
    (out / NAMES[1]).write_bytes(whole[NAMES[1]][:-1])
    assert "has already: 3 of 5" in folder.run(*command).said and corpora.shards(out) == whole
    assert all((out / name).stat().st_ino == stamps[name] for name in NAMES[2:])
    write(corpus / NAMES[0], documents(3, 100))
    assert folder.run(*command).summary["rows"] == 35
    assert [row["id"] for row in read(out / NAMES[0])] == [100, 101, 102]


def test_a_folder_never_mixes_two_runs(folder, corpus, out, gpt2):
    command = "perplexity", corpus, "-o", out
    folder.run(*command, "--shard", "0/2", "--window", 8)
    before = corpora.shards(out)
    for other in [], ["--shard", "1/2"]:
        assert "was made with --window 8: do the same" in folder.refusal(*command, *other)
        status, said = run(*command, *other, "--window", 8, "--model", gpt2)
        assert status == 1 and said.count("fingerprint") == 2
    assert "made without --keep-input" in folder.refusal(*command, "--window=8", "--keep-input")
    assert corpora.shards(out) == before
    assert folder.run(*command, "--overwrite").summary["shards"] == 5


def test_what_is_not_ours_is_not_replaced(folder, corpus, out):
    write(out / NAMES[0], b"mine")
    assert "a.jsonl.gz exists: pass --overwrite" in folder.refusal("perplexity", corpus, "-o", out)
    for inputs in corpus, corpus / NAMES[0], corpus / "*.gz":
        assert "input" in folder.refusal("perplexity", inputs, "-o", corpus, "--overwrite")
    write(corpus / "x.txt", b"Hi")
    write(corpus / "x.txt.jsonl", documents(1))
    assert "would both give" in folder.refusal("perplexity", corpus, "-o", out, "--overwrite")


@pytest.mark.parametrize(
    ("record", "cause"), [(b"{", "is damaged"), (b'{"format_version": 9}', "has format 9")]
)
def test_a_record_that_cannot_be_read(folder, corpus, out, record, cause):
    folder.run("perplexity", corpus / NAMES[0], "-o", f"{out}/")
    (out / f".logitree/{NAMES[0]}.done").write_bytes(record)
    assert cause in folder.refusal("perplexity", corpus, "-o", out)


def test_the_tasks_of_an_array_share_the_shards(folder, corpus, out, tmp_path):
    parts = [
        folder.run("perplexity", corpus, "-o", out, f"--shard={n}/6").summary for n in range(6)
    ]
    folder.run("perplexity", corpus, "-o", tmp_path / "whole")
    assert [part["rows"] for part in parts] == [8, 8, 8, 8, 8, 0]
    assert corpora.shards(out) == corpora.shards(tmp_path / "whole")


def test_a_shard_appears_whole_or_not_at_all(folder, tmp_path, out):
    """The bad row is in the second batch of the second shard, and the first does not wait."""
    write(tmp_path / "in/a.jsonl", documents(2))
    write(tmp_path / "in/b.jsonl", [*documents(300, words=1), {"text": None}])
    said = folder.refusal(*(command := ("perplexity", tmp_path / "in", "-o", out)))
    assert "b.jsonl: line 301: text must be a string" in said and "--on-error skip" in said
    assert list(corpora.shards(out)) == ["a.jsonl"] and not list(out.rglob("*.draft"))
    summary = folder.run(*command, "--on-error", "skip").summary
    assert (summary["rows"], summary["rejected"]) == (302, 1)
    assert [row["i"] for row in read(out / ".logitree/b.jsonl.rejects")] == [300]


def test_a_damaged_shard_holds_up_no_other(server, corpus, out):
    whole = {name: (corpus / name).read_bytes() for name in NAMES}
    for name in NAMES[:4]:
        (corpus / name).write_bytes(whole[name][:-30])
    (corpus / "f.jsonl.zst").touch()
    command = "perplexity", corpus, "-o", out, "--url", server.url(), "--on-error", "skip"
    status, said = run(*command)
    assert status == 1 and said.count("is cut short") == 4 and "the file is empty" in said
    assert set(corpora.shards(out)) == {NAMES[4]}
    (corpus / "f.jsonl.zst").unlink()
    for name in NAMES[:4]:
        (corpus / name).write_bytes(whole[name])
    assert run(*command)[0] == 0 and set(corpora.shards(out)) == set(NAMES)


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        (["in/*.gz"], ["a.jsonl.gz", "e.json.gz"]),
        (["in/**/[bc].*"], ["b.jsonl.zst", "deep/c.parquet"]),
        (["i?/de*"], ["in/deep/c.parquet"]),
        (["in/d.arrow", "in/deep", "./in/deep/../d.arrow"], ["d.arrow", "deep/c.parquet"]),
    ],
)
def test_globs_and_several_inputs(folder, corpus, out, monkeypatch, inputs, names):
    monkeypatch.chdir(corpus.parent)
    assert folder.run("perplexity", *inputs, "-o", "out").summary["rows"] == 8 * len(names)
    assert list(corpora.shards(out)) == names


def test_what_a_folder_holds_beside_its_shards(folder, tmp_path):
    for name in "README.md", "state.json", "dataset_info.json", "_SUCCESS", ".x.jsonl", "a.zip":
        write(tmp_path / "in [1]" / name, b"{}")
    write(tmp_path / "in [1]/cache-f6c37b68d8df6ccd.arrow", documents(1))  # From `Dataset.map`.
    write(tmp_path / "in [1]/story.TXT.gz", b"Once upon a time")
    write(tmp_path / "in [1]/sheet.csv", b"Text;n\nHi;1\n")
    for _ in range(2):  # The output is inside, and is no input the second time.
        ran = folder.run("perplexity", tmp_path / "in [1]", "-o", out := tmp_path / "in [1]/out")
        assert ran.summary["rows"] == 2 and "left out: ['README.md', 'a.zip']" in ran.said
    assert set(corpora.shards(out)) == {"sheet.csv", "story.TXT.jsonl.gz"}
    assert read_csv(out / "sheet.csv")[0]["Text"] == "Hi"


def test_a_corpus_into_one_file_or_onto_standard_output(folder, corpus, tmp_path):
    rows = folder.run("perplexity", corpus / "*.gz", corpus / "b.jsonl.zst").rows
    assert [row["id"] for row in rows] == [*range(8), *range(32, 40), *range(8, 16)]
    folder.run("perplexity", corpus, "-o", tmp_path / "all.parquet", "--keep-input")
    table = corpora.table(tmp_path / "all.parquet")
    assert table["i"].to_pylist() == list(range(40)) and table["blob"].null_count == 24
    assert sorted(table["meta"].to_pylist(), key=str) == sorted(
        (x["meta"] for x in documents(40)), key=str
    )


def test_another_file_system(folder, corpus, out, tmp_path, monkeypatch):
    """It has no path of this machine, so only pyarrow's own calls can reach it."""
    store, local = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), Location.of

    def located(text):
        is_ours = text.startswith("store://")
        return Location(text, text.removeprefix("store://"), store) if is_ours else local(text)

    monkeypatch.setattr(Location, "of", located)
    for _ in range(2):
        assert folder.run("perplexity", "store://in", "-o", "store://far").summary["rows"] == 40
    folder.run("perplexity", f"file://{corpus}", "-o", f"file://{out}")
    assert corpora.shards(out) == corpora.shards(tmp_path / "far")
    folder.run("perplexity", "store://in/a.*", "-o", "store://far/one.jsonl.gz")
    assert read(tmp_path / "far/one.jsonl.gz") == read(out / NAMES[0])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("nowhere/*.jsonl", "has no file to read"),
        ("in nowhere", "nowhere does not exist"),
        ("in -", "standard input cannot be read along with files"),
        ("nope://key:secret@bucket/x", "cannot open nope://bucket/x"),
        ("in --min-perplexity 9 --max-perplexity 8", "no row is between"),
        ("in -o out --ray", "--ray has no --url"),
        ("in/d.arrow --shard 1/2", "--shard deals out whole files"),
    ],
)
def test_refusals(folder, corpus, monkeypatch, flags, cause):
    monkeypatch.chdir(corpus.parent)
    assert cause in (said := folder.refusal("perplexity", *flags.split())) and "secret" not in said


def test_a_summary_may_be_written_again_but_replaces_nothing_else(server, corpus, out, tmp_path):
    command = "perplexity", corpus, "-o", out, "--url", server.url(), "--summary"
    assert [run(*command, corpus / "s.json")[0] for _ in range(2)] == [0, 0]
    assert json.loads((corpus / "s.json").read_text())["shards"] == 5
    assert "exists" in run(*command, write(tmp_path / "mine.json", b"{}"))[1]


def test_a_name_that_is_not_utf_8_is_refused_by_name(folder, tmp_path, out):
    write(tmp_path / "in" / os.fsdecode(b"caf\xe9.jsonl"), documents(1))
    assert "caf" in folder.refusal("perplexity", tmp_path / "in", "-o", out)


def test_links_lose_and_double_no_rows(server, folder, tmp_path, out):
    far = write(tmp_path / "far.jsonl", documents(1))
    top = write(tmp_path / "in/v2/a.jsonl", documents(2)).parent.parent
    for name, target in {"b.jsonl": far, "latest": "v2", "v2/up": "..", "v2/top": top}.items():
        (top / name).symlink_to(target)
    assert folder.run("perplexity", top, "-o", out).summary["rows"] == 3
    far.unlink()
    far.symlink_to(far)
    assert folder.run("perplexity", top, "-o", out).summary["rows"] == 3
    assert len(read(out / "b.jsonl")) == 1
    for inputs in top, top / "*.jsonl":
        assert "b.jsonl: Too many levels" in folder.refusal("perplexity", inputs)
    status, said = run("perplexity", top, "-o", f"{out}2", "--url", server.url(), "--on-error=skip")
    assert status == 1 and "shards that could not be read: 1" in said


def test_the_results_of_another_input_are_kept(folder, tmp_path, out):
    write(tmp_path / "first/0.jsonl", documents(2))
    write(tmp_path / "second/0.jsonl", documents(3, 5))
    folder.run("perplexity", tmp_path / "first", "-o", out)
    assert "first/0.jsonl, not" in folder.refusal("perplexity", tmp_path / "second", "-o", out)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert "has already: 1 of 1" in folder.run("perplexity", moved, "-o", out).said
    (moved / "0.jsonl").rename(moved / "1.jsonl")
    assert "not in this summary: ['0.jsonl']" in folder.run("perplexity", moved, "-o", out).said
    assert [row["id"] for row in read(out / "0.jsonl")] == [0, 1]


def test_blank_rows_of_parquet_are_not_lost(folder, tmp_path, out):
    file = write(tmp_path / "in/a.parquet", pa.table({"text": ["Hi", None, "", "yes"]}))
    assert "Blank rows are left out" in folder.run("perplexity", file).said
    assert "row 2: text must be" in folder.refusal("perplexity", file.parent, "-o", out)
    ran = folder.run("perplexity", file, "--on-error=skip", "--rejects", tmp_path / "bad")
    assert [row["i"] for row in ran.rows] == [0, 2, 3] and ran.summary["rejected"] == 1


def test_a_cell_that_python_cannot_hold_spoils_no_shard(folder, tmp_path, out):
    nanoseconds, days = pa.timestamp("ns"), pa.date32()
    source = pa.table(
        {
            "text": pa.array([b"Hi", b"\xff"]).view(pa.string()),
            "day": pa.array([-719528, 0], days),  # The first of the year 0.
            "deep": pa.array([{"on": [2**31 - 1]}, None], pa.struct({"on": pa.list_(days)})),
            "map": pa.array([[("at", 1)], None], pa.map_(pa.string(), nanoseconds)),
            "one": pa.array([[1], [2]], pa.list_(nanoseconds, 1)),
        }
    )
    file = write(tmp_path / "in/a.arrow", source)
    folder.run("perplexity", file.parent, "-o", out, "--keep-input", "--on-error=skip")
    assert corpora.table(out / "a.arrow").select(source.column_names).equals(source[:1])
    [bad] = read(out / ".logitree/a.arrow.rejects")
    assert (bad["cause"], bad["row"]["text"]) == ("the column 'text' is not UTF-8", "\\xff")
    [row] = folder.run("perplexity", write(file, source[:1])).rows
    assert (row["day"], row["map"]) == ("0000-01-01", [["at", "1970-01-01 00:00:00.000000001"]])


def test_shards_of_other_types_into_one_file(folder, tmp_path):
    command = "perplexity", tmp_path / "in", "-o", tmp_path / "all.parquet", "--keep-input"
    write(tmp_path / "in/a.arrow", pa.table({"text": ["a"], "at": pa.array([1], "timestamp[ns]")}))
    write(tmp_path / "in/b.arrow", [{"text": "b", "at": "noon"}])
    folder.run(*command)
    assert [row["at"] for row in read(command[3])] == ["1970-01-01 00:00:00.000000001", "noon"]
    write(tmp_path / "in/b.arrow", [{"text": "b", "span": pa.MonthDayNano([1, 2, 3])}])
    assert "Parquet cannot hold a column" in folder.refusal(*command, "--overwrite")


def test_a_row_of_views_is_stored_without_the_rest_of_its_batch(folder, tmp_path, out):
    view, pages = pa.string_view(), ["x" * 20, "y" * 100_000]
    inside = pa.array([[page] for page in pages], pa.list_(view))
    source = pa.table({"text": ["Hi", None], "page": pa.array(pages, view), "pages": inside})
    folder.run("perplexity", write(tmp_path / "a.arrow", source), f"-o{out}/", "--on-error=skip")
    assert corpora.table(out / "a.arrow").select(["page", "pages"]) == source.select([1, 2])[:1]
    assert (out / "a.arrow").stat().st_size < 10_000
