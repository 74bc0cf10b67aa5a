"""`choose` on preference sets, in the forms that they are published in."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import oracle, tokenizers
from tests.support.commands import logprob, read_csv


def chat(*texts, first=0):
    roles = "user", "assistant"
    return [{"content": x, "role": roles[at % 2]} for at, x in enumerate(texts, first)]


HH = "\n\nHuman: Hi\n\nAssistant: yes\n\nHuman: The capital?\n\nAssistant:"
HISTORY = "Hi", "yes", "The capital?"
RENDERED = "<s>[user]Hi</s>[assistant]yes</s>[user]The capital?</s>[assistant]"
SIDES = {"chosen": "It is Paris", "rejected": "It is B"}
WHOLE = {name: chat(*HISTORY, text) for name, text in SIDES.items()}
LAST = {name: chat(text, first=1) for name, text in SIDES.items()}


def check(ran, llama, prompt, answers, end=""):
    sums = [logprob(llama, prompt, answer + end) for answer in answers]
    [row] = ran.rows
    assert row["scores"] == pytest.approx(sums, abs=1e-4)
    assert row["margin"] == pytest.approx(sums[0] - sums[1], abs=1e-4)
    per_char = [x / max(len(answer), 1) for x, answer in zip(sums, answers, strict=True)]
    found = {name: x["value"] for name, x in ran.summary["measures"].items()}
    assert found["win_rate"] == row["correct"] == (sums[0] > sums[1])
    assert found["win_rate_per_char"] == (per_char[0] > per_char[1])
    assert "Win rate: " in ran.said and "not used" not in ran.said


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({x: f"{HH} {text}" for x, text in SIDES.items()}, HH, [" It is Paris", " It is B"]),
        ({"chosen": f"{HH} ", "rejected": f"{HH} B"}, HH, [" ", " B"]),
        ({"prompt": "It is", "chosen": " Paris", "rejected": " B"}, "It is", [" Paris", " B"]),
        ({"chosen": "It is some", "rejected": "It is something"}, "It is", [" some", " something"]),
        ({"chosen": "Hi", "rejected": "Hi yes"}, "", ["Hi", "Hi yes"]),
    ],
    ids=["hh-rlhf", "no answer", "standard", "implicit", "nothing shared"],
)
def test_texts(folder, llama, row, prompt, answers):
    ran = folder.run("choose", rows=[row])
    explicit = folder.run("choose", "--prompt", prompt, "--choices", *answers).rows[0]
    assert ran.rows[0]["scores"] == explicit["scores"]
    if prompt and " " not in answers:  # Where no token spans the join.
        check(ran, llama, prompt, answers)


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (WHOLE, []),
        (WHOLE | {"prompt": "Hi", "messages": WHOLE["chosen"]}, []),
        (WHOLE | {"prompt": chat(*HISTORY)}, []),
        (LAST | {"prompt": chat(*HISTORY)}, []),
        (SIDES | {"messages": chat(*HISTORY)}, []),
        ({x: f"{HH} {text}" for x, text in SIDES.items()}, ["--chat"]),
    ],
    ids=["implicit", "UltraFeedback", "repeated", "conversational", "texts after", "hh-rlhf"],
)
def test_chats_are_scored_through_their_end_marker(folder, llama, row, flags):
    check(folder.run("choose", *flags, rows=[row]), llama, RENDERED, SIDES.values(), "</s>")


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"chosen": "", "rejected": "B"}, ["--chat"]),
        ({"chosen": chat("", first=1), "rejected": chat("B", first=1)}, []),
    ],
)
def test_a_prompt_of_text_is_the_users_and_an_answer_may_be_empty(folder, llama, row, flags):
    ran = folder.run("choose", *flags, rows=[row | {"prompt": "Hi"}])
    check(ran, llama, "<s>[user]Hi</s>[assistant]", ["", "B"], "</s>")


@pytest.mark.parametrize("written", [json.dumps, repr, None])
def test_messages_in_a_table(folder, llama, written):
    if written:
        csv.writer(text := io.StringIO()).writerows(
            [["Chosen", "Rejected"], map(written, WHOLE.values())]
        )
        file = folder.file("pairs.csv", text.getvalue())
    else:
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([WHOLE]), file := folder.path / "p.parquet"
        )
    check(ran := folder.run("choose", file), llama, RENDERED, SIDES.values(), "</s>")
    folder.run("choose", file, "-o", out := folder.path / "out.csv")
    assert float(read_csv(out)[0]["p_rejected"]) == ran.rows[0]["probabilities"][1]


def test_a_tie_is_no_win_and_what_is_too_long_does_not_count(folder):
    rows = [
        {"chosen": "Hi yes", "rejected": "Hi yes"},
        {"chosen": WHOLE["chosen"], "rejected": WHOLE["chosen"]},
        {"chosen": chat("Hi", "yes"), "rejected": chat("Hi", "a " * 400)},
    ]
    summary = folder.run("choose", rows=rows).summary
    assert summary["measures"]["win_rate"] == {"value": 0, "stderr": 0, "rows": 2}
    assert (summary["ties"], summary["over_ctx"]) == (2, 1)


def test_a_prompt_under_another_name_is_asked_for(folder):
    rows = [{"question": "It is", "chosen": "Paris", "rejected": "B"}]
    assert "pass --column prompt=NAME" in folder.run("choose", rows=rows).said
    assert "--column" not in folder.run("choose", "--column=prompt=question", rows=rows).said


def test_beside_choices_they_are_columns_like_any_other(folder):
    file = folder.file("rows.csv", 'prompt,choices,chosen\nHi,"["" a"", "" b""]",x\n')
    [row] = folder.run("choose", file).rows
    assert row["chosen"] == "x" and "margin" not in row


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": "Hi"}, "rejected is missing"),
        (WHOLE | {"chosen": "Hi"}, "both be texts, or both be messages"),
        (WHOLE | {"chosen": chat("Hi")}, "chosen must end with a message of the assistant"),
        (WHOLE | {"chosen": [{"text": "Hi"}]}, "messages with a role and a content"),
        (WHOLE | {"chosen": "[{'role': 'user'}\n {'role': 'assistant'}]"}, "write it as JSON"),
        (WHOLE | {"method": "pmi"}, "is one of sum, per_token, per_char"),
        (SIDES | {"prompt": "Hi", "rejected": ""}, "rejected is empty"),
    ],
)
def test_what_is_no_preference_is_refused(folder, row, cause):
    said = folder.refusal("choose", *["--column=method=method"] * ("method" in row), rows=[row])
    assert "line 1: " in said and cause in said


def test_with_eos_the_rows_are_a_trainers(folder, llama):
    rows = [{x: f"{HH} {text}" for x, text in SIDES.items()}, WHOLE]
    rows += [{"chosen": chat("Hi", "yes", "Hi", "yes"), "rejected": chat("Hi", "B")}]
    (texts, chats, turns), _, said = folder.run("choose", "--add-eos", rows=rows)
    assert (texts["prompt"], texts["chosen"]) == (HH, " It is Paris")
    assert (chats["prompt"], chats["rejected"]) == (chat(*HISTORY), LAST["rejected"])
    for name, text in SIDES.items():
        expected = logprob(llama, RENDERED, f"{text}</s>")
        assert chats[f"ref_{name}_logps"] == pytest.approx(expected, abs=1e-4)
    ids = tokenizers.sentencepiece().encode(f"{HH} It is B").ids
    expected = oracle.score_pair(llama, ids[:-3], [*ids[-3:], 2])["sum"]
    assert texts["ref_rejected_logps"] == pytest.approx(expected, abs=1e-4)
    assert "ref_chosen_logps" not in turns and "a side has several messages" in said
    folder.run("choose", "--add-eos", "-o", path := folder.path / "x.parquet", rows=[WHOLE])
    [typed] = pyarrow.parquet.read_table(path).to_pylist()
    assert all(typed[x] == chats[x] for x in ("prompt", *SIDES, "ref_chosen_logps"))
    assert "ref_chosen_logps" not in folder.run("choose", rows=rows).rows[0]
