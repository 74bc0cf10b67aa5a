"""Files that differ from the usual ones in a way that must not matter."""

import csv

import pytest
from openpyxl import Workbook

CHOICES = "--choices", " Yes", " No"
TEMPLATE = "--template", "prompt={{ review }}"
ROWS = [["Id", "Review", "Shop"], ["1", "Good", "N"], ["2", "Bad", "S"]]


def saved(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        return path
    book = Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("above", [[["Review", "", ""]], [["review"], []]])
def test_a_title_that_is_a_columns_name(folder, suffix, above):
    tables = ROWS, above + ROWS, [["Review"], ["Good"], ["Bad"]]
    files = [saved(folder.path / f"{at}{suffix}", rows) for at, rows in enumerate(tables)]
    clean, *others = (
        [row["scores"] for row in folder.run("choose", file, *TEMPLATE, *CHOICES).rows]
        for file in files
    )
    assert len(clean) == 2 and others == [clean, clean]


def test_a_gold_in_another_letter_case(folder):
    rows = [{"prompt": "Hi", "gold": gold} for gold in ("No", "no", "YES", "Yes", True)]
    results = folder.run("choose", "-", *CHOICES, rows=rows[:4]).rows
    is_no = results[0]["index"] == 1
    assert [row["correct"] for row in results] == [is_no, is_no, not is_no, not is_no]
    [result] = folder.run("choose", "-", "--choices", " False", " True", rows=rows[4:]).rows
    assert result["correct"] == (result["index"] == 1)
    said = folder.refusal("choose", "-", *CHOICES, rows=[{"prompt": "Hi", "gold": "maybe"}])
    assert "The choices are ['Yes', 'No']" in said and "--gold-from" not in said


def test_two_columns_that_a_name_may_mean(folder):
    rows = [{"Review text": "a", "review-text": "b"}]
    said = folder.refusal("choose", "-", "--template=prompt={{ review_text }}", *CHOICES, rows=rows)
    assert "may be any of the columns ['Review text', 'review-text']" in said


def test_chats_as_ultrachat_and_sharegpt_have_them(folder):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Paris"}]
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Paris"}]
    rows = [{"messages": chat}, {"prompt": "Hi", "messages": chat}, {"messages": shared}]
    first, *others = (row["sum"] for row in folder.run("score", "-", rows=rows).rows)
    assert others == [first, first]
    assert "not both" in folder.refusal("score", "-", rows=[{"prompt": "Other", "messages": chat}])


def test_compare_says_when_it_cannot_check_the_pairs(folder):
    for extra, is_checked in ({}, False), ({"shop": "N"}, True):
        rows = folder.run("choose", "-", *CHOICES, rows=[{"prompt": "Hi"} | extra]).rows
        said = folder.run(
            "compare", folder.file("a.jsonl", rows), folder.file("b.jsonl", rows)
        ).said
        assert ("unchecked" not in said) == is_checked
