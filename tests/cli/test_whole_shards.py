"""No shard and no row goes missing or changes, and none is taken for what it is not."""

import gzip
import json
import sys
import tracemalloc

import openpyxl
import pyarrow as pa
import pytest

from tests.support import corpora
from tests.support.commands import read_csv, run
from tests.support.corpora import documents, lines, read, write

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


@pytest.fixture
def skipping(folder, tmp_path):
    """Which of a shard's rows have results, and its rejects."""

    def of(path):
        out = tmp_path / "out"
        ran = folder.run("perplexity", path, "-o", f"{out}/", "--on-error=skip", "--keep-input")
        assert ran.summary, ran.said
        rows = folder.run("perplexity", out).rows
        rejects = out / f".logitree/{path.name}.rejects"
        return [int(row["input_i"]) for row in rows], read(rejects) if rejects.exists() else []

    return of


def test_a_file_named_state_is_a_shard_unless_datasets_wrote_it(folder, tmp_path):
    for name in "city.json", "state.json", "other/dataset_info.json":
        write(tmp_path / "s" / name, documents(2))
    write(tmp_path / "s/dataset_info.json", b'{"city": {"file_name": "city.json"}}')
    write(tmp_path / "s/saved/state.json", b'{\n  "_data_files": []\n}')
    assert folder.run("perplexity", tmp_path / "s").summary["rows"] == 6


@pytest.mark.parametrize("name", ["x.parquet", "x.arrow", "x.feather", "x.xlsx"])
def test_an_empty_file_of_a_binary_format_is_damaged(folder, tmp_path, name):
    write(tmp_path / "s/a.jsonl", documents(1))
    write(tmp_path / "s" / name, b"")
    said = folder.refusal("perplexity", tmp_path / "s", "-o", tmp_path / "out")
    assert f"{name}: cannot read the file" in said and "damaged" in said


def test_a_shards_cells_go_out_as_they_came(folder, tmp_path):
    texts = ["@user hello", "- an item", "=1+1", "+44"]
    file = write(
        tmp_path / "in/a.csv", "\n".join(["prompt,-n", *(f"{x},{x}" for x in texts)]).encode()
    )
    flags = "--keep-input", "--choices", "=a", "=b"
    folder.run("choose", file.parent, "-o", tmp_path / "out", *flags)
    rows = read_csv(tmp_path / "out/a.csv")
    assert [x["prompt"] for x in rows] == [x["-n"] for x in rows] == texts
    assert all(x["choice"].startswith("'=") for x in rows)
    folder.run("choose", file, "-o", tmp_path / "one.csv", *flags)
    assert [x["prompt"] for x in read_csv(tmp_path / "one.csv")] == [f"'{x}" for x in texts]


def test_a_json_shard_stays_an_array_or_lines(folder, tmp_path):
    rows = documents(2)
    for name, data in {"a.json": rows, "b.json.gz": {"requests": rows}, "c.json": []}.items():
        write(tmp_path / "in" / name, json.dumps(data).encode())
    write(tmp_path / "in/d.json", rows)
    folder.run("perplexity", tmp_path / "in", "-o", out := tmp_path / "out")
    a, b, c, _ = corpora.shards(out).values()
    assert json.loads(a) == json.loads(gzip.decompress(b)) == read(out / "d.json")
    assert [row["id"] for row in json.loads(a)] == [0, 1] and json.loads(c) == []


HUGE = {
    "jsonl": (b'{"text": "a"}\n{"text": "', b"word ", b'"}\n{"text": "b"}\n'),
    "json": (b'[{"text": "a"}, {"text": "', b'wo\\"]', b'"}, {"text": "b"}]'),
    "csv": (b'text\na\n"', b"word ", b"\nb\n"),
    "tsv": (b'text\tn\na\t1\n"', b"word " * 199 + b'a""b\n', b'"\t2\nb\t3\n'),
}


@pytest.mark.parametrize(
    "suffix", ["jsonl", *(pytest.param(x, marks=pytest.mark.thorough) for x in list(HUGE)[1:])]
)
def test_a_row_past_the_limit_is_a_bad_row(folder, skipping, tmp_path, suffix):
    before, piece, after = HUGE[suffix]
    with zstd.open(path := tmp_path / f"x.{suffix}.zst", "wb") as file:
        for data in before, *[piece * (10**6 // len(piece))] * 300, after:
            file.write(data)
    tracemalloc.start()
    try:
        scored, [bad] = skipping(path)
        assert tracemalloc.get_traced_memory()[1] < (290e6 if suffix != "tsv" else 700e6)
    finally:
        tracemalloc.stop()
    assert scored == [0, 2] and "limit of 134,217,728 characters" in bad["cause"]
    assert "134,217,728" in folder.refusal("perplexity", path)


@pytest.mark.thorough
def test_a_row_of_parquet_past_the_limit(skipping, tmp_path):
    table = pa.table({"text": ["a", "word " * 30_000_000, "b"]})
    scored, [bad] = skipping(write(tmp_path / "x.parquet", table))
    assert scored == [0, 2] and bad["place"].endswith("row 2")


def test_a_long_window_and_zeros_at_the_end(folder, tmp_path):
    window = {zstd.CompressionParameter.window_log: 31}
    with zstd.open(tmp_path / "a.jsonl.zst", "wb", options=window) as file:
        file.write(lines(documents(2)))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines(documents(3))) + bytes(700))
    assert folder.run("perplexity", tmp_path / "*.jsonl.*").summary["rows"] == 5


