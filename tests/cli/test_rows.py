"""The commands that take rows: their inputs, summaries and outputs."""

import csv
import json
import subprocess
import time

import openpyxl
import pyarrow.parquet
import pytest

from logitree import Client
from logitree_cli.main import main
from tests.support import servers


@pytest.fixture
def run(server, capsys):
    """In this process, which spares each run a second of imports."""

    def run(*arguments):
        status = main([*map(str, arguments), "--url", server.url("grpc")])
        out, err = capsys.readouterr()
        return status if status else [json.loads(line) for line in out.splitlines()], err

    return run


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url()) as client:
        yield client


def test_one_row_from_the_arguments(run, client):
    [[score], _] = run("score", "--prompt", "Hi", "--continuation", " yes", "--temperature", 0.5)
    assert score["sum"] == client.score("Hi", " yes", temperature=0.5).sum
    [[choice], _] = run("choose", "--prompt", "Hi", "--choices", " a", " b", "--method", "pmi")
    assert choice["scores"] == client.choose("Hi", [" a", " b"], method="pmi").scores
    [[whole], summary] = run("perplexity", "--text", "I like it", "--window", 2)
    assert whole["perplexity"] == client.perplexity("I like it", window=2).perplexity
    assert f"Perplexity: {whole['perplexity']:.3f} per token" in summary
    [[made], summary] = run("generate", "Hi there.", "--seed", 3, "--max-tokens", 5)
    assert made["text"] == client.generate("Hi there.", seed=3, max_tokens=5).text
    assert "Tokens generated a second" in summary
    assert run("generate", "promts.csv") == (1, "logitree: promts.csv does not exist\n")


def test_accuracy_with_gold_as_an_index_a_text_or_a_letter(run, client, tmp_path):
    best = client.choose("Hi", [" yes", " B"]).index
    golds = [best, ["yes", "B"][best], "A", 1 - best, ""]
    (file := tmp_path / "rows.csv").write_text("Text,Gold\n" + "".join(f"Hi,{x}\n" for x in golds))
    rows, summary = run("choose", file, "--column", "prompt=text", "--choices", " yes", " B")
    assert [row.get("correct") for row in rows] == [True, True, best == 0, False, None]
    assert f"({2 + (best == 0)} of 4)" in summary and "of the work" in summary
    for gold, cause in ("1", "the text of one choice and the index"), ("7", "must be a choice's"):
        file.write_text(f"prompt,gold\nHi,{gold}\n")
        assert f"row 2: gold is '{gold}', " in (
            error := run("choose", file, "--choices", "1", "2")[1]
        )
        assert cause in error


