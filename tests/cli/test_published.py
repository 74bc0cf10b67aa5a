"""Data sets as they are published: nested, with labelled choices, with no header, packed."""

import gzip

import pyarrow as pa
import pytest
from openpyxl import Workbook
from pyarrow import feather

from tests.support import corpora
from tests.support.commands import logprob, read_csv
from tests.support.corpora import documents, read, write

STEM, TEXTS = "The capital is", [" Paris", " yes", " basketball"]


def expected(llama):
    return pytest.approx([logprob(llama, STEM, text) for text in TEXTS], abs=1e-3)


def flat(labels, key):
    return {"question": STEM, "choices": {"text": TEXTS, "label": labels}, "answerKey": key}


def deep(labels, key):
    choices = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    return {"question": {"stem": STEM, "choices": choices}, "answerKey": key}


@pytest.mark.parametrize("name", ["x.jsonl", "x.parquet"])
@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        (flat, ["--column=prompt=question"]),
        (flat, ["--column=prompt=question", "--column=choices=choices.text"]),
        (flat, ["--column=prompt=question", "--template=choices={{ choices.text }}"]),
        (deep, ["--column=prompt=question.stem", "--column=choices=question.choices.text"]),
        (deep, ["--column=prompt=question.stem", "--column=choices=question.choices"]),
    ],
)
def test_nested_fields_and_a_gold_by_its_label(folder, tmp_path, llama, name, shape, flags):
    """ARC labels some rows with numbers from 1. Each row's gold is another choice."""
    rows = [shape(*x) for x in [([*"ABC"], "A"), ([*"123"], "2"), ([*"BAC"], "C"), ([*"BAC"], "B")]]
    ran = folder.run("choose", write(tmp_path / name, rows), *flags, "--column=gold=answerKey")
    assert [row["scores"] for row in ran.rows] == [expected(llama)] * 4
    assert [row["correct"] for row in ran.rows] == [ran.rows[0]["index"] == x for x in (0, 1, 2, 0)]
    assert "not used" not in ran.said and "--gold-from" not in ran.said


def test_a_path_goes_into_lists_and_cells_and_groups(folder, llama):
    file = folder.file(
        "x.csv", 'a.b,turns,meta\nHi,"[{""t"": ""no""}, {""t"": ""yes""}]","{""s"": 7}"\n'
    )
    ran = folder.run("perplexity", file, "--column=text=turns.-1.t", "--group-by=meta.s")
    assert ran.rows[0]["perplexity"] == pytest.approx(corpora.perplexity(llama, "yes"), 1e-4)
    assert list(ran.summary["groups"]) == ["7"]
    [row] = folder.run("perplexity", file, "--column=text=a.b").rows
    assert row["perplexity"] == pytest.approx(corpora.perplexity(llama, "Hi"), 1e-4)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (
            "meta.body",
            "line 1: --column text=meta.body: there is no 'body', only ['source', 'tags']",
        ),
        ("meta.tags.5", "there is no item 5 in a list of 1"),
        ("id.x", "there is no 'x' in 0"),
        ("nope.x", "the file has no column 'nope.x'"),
    ],
)
def test_a_wrong_path(folder, path, cause):
    assert cause in folder.refusal(
        "perplexity", folder.file("x.jsonl", documents(1)), f"--column=text={path}"
    )


COLUMNS = "--columns=prompt,choice_a,choice_b,choice_c,gold"


@pytest.mark.parametrize("mark", ",;\t")
@pytest.mark.parametrize("top", ["", "\n\n", "Prompt,Choice_A,Choice_B,Choice_C,Gold\n"])
def test_a_table_with_no_header(folder, llama, mark, top):
    rows = [f'"{STEM}",{",".join(TEXTS)},{gold}\n' for gold in "ABC"]
    file = folder.file("x.csv", (top + "".join(rows)).replace(",", mark))
    ran = folder.run("choose", file, COLUMNS)
    assert [row["scores"] for row in ran.rows] == [expected(llama)] * 3
    assert [row["correct"] for row in ran.rows] == [ran.rows[0]["index"] == x for x in range(3)]