@pytest.mark.parametrize(
    "first", ["[INFO] starting", "[2027-01-02 12:00] go", "[1, 2]", '["a"]', '[{"a": 1}]', "[{}] x"]
)
def test_a_first_line_in_brackets_is_a_bad_row(skipping, tmp_path, first):
    scored, [bad] = skipping(
        write(tmp_path / "x.jsonl", f"{first}\n".encode() + lines(documents(2)))
    )
    assert (scored, bad["row"]) == ([1, 2], first)


@pytest.mark.parametrize(
    "item", [rb'{"text": "one a\ud83d b"}', b'{"text": NaN}', b"7", b'{"text": "\xff"}']
)
def test_a_bad_item_of_an_array_is_a_bad_row(skipping, tmp_path, item):
    scored, [bad] = skipping(
        write(tmp_path / "x.json", b'[{"text": "a"}, %s, {"text": "b"}]' % item)
    )
    assert scored == [0, 2] and bad["place"].endswith("item 2")


@pytest.mark.parametrize("name", ["x.jsonl", "x.json", "x.csv"])
def test_any_number_of_blank_lines_before_the_first_row(folder, tmp_path, name):
    rows = {"x.jsonl": b'{"text": "a"}', "x.json": b'[{"text": "a"}]', "x.csv": b"text\na"}[name]
    assert len(folder.run("perplexity", write(tmp_path / name, b"\n" * 300 + rows)).rows) == 1


@pytest.mark.parametrize(
    ("name", "text", "notice"),
    [
        ("x.csv", "Here it is:\n```csv\ntext,n\nHi,1\n```\nAnything else?", "below a closing"),
        ("x.csv", "~~~\ntext\n~~~\nAnd more:\n```csv\ntext\nHi\n```", "below a closing"),
        ("x.csv", "|n|text|\n|---|:---|\n|1|Hi|", ""),
        ("x.csv", "```\ntext\nHi\n```\n", ""),
        ("x.tsv", "text\tn\nHi\t1\n```", "only a code fence"),
        ("x.jsonl", '```json\n{"text": "Hi"}\n```', ""),
        ("x.json", '```json\n[{"text": "Hi"}]\n```\n', ""),
    ],
)
def test_a_code_fence_is_no_row(folder, name, text, notice):
    ran = folder.run("perplexity", folder.file(name, text), "--keep-input")
    assert [row["text"] for row in ran.rows] == ["Hi"] and notice in ran.said


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([["Hi", "1"], ["yes", "2"], ["Total", "3"], []], "row 4: it looks like a row of totals"),
        ([["", "-"], ["Hi", "1"]], "row 2: it looks like a row of units"),
        ([["(words)", "kg"], ["Hi", "1.5"]], "row 2: it looks like a row of units"),
        ([["Total", "3"], ["sum", "2"], ["Hi", "kg"], ["```\na", "1"], ["Total", "yes"]], None),
        ([["[removed]", "-"], ["Hi", "1"], ["average", "0"]], None),
        ([["[deleted]", "[deleted]"], ["Good", "5"], ["Average", "3"]], None),
        (
            [["Hi", "1"], ["Total (1 row)", "1"], ["Mean", "1"], ["Source: x", ""]],
            "row 3: it looks",
        ),
        ([["(A)", "(B)"], ["(B)", "(A)"]], None),
    ],
)
def test_totals_and_units_are_named(folder, tmp_path, suffix, rows, cause):
    cells, path = [["text", "n"], *rows], tmp_path / f"x{suffix}"
    if suffix == ".csv":
        path.write_text("\n".join(",".join(f'"{x}"' for x in row) for row in cells))
    else:
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(path)
    ran = folder.run("perplexity", path)
    assert cause in ran.said and not ran.summary if cause else len(ran.rows) == len(rows)


def test_keys_that_differ_by_row_do_not_square_the_size(folder, tmp_path):
    rows = [{"text": "a", "meta": {f"k{n}": n}, "same": {"k": n}} for n in range(700)]
    folder.run("perplexity", "-o", out := tmp_path / "x.parquet", "--keep-input", rows=rows)
    table = corpora.table(out)
    assert list(map(json.loads, table["meta"].to_pylist())) == [row["meta"] for row in rows]
    assert table["same"].to_pylist() == [row["same"] for row in rows]
    rows = [{"text": "a", f"k{n}": n} for n in range(1500)]
    assert "write .jsonl" in folder.refusal("perplexity", "-o", tmp_path / "x.csv", rows=rows)


def test_escape_codes_are_shown_as_text(folder, server, tmp_path):
    evil = "\x1b]0;x\x07\x9b2J\u202e"
    write(tmp_path / f"in/{evil}.jsonl", [{"text": "Hi", "kind": evil, evil: 1}, {"text": None}])
    command = "perplexity", tmp_path / "in", "--url", server.url(), "--group-by=kind", "-o"
    said = (
        run(*command, tmp_path / "out")[1] + run(*command, tmp_path / "out", "--on-error=skip")[1]
    )
    result = tmp_path / f"out/{evil}.jsonl"
    said += run("compare", result, result, "--group-by=kind")[1]
    assert said.count(r"\x1b]0;x\x07\x9b2J\u202e") > 5 and set(said).isdisjoint(
        "\x1b\x07\x9b\u202e"
    )