def test_a_prompt_that_is_too_long_stops_generation_before_it_starts(run, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("Hi\n" * 99 + "a " * 400)
    _, error = run("generate", file, "--format", "lines", "-o", tmp_path / "out")
    assert error.startswith("logitree: line 100: ") and list(tmp_path.iterdir()) == [file]


def test_text_never_becomes_a_formula(run, tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "\t=1", "-5", "a;=1", "007"]
    rows = [{"prompt": text, "continuation": " yes", "=name": 2**60} for text in texts]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    sums = [row["sum"] for row in run("score", file)[0]]
    for suffix in "csv", "XLSX", "parquet":
        assert run("score", file, "-o", tmp_path / f"out.{suffix}")[0] == []
    assert len(list(tmp_path.iterdir())) == 4

    table = list(csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig", newline="")))
    assert [row["prompt"] for row in table] == [f"'{text}" for text in texts[:4]] + texts[4:]
    assert [(float(row["sum"]), row["'=name"]) for row in table] == [(x, str(2**60)) for x in sums]
    columns = {
        head.value: rest
        for head, *rest in openpyxl.load_workbook(tmp_path / "out.XLSX").active.columns
    }
    assert [(cell.value, cell.data_type) for cell in columns["prompt"]] == [(x, "s") for x in texts]
    assert [cell.value for cell in columns["sum"]] == pytest.approx(sums, rel=1e-14)
    stored = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert (stored["prompt"], stored["sum"]) == (texts, sums)
    assert (stored["=name"][0], columns["=name"][0].value) == (2**60, str(2**60))


def test_a_signed_text_that_a_sheet_would_change_stays_text(run, tmp_path):
    changed, kept = (
        ["+44123", "-007", "-1.50", "-1e5", "-.5", "-0", "-" + "1" * 16],
        ["-5", "-0.25"],
    )
    rows = [{"prompt": "Hi", "continuation": " yes", "label": x} for x in [*changed, *kept, -1e-7]]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    run("score", file, "-o", out := tmp_path / "out.csv")
    labels = [row["label"] for row in csv.DictReader(out.open(encoding="utf-8-sig", newline=""))]
    assert labels == [f"'{text}" for text in changed] + kept + ["-1e-7"]


def test_flags_fill_empty_cells_and_lines(run, client, tmp_path):
    (file := tmp_path / "rows.csv").write_text("prompt,continuation\n, yes\n")
    (lines := tmp_path / "lines.txt").write_text("Hi\n")
    for flags in (file, "--prompt", "Hi"), (lines, "--format=lines", "--continuation", " yes"):
        assert [row["sum"] for row in run("score", *flags)[0]] == [client.score("Hi", " yes").sum]


def test_no_input_or_file_is_passed_over_in_silence(run, server, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"text": "Hi", "note": "a" * 40_000}))
    assert "put FILE before it" in run("choose", "--choices", " a", " b", file)[1]
    assert "does not exist" in run("generate", "data/prompts")[1]
    assert "line 1: note is past" in run("perplexity", file, "-o", tmp_path / "out.xlsx")[1]
    (tmp_path / "out.csv.partial").touch()
    assert ".partial exists" in run("perplexity", file, "-o", tmp_path / "out.csv")[1]
    piped = servers.logitree("score", "--continuation=a", "--url", server.url(), input="{}")
    assert "standard input is read only if FILE is -" in piped.stderr


@pytest.mark.parametrize("flags", [("perplexity", "--text=Hi"), ("generate", "Hi")])
def test_a_model_in_the_same_process_ends_cleanly(llama, flags):
    ended = servers.logitree(*flags, "--model", llama)
    assert (ended.returncode, "Traceback" in ended.stderr) == (0, False)
    assert json.loads(ended.stdout)["token_count"]


@pytest.mark.parametrize("suffix", ["jsonl", "xlsx"])
def test_a_run_that_is_killed_and_resumed_gives_the_same_file(run, server, tmp_path, suffix):
    rows = [{"prompt": f"Row {n}", "choices": [" a", " b"], "gold": n % 2} for n in range(300)]
    lines = [json.dumps(row) + "\n" for row in rows]
    (file := tmp_path / "rows.jsonl").write_text("".join(lines))
    whole, out = tmp_path / f"whole.{suffix}", tmp_path / f"out.{suffix}"
    _, summary = run("choose", file, "-o", whole)

    command = [servers.LOGITREE, "choose", "--url", server.url(), "-o", out]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        process.stdin.writelines(lines[:150])
        process.stdin.flush()
        record, deadline = tmp_path / f"{out.name}.resume", time.monotonic() + 120
        while not (record.exists() and '"rows":128' in record.read_text()):
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.02)
        assert "another run is writing" in run("choose", file, "-o", out)[1]
        process.kill()
    [unfinished] = (path for path in tmp_path.glob("out.*") if path != record)
    unfinished.write_bytes(unfinished.read_bytes() + b'{"i": 128, "ind')  # As if killed mid-write.

    assert "other rows or flags" in run("choose", file, "-o", out, "--method", "pmi")[1]
    _, resumed = run("choose", file, "-o", out)
    assert out.read_bytes() == whole.read_bytes() and list(tmp_path.glob("out.*")) == [out]
    assert "after 128 rows" in resumed and summary.splitlines()[-1] == resumed.splitlines()[-1]
    assert "exists: pass --overwrite" in run("choose", file, "-o", out)[1]
