"""`logitree compare`"""

import json
import math
import random
import re
import shutil
import statistics

import numpy as np
import pytest

from logitree_cli.commands.compare.distributions import sign_test, t_bound, t_tails
from logitree_cli.commands.compare.matches import letter
from tests.support.commands import read_csv

# Student's t at 97.5%, as printed tables have it.
T = {1: 12.7062, 2: 4.3027, 5: 2.5706, 9: 2.2622, 30: 2.0423, 120: 1.9799, 10**7: 1.9600}


def choices(right, **fields):
    """As the first release wrote them."""
    fixed = {"scores": [-1.0, -2.0], "over_ctx": False, "prompt_overlap": "", "format_version": 1}
    return [
        {"i": i, "index": x, "choice": "AB"[x], "correct": bool(x), "gold": 1, "part": i // 5}
        | fixed
        | {name: values[i] for name, values in fields.items()}
        for i, x in enumerate(right)
    ]


A, B = [1, 0, 0, 0, 1, 1, 0, 0, 0, 1], [1, 1, 1, 0, 0, 1, 1, 1, 1, 1]


def test_the_distributions_are_the_textbooks():
    assert {n: round(t_bound(0.05, n), 4) for n in T} == T
    for t in 0.0, 0.3, 2.0, 50.0:
        assert t_tails(t, 1) == pytest.approx(1 - 2 * math.atan(t) / math.pi)
        assert t_tails(t, 2) == pytest.approx(1 - t / math.sqrt(2 + t * t))
    for gains, losses in (0, 1), (0, 7), (9, 3), (4, 5), (480, 520), (900, 300):
        n, least = gains + losses, min(gains, losses)
        exact = 2 * sum(math.comb(n, k) for k in range(least + 1)) / 2**n
        assert sign_test(gains, losses) == pytest.approx(exact, rel=1e-9, abs=0)
    assert sign_test(0, 0) == sign_test(3, 3) == 1


def test_the_paired_difference_its_interval_and_the_rows_that_changed(folder):
    files = folder.file("a.jsonl", choices(A)), folder.file("b.jsonl", choices(B))
    ran = folder.run("compare", *files, "--group-by=part")
    error = statistics.stdev(b - a for a, b in zip(A, B, strict=True)) / math.sqrt(10)
    found = ran.summary["measures"]["accuracy"]
    assert found.pop("interval") == pytest.approx(
        [0.4 - T[9] * error, 0.4 + T[9] * error], abs=1e-4
    )
    # Wilson's, as printed tables have them.
    assert found.pop("interval_a") == pytest.approx([0.1682, 0.6873], abs=1e-4)
    assert found.pop("interval_b") == pytest.approx([0.4902, 0.9433], abs=1e-4)
    means = {"a": 0.4, "b": 0.8, "difference": 0.4, "stderr": error, "p_value": 2 * 7 / 64}
    assert found == pytest.approx(means | {"rows": 10, "higher": 5, "lower": 1})
    groups = {
        x: own["measures"]["accuracy"]["difference"] for x, own in ran.summary["groups"].items()
    }
    assert groups == pytest.approx({"0": 0.2, "1": 0.6})
    changed = [(x["i"], x["choice_a"], x["choice_b"], x["correct_b"]) for x in ran.rows]
    assert changed == [(i, "AB"[A[i]], "AB"[B[i]], bool(B[i])) for i in range(10) if A[i] != B[i]]
    assert "Rows that changed: 6 of 10" in ran.said and "-0.1002 to +0.9002" in ran.said


def test_three_runs_by_groups_on_the_rows_that_all_have(folder):
    runs = choices(A), choices(B), choices([1] * 10, over_ctx=[True] + [False] * 9)
    files = [folder.file(f"{at}.jsonl", rows) for at, rows in enumerate(runs)]
    ran = folder.run("compare", *files, "--group-by=part")
    b, [c] = ran.summary, ran.summary["others"]
    assert [x["measures"]["accuracy"]["b"] for x in (b, c)] == pytest.approx([7 / 9, 1])
    assert c["groups"]["1"]["measures"]["accuracy"]["difference"] == pytest.approx(0.6)
    assert (b["changed"], c["changed"], c["b"], b["over_ctx"]) == (6, 7, str(files[2]), 1)
    assert [x["i"] for x in ran.rows] == [0, 1, 2, 3, 4, 6, 7, 8]
    assert [ran.rows[3][f"choice_{x}"] for x in "abc"] == ["A", "A", "B"]
    line, _, of_c = (x for x in ran.said.splitlines() if x.startswith("1 "))
    assert of_c.split()[2:5] == ["0.4000", "1.0000", "+0.6000"]
    assert re.findall(r"(\S+) \(", line) == ["0.4000", "1.0000", "1.0000"]
    assert "0.4000 (0.1176 to 0.7693)" in line and "C - A" in ran.said
    assert [letter(x) for x in (0, 25, 26, 701, 702)] == ["A", "Z", "AA", "ZZ", "AAA"]


def test_folders_and_their_perplexity(folder):
    (inputs := folder.path / "in").mkdir()
    texts = {"x.jsonl": ["Hi", "I like basketball", "The capital"], "y.jsonl": ["It is", "yes B"]}
    for name, own in texts.items():
        folder.file(f"in/{name}", [{"text": text} for text in own])
    runs, rows = [folder.path / x for x in "ab"], []
    for path, window in zip(runs, (64, 1), strict=True):
        folder.run("perplexity", inputs, "-o", f"{path}/", "--window", window)
        shutil.copy(folder.path / "summary.json", path)
        rows += [[json.loads(x) for name in texts for x in (path / name).read_text().splitlines()]]
    sums, counts = (np.array([[x[k] for x in own] for own in rows]) for k in ("sum", "token_count"))

    def perplexities(weights):
        return np.exp(-(sums @ weights) / (counts @ weights))

    ran = folder.run("compare", *runs, "--group-by=shard")
    found = ran.summary["measures"]["perplexity"]
    assert [found["a"], found["b"]] == pytest.approx(perplexities(np.ones(5)))
    nudged = [np.diff(perplexities(1 + 1e-6 * x) - perplexities(np.ones(5))) for x in np.eye(5)]
    assert found["stderr"] == pytest.approx(np.std(nudged, ddof=1) * 1e6 * 5**0.5, rel=1e-3)
    assert np.prod(found["interval_a"]) == pytest.approx(found["a"] ** 2)
    second = ran.summary["groups"]["y.jsonl"]["measures"]["perplexity"]
    assert second["b"] == pytest.approx(perplexities(np.array([0, 0, 0, 1, 1]))[1])
    assert (ran.rows[-1]["shard"], ran.rows[-1]["i"]) == ("y.jsonl", 1)

    assert "among the results" in folder.refusal("compare", *runs, "-o", runs[0] / "z.jsonl")
    (runs[1] / "x.jsonl").unlink()
    assert "only one of A and B has rows of x.jsonl" in folder.refusal("compare", *runs)


def test_divergences_count_by_their_tokens(folder):
    rows = [
        [
            {"i": i, "over_ctx": False, "token_count": n, "mean_kl": kl / n}
            for i, n in enumerate((1, 3))
        ]
        for kl in (1, 2)
    ]
    ran = folder.run("compare", folder.file("a.jsonl", rows[0]), folder.file("b.jsonl", rows[1]))
    assert [ran.summary["measures"]["mean_kl"][x] for x in "ab"] == pytest.approx([0.5, 1])
    assert [x["difference"] for x in ran.rows] == pytest.approx([1, 1 / 3])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_each_format_that_a_run_writes_is_read_back(folder, suffix):
    copied = {"id": "=007", "Sum": 0.1 + 0.2, "tags": ["a", "é"], "ok": True, "gone": None}
    rows = [{"prompt": x, "continuation": " yes"} | copied for x in ("Hi", "I", "The", "a " * 400)]
    paths = [folder.path / name for name in (f"a.{suffix}", "a.jsonl", "b.jsonl")]
    for path, temperature in zip(paths, (1, 1, 0.5), strict=True):
        folder.run("score", "-o", path, "--temperature", temperature, rows=rows)
    same = folder.run("compare", *paths[:2]).summary
    assert (same["changed"], same["over_ctx"], same["measures"]["sum"]["rows"]) == (0, 1, 3)
    assert same["measures"]["sum"]["p_value"] == 1
    a, b = (
        [x["sum"] for x in folder.run("score", "--temperature", t, rows=rows[:3]).rows]
        for t in (1, 0.5)
    )
    gaps = [y - x for x, y in zip(a, b, strict=True)]
    out = folder.path / "changed.csv"
    found = folder.run("compare", paths[0], paths[2], "-o", out).summary["measures"]["sum"]
    t = abs(statistics.mean(gaps)) / (statistics.stdev(gaps) / math.sqrt(3))
    assert found["p_value"] == pytest.approx(1 - t / math.sqrt(2 + t * t))
    assert [float(row["difference"]) for row in read_csv(out)] == pytest.approx(gaps)
    assert read_csv(out)[0]["id"] == "'=007"


@pytest.mark.parametrize(
    ("command", "row", "measures"),
    [
        ("perplexity", {"text": "Hi"}, {"perplexity", "sum", "bits_per_byte"}),
        ("generate", {"prompt": "Hi", "gold": "x"}, {"accuracy"}),
        ("choose", {"prompt": "Hi", "choices": [" a", " b"], "correct": "b"}, set()),
        (
            "choose",
            {"chosen": "Hi yes", "rejected": "Hi B"},
            {"win_rate", "win_rate_per_char", "margin"},
        ),
    ],
)
def test_the_results_of_each_command(folder, command, row, measures):
    for path in (paths := [folder.path / "a.xlsx", folder.path / "b.jsonl"]):
        folder.run(command, "-o", path, *["--seed=1"] * (command == "generate"), rows=[row])
    summary = folder.run("compare", *paths).summary
    assert (summary["measures"].keys(), summary["changed"]) == (measures, 0)


def test_rows_are_paired_by_key_or_else_by_number(folder):
    b = choices(B, key="abcdefghij")
    random.Random(0).shuffle(b)
    renumbered = [row | {"i": at} for at, row in enumerate(b)]
    for first, second in (choices(A), b), (choices(A, key="abcdefghij"), renumbered):
        ran = folder.run("compare", folder.file("a.jsonl", first), folder.file("b.jsonl", second))
        assert [row["i"] for row in ran.rows] == [i for i in range(10) if A[i] != B[i]]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (choices(B[:9]), "A has 10 rows, and B 9"),
        (choices(B, gold=range(10)), "i = 0 has the gold '1' in A, and '0' in B"),
        (choices(B, i=[0] * 10), "B has two rows whose i is 0"),
        (choices(B, i=range(1, 11)), "B has no row whose i is 0"),
        (choices(B, correct=["WAHR"] * 10), "b.jsonl: line 1: correct is 'WAHR'"),
        (choices(B, format_version=[2] * 10), "it has format 2: upgrade"),
        ([{"i": 0, "sum": -1, "token_count": 1, "bits_per_byte": 1}], "and B of `perplexity`"),
        ([{"prompt": "Hi"}], "give a file that score"),
        ([{"i": 0, "token": "Hi", "surprisal": 1}], "runs that had no --per"),
        ([], "b.jsonl has no rows"),
    ],
)
def test_files_of_other_rows_are_refused(folder, second, cause):
    files = folder.file("a.jsonl", choices(A)), folder.file("b.jsonl", second)
    assert cause in folder.refusal("compare", *files)


def test_nothing_unfinished_is_read_and_no_input_is_replaced(folder):
    a, b = folder.file("a.jsonl", choices(A)), folder.file("b.jsonl", choices(B))
    assert "another of the command's" in folder.refusal("compare", a, b, "-o", b, "--overwrite")
    folder.file("b.jsonl.resume", "{}")
    assert "b.jsonl is unfinished" in folder.refusal("compare", a, b)
