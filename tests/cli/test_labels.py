"""Classifying: spellings, calibration, and a table's columns."""

import numpy as np
import pytest

from tests.support.commands import logprob, read_csv

TEMPLATE = "--template=prompt={{ topic }}: {{ body }}."
LABELS = "--label", "good", " yes", " like", "--label", "bad", " B"
ROWS = [
    {"topic": "It", "body": "I like Paris", "gold": "good"},
    {"topic": "The", "body": "Hi", "gold": "B"},
]


def masses(llama, topic, body):
    yes, like, b = (np.exp(logprob(llama, f"{topic}: {body}.", x)) for x in (" yes", " like", " B"))
    return np.array([yes + like, b])


def test_a_label_has_the_probability_of_all_its_spellings(folder, llama):
    ran = folder.run("choose", TEMPLATE, *LABELS, rows=ROWS)
    for gold, (given, row) in enumerate(zip(ROWS, ran.rows, strict=True)):
        mass = masses(llama, given["topic"], given["body"])
        assert row["scores"] == pytest.approx(np.log(mass), abs=1e-4)
        assert row["probabilities"] == pytest.approx(mass / mass.sum(), abs=1e-4)
        assert row["choice"] == ["good", "bad"][mass.argmax()]
        assert row["correct"] == (mass.argmax() == gold)


def test_by_another_method_it_has_the_score_of_its_best(folder, llama):
    [row] = folder.run("choose", "--prompt=Hi", *LABELS, "--method=per_char").rows
    yes, like, b = (logprob(llama, "Hi", x) / len(x) for x in (" yes", " like", " B"))
    assert row["scores"] == pytest.approx([max(yes, like), b], abs=1e-4)


def test_a_gold_that_is_a_labels_name_is_no_index(folder):
    rows = [{"prompt": "Hi", "gold": gold} for gold in (1, "0")]
    ran = folder.run("choose", "--label", "1", " yes", "--label", "0", " B", rows=rows)
    assert [row["correct"] for row in ran.rows] == [ran.rows[0]["choice"] == x for x in "10"]


@pytest.mark.parametrize("only_body", [False, True])
def test_calibration_divides_by_the_mean_over_blank_inputs(folder, llama, only_body):
    flags = TEMPLATE, *LABELS, "--calibrate", *["--blank=body"] * only_body
    ran = folder.run("choose", *flags, rows=ROWS)
    for gold, (given, row) in enumerate(zip(ROWS, ran.rows, strict=True)):
        blanks = [(given["topic"] if only_body else x, x) for x in ("N/A", "[MASK]", "")]
        prior = np.mean([masses(llama, *blank) for blank in blanks], axis=0)
        mass = masses(llama, given["topic"], given["body"])
        # The paper's W p, with W the inverse of the prior's diagonal.
        calibrated = np.linalg.inv(np.diag(prior / prior.sum())) @ (mass / mass.sum())
        assert row["probabilities"] == pytest.approx(calibrated / calibrated.sum(), abs=1e-4)
        assert row["correct"] == (calibrated.argmax() == gold)
        assert row["correct_sum"] == (mass.argmax() == gold)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt=Hi", *LABELS, "--calibrate"], "blanks the columns in a prompt's template"),
        ([TEMPLATE, *LABELS, "--calibrate", "--blank=gold"], "reads no 'gold'"),
        ([TEMPLATE, *LABELS, "--calibrate", "--method=pmi"], "needs the method sum"),
        ([TEMPLATE, *LABELS, "--label", "other", " B"], "the spelling ' B' is given twice"),
        ([TEMPLATE, *LABELS, "--label", "bad", " a"], "the name 'bad' is given twice"),
        ([TEMPLATE, *LABELS, "--choices", " a"], "--label gives the choices"),
        ([TEMPLATE, "--label", " a", "--label", " b"], "gold is 'good', and must be"),
    ],
)
def test_what_cannot_be_meant_is_refused(folder, flags, cause):
    assert cause in folder.refusal("choose", *flags, rows=ROWS)


def test_a_table_has_each_label_and_the_users_own_names(folder, llama):
    file = folder.file("in.csv", "Review Text,Answer,p_bad,correct\nHi,bad,=1+1,x\n")
    flags = "--column=prompt=review text", "--column=gold=answer", *LABELS
    folder.run("choose", file, *flags, "-o", out := folder.path / "out.csv")
    [row] = read_csv(out)
    yes, like, b = (np.exp(logprob(llama, "Hi", x)) for x in (" yes", " like", " B"))
    assert float(row["p_bad"]) == pytest.approx(b / (yes + like + b), abs=1e-4)
    assert float(row["p_good"]) == pytest.approx(1 - float(row["p_bad"]))
    copied = {"Review Text": "Hi", "Answer": "bad", "input_p_bad": "'=1+1", "input_correct": "x"}
    assert list(row.items())[-5:-1] == list(copied.items()) and "prompt" not in row


@pytest.mark.parametrize(
    ("choices", "names"),
    [
        ([[" yes", " B"], [" B", " yes"]], [["p_yes", "p_B"], ["p_B", "p_yes"]]),
        ([[" yes", "yes"]], [["p_ yes", "p_yes"]]),
        ([[" yes", " B"], [" is", " B", " It"]], [["p_1", "p_2"], ["p_1", "p_2", "p_3"]]),
    ],
)
def test_columns_are_numbered_unless_all_rows_have_the_same_choices(folder, choices, names):
    rows = [{"prompt": "Hi", "choices": own} for own in choices]
    folder.run("choose", "-o", out := folder.path / "out.csv", rows=rows)
    for own, row, line in zip(
        names, read_csv(out), folder.run("choose", rows=rows).rows, strict=True
    ):
        found = {name: float(x) for name, x in row.items() if name.startswith("p_") and x}
        assert found == dict(zip(own, line["probabilities"], strict=True))
