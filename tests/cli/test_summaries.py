"""Standard errors, groups, the summary's JSON, and what a resumed run keeps of them."""

import json
import math
import shutil
import statistics

import pytest

from tests.support import servers
from tests.support.commands import logprob, read_csv, run

WORDS = ["Hi", "I like", "The capital is", "It is some", "Answer", "I like Paris", "The", "It"]
CHOICES = [" B", " basketball", " is"]
QUIZ = [
    {"prompt": text, "choices": CHOICES, "gold": at % 3, "Subject": "ab"[at % 2]}
    for at, text in enumerate(WORDS)
]


def mean(values):
    error = statistics.stdev(values) / math.sqrt(len(values))
    return pytest.approx({"value": statistics.mean(values), "stderr": error, "rows": len(values)})


def ratio(tops, bottoms):
    """Cochran's ratio estimator, and its standard error."""
    value, n = sum(tops) / sum(bottoms), len(tops)
    squares = sum((x - value * y) ** 2 for x, y in zip(tops, bottoms, strict=True))
    return value, math.sqrt(squares / (n - 1) / n) / statistics.mean(bottoms)


@pytest.mark.parametrize("method", ["sum", "per_char"])
def test_one_run_gives_both_accuracies_for_each_group(folder, llama, method):
    right = {"sum": [], "per_char": []}
    for row in QUIZ:
        sums = {x: logprob(llama, row["prompt"], x) for x in CHOICES}
        right["sum"].append(max(CHOICES, key=sums.get) == CHOICES[row["gold"]])
        right["per_char"].append(
            max(CHOICES, key=lambda x: sums[x] / len(x)) == CHOICES[row["gold"]]
        )
    assert right["sum"] != right["per_char"]
    long = {"prompt": "a " * 400, "choices": CHOICES, "gold": 0, "Subject": "a"}
    ran = folder.run("choose", "--group-by=subject", "--method", method, rows=[*QUIZ, long])
    groups = ran.summary["groups"]
    for found, part in (ran.summary, slice(None)), (groups["b"], slice(1, None, 2)):
        expected = {f"accuracy_{name}": mean(own[part]) for name, own in right.items()}
        assert found["measures"].pop("calibration_error")["rows"] == len(right[method][part])
        assert found["measures"] == expected | {"accuracy": mean(right[method][part])}
    assert (ran.summary["format_version"], groups["a"]["rows"], groups["a"]["over_ctx"]) == (
        1,
        5,
        1,
    )
    error = statistics.stdev(right["per_char"]) / math.sqrt(8)
    assert f"({sum(right['per_char'])} of 8), standard error {error:.4f}" in ran.said
    assert ran.said.splitlines()[-1].split()[:2] == ["b", "4"] and "not used" not in ran.said


def test_the_calibration_error_is_over_tenths_of_confidence(folder):
    rows = [row | {"prompt": f"{n} {row['prompt']}"} for row in QUIZ for n in range(9)]
    for row, found in zip(rows, folder.run("choose", rows=rows).rows, strict=True):
        row["gold"] = found["index"] if max(found["probabilities"]) < 0.6 else row["gold"]
    ran, gaps = folder.run("choose", rows=rows), [0.0] * 10
    for row in ran.rows:
        sure = max(row["probabilities"])
        gaps[int(10 * sure)] += row["correct"] - sure
    assert min(gaps) < 0 < max(gaps)
    found = ran.summary["measures"]["calibration_error"]["value"]
    assert found == pytest.approx(sum(map(abs, gaps)) / len(rows))


def test_groups_that_look_alike_are_joined_or_named(folder):
    rows = [{"text": x} for x in ("café", " cafe\u0301", "Café.", "1.5", "15")]
    summary = folder.run("perplexity", "--group-by=text", rows=rows).summary
    assert [own["rows"] for own in summary["groups"].values()] == [1, 1, 1, 2]
    assert summary["notices"] == ["--group-by: 'café' and 'Café.' are two groups"]


def test_a_perplexitys_error_is_over_rows(folder):
    ran = folder.run("perplexity", rows=[{"text": text} for text in WORDS])
    sums, found = [row["sum"] for row in ran.rows], ran.summary["measures"]
    value, error = ratio(sums, [row["token_count"] for row in ran.rows])
    expected = {"value": math.exp(-value), "stderr": math.exp(-value) * error, "rows": 8}
    assert found["perplexity"] == pytest.approx(expected)
    value, error = ratio([-x / math.log(2) for x in sums], list(map(len, WORDS)))
    assert found["bits_per_byte"] == pytest.approx({"value": value, "stderr": error, "rows": 8})
    ran = folder.run("score", "--continuation= yes", "-", rows=[{"prompt": x} for x in WORDS])
    assert ran.summary["measures"]["sum"] == mean([row["sum"] for row in ran.rows])