def test_a_workbook_with_no_header(folder, tmp_path, llama):
    (book := Workbook()).active.append([STEM, *TEXTS, "A"])
    book.save(tmp_path / "x.xlsx")
    assert folder.run("choose", tmp_path / "x.xlsx", COLUMNS).rows[0]["scores"] == expected(llama)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "name all its columns with --columns"),
        (["--columns=a,b,c,d,e"], "--columns must name prompt and choices"),
        ([COLUMNS + ",more"], "--columns names 6 columns, and the file has 5"),
        (["--columns=prompt,choice_a,choice_b"], "--columns names 3 columns, and row 1 has 5"),
    ],
)
def test_a_header_that_is_missing_or_wrong(folder, flags, cause):
    assert cause in folder.refusal("choose", folder.file("x.csv", "Why?,a,b,c,A\n"), *flags)


@pytest.mark.parametrize(
    "name",
    ["x.jsonl.gz", "X.JSONL.GZ", "x.zst", "x.arrow", "x.feather", "joined.gz", "misnamed.jsonl"],
)
def test_packed_and_arrow_inputs(folder, tmp_path, llama, name):
    rows, path = documents(4), tmp_path / name
    if name == "x.feather":
        feather.write_feather(pa.Table.from_pylist(rows), path)
    elif name.startswith("x."):
        write(path, rows)
    else:
        path.write_bytes(b"".join(gzip.compress(corpora.lines([row])) for row in rows))
    found = [row["perplexity"] for row in folder.run("perplexity", path).rows]
    assert found == pytest.approx([corpora.perplexity(llama, row["text"]) for row in rows], 1e-4)


def test_packed_and_arrow_outputs(folder, tmp_path):
    file = folder.file("in.jsonl", documents(4))
    rows = folder.run("perplexity", file).rows
    for name in "x.jsonl.gz", "x.jsonl.zst", "x.arrow":
        folder.run("perplexity", file, "-o", tmp_path / name)
        assert read(tmp_path / name) == rows
    folder.run("perplexity", file, "-o", tmp_path / "x.csv.gz")
    (tmp_path / "x.csv").write_bytes(gzip.decompress((tmp_path / "x.csv.gz").read_bytes()))
    assert [float(row["sum"]) for row in read_csv(tmp_path / "x.csv")] == [x["sum"] for x in rows]
    assert not folder.run("compare", tmp_path / "x.csv.gz", tmp_path / "x.arrow").rows


def test_json_keeps_its_types_in_parquet_as_far_as_it_has_them(folder, tmp_path):
    """The second batch has other types than the first."""
    first = {"text": "Hi", "n": 1, "mixed": 1, "none": None, "meta": {"a": 1}, "empty": {}}
    last = {"text": "Hi", "n": 0.5, "mixed": "one", "none": [1], "meta": {"b": "x"}, "new": True}
    file = folder.file("in.jsonl", [first] * 256 + [last])
    folder.run("perplexity", file, "--keep-input", "-o", tmp_path / "x.parquet")
    top, *_, bottom = read(tmp_path / "x.parquet")
    assert (
        top.items() >= (first | {"mixed": "1", "meta": {"a": 1, "b": None}, "empty": "{}"}).items()
    )
    assert bottom.items() >= (last | {"meta": {"a": None, "b": "x"}, "empty": None}).items()


def test_times_inside_a_struct(folder, tmp_path):
    times = pa.array([{"at": [1]}], pa.struct({"at": pa.list_(pa.timestamp("ns"))}))
    file = write(tmp_path / "x.parquet", pa.table({"text": ["Hi"], "meta": times}))
    assert folder.run("perplexity", file).rows[0]["meta"] == {
        "at": ["1970-01-01 00:00:00.000000001"]
    }


def test_score_filters_by_the_perplexity_of_what_it_scores(folder, llama):
    rows = [{"prompt": STEM, "continuation": text} for text in (*TEXTS, " é" * 400)]
    every = folder.run("score", "--min-perplexity=1", rows=rows).rows
    values = sorted(row["perplexity"] for row in every)
    assert [row["sum"] for row in every] == expected(llama)
    [middle] = folder.run(
        "score", *(f"--{x}-perplexity={values[1]!r}" for x in ("min", "max")), rows=rows
    ).rows
    assert middle["perplexity"] == values[1]
