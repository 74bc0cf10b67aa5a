"""`logitree compare`"""

import math
import random
import statistics

import pytest

from logitree_cli.commands.compare.distributions import sign_test, t_bound, t_tails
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
    means = {"a": 0.4, "b": 0.8, "difference": 0.4, "stderr": error, "p_value": 2 * 7 / 64}
    assert found == pytest.approx(means | {"rows": 10, "higher": 5, "lower": 1})
    groups = {
        x: own["measures"]["accuracy"]["difference"] for x, own in ran.summary["groups"].items()
    }
    assert groups == pytest.approx({"0": 0.2, "1": 0.6})
    changed = [(x["i"], x["choice_a"], x["choice_b"], x["correct_b"]) for x in ran.rows]
    assert changed == [(i, "AB"[A[i]], "AB"[B[i]], bool(B[i])) for i in range(10) if A[i] != B[i]]
    assert "Rows that changed: 6 of 10" in ran.said and "-0.1002 to +0.9002" in ran.said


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
        ("perplexity", {"text": "Hi"}, {"sum", "bits_per_byte"}),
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
