"""What the commands make of gold, numbers and flags, and what they say of those they pass over."""

import json
import zlib

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from logitree_cli.commands.flags import parse
from logitree_cli.main import main
from tests.support import oracle, tokenizers

PROMPT, CHOICES = "The capital is", [" Paris", " yes", " basket"]


@pytest.fixture
def run(server, capsys, tmp_path):
    """Gives the results, or None after a failure, and standard error."""

    def run(command, text, *flags, name="rows.csv"):
        if text is not None:
            (tmp_path / name).write_text(text)
        status = main([command, str(tmp_path / name), "--url", server.url(), *map(str, flags)])
        out, err = capsys.readouterr()
        return None if status else [json.loads(line) for line in out.splitlines()], err

    return run


def expected(llama, continuation, temperature=1.0):
    encode = tokenizers.sentencepiece().encode
    ids, start = encode(PROMPT + continuation).ids, len(encode(PROMPT).ids)
    return oracle.score_pair(llama, ids[:start], ids[start:], temperature=temperature)["sum"]


@pytest.fixture(scope="module")
def ranked(llama):
    """The choices, with the likeliest in the middle."""
    worst, second, best = sorted(CHOICES, key=lambda choice: expected(llama, choice))
    return [worst, best, second]


def quiz(ranked, numbers, golds):
    header = ["prompt", *(f"choice_{number}" for number in numbers), "gold"]
    return "\n".join(";".join(row) for row in [header, *([PROMPT, *ranked, x] for x in golds)])


@pytest.mark.parametrize(
    ("numbers", "golds", "flags", "notice"),
    [
        ("123", ["1", "2"], [], "names the column choice_1"),
        ("123", ["3", "2"], [], "names the column choice_1"),
        ("257", ["7", "5"], [], "names the column choice_2"),
        ("123", ["2", "1", "0"], [], "counts from 0"),
        ("123", ["2", "1"], ["--gold-from=0"], ""),
        ("abc", ["2", "1"], [], "pass --gold-from 1"),
        ("abc", ["3", "2"], ["--gold-from=1"], ""),
        ("012", ["0E+00", "1E+00"], [], ""),
        ("012", ["2,0", "1.00"], [], ""),
    ],
)
def test_a_gold_number_names_its_column(run, ranked, numbers, golds, flags, notice):
    rows, said = run("choose", quiz(ranked, numbers, golds), *flags)
    assert [row["correct"] for row in rows] == [at == 1 for at in range(len(golds))]
    assert notice in said and ("gold" in said) == bool(notice)


def test_gold_that_fits_no_way_of_counting_is_refused(run, ranked):
    rows, said = run("choose", quiz(ranked, "123", ["0", "3"]))
    assert rows is None and "row 3: gold is '3'" in said and "--gold-from" in said


def test_a_run_resumes_only_under_the_gold_that_it_began_with(run, ranked, tmp_path):
    """Counted from 0, a row has the checksum that the first release gave it."""
    text, out = quiz(ranked, "123", ["1", "2"]), tmp_path / "out.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pathlib.Path.unlink", lambda *_, **__: None)  # So the record stays.
        run("choose", quiz(ranked, "123", ["1"]), "-o", out, "--gold-from=0", "--method=sum")
    row = {"prompt": PROMPT, "gold": "1", "choices": ranked, "method": "sum"}
    crc = zlib.crc32(json.dumps(row, separators=(",", ":")).encode())
    assert json.loads((tmp_path / "out.jsonl.resume").read_text())["input_crc"] == crc
    assert "other rows or flags" in run("choose", text, "-o", out, "--method=sum")[1]
    flags = "--method=sum", "--gold-from=0", "--timeout=99"
    assert "after 1 rows" in run("choose", text, "-o", out, *flags)[1]


def test_a_decimal_comma_is_read(run, llama):
    cells = "0,5", ",5", "5,0E-01", "+.5", "0,500"
    text = "prompt;continuation;temperature\n" + "".join(f"{PROMPT}; yes;{x}\n" for x in cells)
    sums = [row["sum"] for row in run("score", text, "--column=temperature=temperature")[0]]
    assert sums == pytest.approx([expected(llama, " yes", 0.5)] * len(cells), abs=1e-4)