def test_one_row_has_no_error_and_no_rows_have_no_measures(folder):
    ran = folder.run("choose", rows=QUIZ[:1])
    assert (
        ran.summary["measures"]["accuracy"]["stderr"] is None and "standard error" not in ran.said
    )
    assert folder.run("choose", "--group-by=x").summary["measures"] == {}


def test_a_bad_column_or_file_is_refused_before_the_work(folder):
    file, taken = folder.file("in.jsonl", QUIZ), folder.file("taken.json", "precious")
    assert "line 1: --group-by: the row has no column 'x'" in folder.refusal(
        "choose", file, "--group-by=x"
    )
    many = folder.file("many.jsonl", [{"text": str(n)} for n in range(1001)])
    assert "over 1000 values" in folder.refusal("perplexity", many, "--group-by=text")
    assert "pass --overwrite" in folder.refusal("choose", file, "--summary", taken)
    assert "another of the" in folder.refusal("choose", file, "--summary", file, "--overwrite")
    assert "a folder that exists" in folder.refusal("choose", file, "--summary", taken / "x")
    assert taken.read_text() == "precious"


def test_a_resumed_run_has_the_summary_of_an_unbroken_one(folder):
    rows, flags = QUIZ * 9, ("--group-by=Subject", "-o", folder.path / "out.csv")
    whole = folder.run("choose", flags[0], rows=rows).summary
    assert "before it stopped: 64" in folder.refusal("choose", *flags, rows=[*rows[:64], {}])
    assert "other rows or flags" in folder.refusal("choose", *flags[1:], rows=rows)
    assert "other rows or flags" in folder.refusal("choose", *flags, "--chat", rows=rows)
    resumed = folder.run("choose", *flags, rows=rows).summary
    assert (resumed["measures"], resumed["groups"]) == (whole["measures"], whole["groups"])


def test_a_table_of_the_first_release_is_finished_in_its_own_layout(tmp_path):
    """The files are those that commit 0e082e7 left after 64 rows."""
    for name in "v2.zip", "unfinished-v1.zip":
        shutil.unpack_archive(servers.ROOT / "tests/formats" / name, tmp_path)
    rows = [{"q": f"Row {n}", "choices": [" a", " b"]} for n in range(66)]
    flags = "--column=prompt=q", "--threads=1", "--model", tmp_path / "packed/checkpoint"
    for name in "out.csv", "out.jsonl":
        assert run("choose", *flags, "-o", tmp_path / name, rows=rows)[0] == 0
    table = read_csv(tmp_path / "out.csv")
    assert [row["prompt"] for row in table] == [row["q"] for row in rows]
    assert not {"q", "p_a"} & table[0].keys()
    compared = "compare", tmp_path / "out.csv", tmp_path / "out.jsonl", "-o", tmp_path / "changed"
    assert "Rows that changed: 0 of 66" in run(*compared)[1]


@pytest.mark.parametrize("command", ["score", "perplexity", "choose"])
def test_the_sums_of_a_record_of_format_1_still_count(folder, command):
    own = {"score": {"prompt": "Hi", "continuation": " yes"}, "choose": QUIZ[1]}
    count = 64 if command == "choose" else 256
    rows = [own.get(command, {"text": "I like"})] * count
    rows.append(rows[0] | {"text" if command == "perplexity" else "prompt": "The"})
    whole, out = folder.run(command, rows=rows), folder.path / "out.jsonl"
    folder.refusal(command, "-o", out, rows=[*rows[:count], {}])
    record, first = (
        json.loads((path := folder.path / "out.jsonl.resume").read_text()),
        whole.rows[0],
    )
    right = first.get("correct", first.get("argmax") == first.get("continuation_ids"))
    tally = {
        "rows": count,
        "judged": count * (command != "perplexity"),
        "right": count * right * (command != "perplexity"),
        "tokens": count * first.get("token_count", len(first.get("continuation_ids", []))),
        "text_bytes": count * len(rows[0].get("text", "")),
        "total": count * first.get("sum", 0.0),
    }
    del record["lines"], record["has_first_layout"]
    path.write_text(json.dumps(record | {"format_version": 1, "tally": tally}))
    found = folder.run(command, "-o", out, rows=rows).summary["measures"]
    assert found.keys() == whole.summary["measures"].keys() - {
        "accuracy_sum",
        "accuracy_per_char",
        "calibration_error",
    }
    for name, measure in found.items():
        unknown = {} if "accuracy" in name else {"stderr": None}
        assert measure == pytest.approx(whole.summary["measures"][name] | unknown)