@pytest.mark.parametrize(
    ("field", "cell", "cause"),
    [
        ("temperature", "1,500", "which may mean 1.5 or 1500"),
        ("top_k", "1.000", "which may mean 1 or 1000"),
        ("top_k", "1 000", "and must be a whole number"),
        ("cache", "WAHR", "and must be true or false"),
    ],
)
def test_a_doubtful_setting_is_named(run, field, cell, cause):
    said = run(
        "score", f"prompt;continuation;{field}\nHi; yes;{cell}", f"--column={field}={field}"
    )[1]
    assert f"row 2: {field} is '{cell}', {cause}" in said


@pytest.mark.parametrize("column", ["id", "cache_salt"])
@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.xlsx", "rows.parquet"])
def test_flags_fill_fields_that_have_no_column(run, llama, tmp_path, name, column):
    cells = [[column, "label"], ["a", "x"], ["b", "y"]]
    if name.endswith("xlsx"):
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(tmp_path / name)
    elif name.endswith("parquet"):
        table = pyarrow.table({head: rest for head, *rest in zip(*cells, strict=True)})
        pyarrow.parquet.write_table(table, tmp_path / name)
    else:
        (tmp_path / name).write_text(
            "\n".join(map((",", "\t")["tsv" in name].join, [["Title"], *cells]))
        )
    rows, _ = run("score", None, "--prompt", PROMPT, "--continuation", " yes", name=name)
    total = pytest.approx(expected(llama, " yes"), abs=1e-4)
    assert [(row["label"], row["sum"]) for row in rows] == [("x", total), ("y", total)]


@pytest.mark.parametrize("name", ["rows.csv", "rows"])
def test_one_prompt_under_the_settings_of_each_row(run, name):
    text = "My runs\nmax_tokens,temperature\n1,0\n3,0\n"
    claimed = (f"--column={x}={x}" for x in ("max_tokens", "temperature"))
    rows, _ = run("generate", text, "--prompt", PROMPT, *claimed, name=name)
    count = len(tokenizers.sentencepiece().encode(PROMPT).ids)
    assert [(x["prompt_tokens"], x["token_count"]) for x in rows] == [(count, 1), (count, 3)]


def test_choices_fill_columns_that_are_all_empty(run, ranked):
    rows, _ = run("choose", f"prompt,choice_1,choice_2\n{PROMPT},,", "--choices", *ranked)
    assert [row["choice"] for row in rows] == [ranked[1]]


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        (["--top-k=1", "--top-k=2"], "--top-k is given more than once, and only the last is used"),
        (["--prompt=Bye"], "--prompt is ignored, since every row has its own"),
        (["--sheet=Rows"], "--sheet is ignored"),
        (["--no-quoting"], "--no-quoting is ignored"),
        (["--overwrite"], "--overwrite is ignored"),
        (["--column=prompt=n", "--column=key=n"], "--column prompt=n is ignored"),
    ],
)
def test_a_flag_that_does_nothing_is_named(run, flags, notice):
    text = json.dumps({"prompt": "Hi", "continuation": " yes", "n": 1})
    rows, said = run("score", text, *flags, name="rows.jsonl")
    assert len(rows) == 1 and said.count(notice) == 1


def test_a_second_url_is_used_and_named(run, server):
    rows, said = run("perplexity", "text\nHi", "--url", grpc := server.url("grpc"))
    assert rows and f"--url is given more than once, and only the last is used: {grpc}" in said


def test_flags_for_a_server_are_named_beside_a_model_and_no_key_is_shown(capsys):
    parse(["score", "--model=a", "--api-key=first", "--api-key=second", "--ca-cert=a.pem"])
    said = capsys.readouterr().err
    assert "--api-key is ignored" in said and "--ca-cert is ignored" in said
    assert "--api-key is given more" in said and "first" not in said and "second" not in said
