"""`--template` and `--chat`, and the warnings for a prompt that should have been a template."""

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.commands import logprob, read_csv

YES = "--continuation", " yes"


def sums(ran):
    return pytest.approx([row["sum"] for row in ran.rows], abs=1e-4)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "parquet"])
def test_columns_fill_a_template_and_are_never_templates(folder, llama, suffix):
    rows = [{"Review Text": text, "id": "007"} for text in ("Hi", "{{ id }} {% x %}", "<&>")]
    cells = [["Reviews"], list(rows[0]), *(list(row.values()) for row in rows)]
    file = folder.file(
        f"rows.{suffix}", rows if suffix == "jsonl" else "\n".join(map(";".join, cells))
    )
    if suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(file)
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    expected = [logprob(llama, f"007: {row['Review Text']}\n", " yes") for row in rows]
    for name in "review_text", "row['Review Text']":
        ran = folder.run("score", file, f"--template=prompt={{{{ id }}}}: {{{{ {name} }}}}\n", *YES)
        assert sums(ran) == expected and "not used" not in ran.said and "Warning" not in ran.said


def test_a_template_reads_lists_and_a_flag_replaces_the_column_that_it_read(folder, llama):
    rows = [{"q": {"items": "Hi"}, "choices": ["is", "new"], "answer": 2, "note": None}]
    prompt = "prompt={{ q.items }} {{ choices[1] }}{{ note }}{{ hint | default('') }}"
    flags = "--template", prompt, "--template", "gold={{ answer - 1 }}"
    expected = [logprob(llama, "Hi new", choice) for choice in (" B", " is")]
    for choices in (
        ["--choices", " B", " is"],
        ["--template=choices={{ [' B', ' ' ~ choices[0]] }}"],
        ["--template=choice_b= {{ choices[0] }}", "--template=choice_a= B"],
    ):
        [row] = folder.run("choose", *flags, *choices, rows=rows).rows
        assert row["scores"] == pytest.approx(expected, abs=1e-4)
        assert row["correct"] == (expected[1] > expected[0])
    folder.run("choose", *flags, *choices, "-o", out := folder.path / "out.csv", rows=rows)
    assert read_csv(out)[0]["choices"] == '["is","new"]'


def test_a_line_is_the_column_text(folder, llama):
    file = folder.file("lines.txt", "Hi\nI like\n")
    ran = folder.run("score", file, "--format=lines", "--template=prompt=({{ text }})", *YES)
    assert sums(ran) == [logprob(llama, prompt, " yes") for prompt in ("(Hi)", "(I like)")]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "prompt={{ bdy }}",
            "line 1: --template prompt: the row has no column 'bdy', only ['body'",
        ),
        ("prompt={{ row['bdy'] }}", "the row has no column 'bdy'"),
        ("prompt={% if bdy %}a{% endif %}", "the row has no column 'bdy'"),
        ("prompt={{ [bdy] }}", "the row has no column 'bdy'"),
        ("prompt={{ range }}", "range is function, and not a column"),
        ("prompt={{ body.titel }}", "no attribute 'titel'"),
        ("prompt={{ body.__class__ }}", "is unsafe"),
        ("prompt={{ body", "--template prompt, line 1: unexpected end"),
        ("prompt={{ body | nope }}", "No filter named 'nope'"),
        ("promt={{ body }}", "'promt' is none of "),
    ],
)
def test_a_bad_template_is_refused(folder, template, cause):
    assert cause in folder.refusal("score", "--template", template, *YES, rows=[{"body": "Hi"}])


def test_a_name_that_a_header_lacks_is_refused(folder):
    file = folder.file("rows.csv", "id,body\n1,Hi\n")
    said = folder.refusal("score", file, "--template=prompt={{ id }} {{ bdy }}", *YES)
    assert "bdy and id, and the file starts 'id,body" in said and "names in --template" in said


@pytest.mark.parametrize(
    ("flag", "warnings"),
    [
        ("--prompt=Review: {body}", ["all 2 rows make the same request", "braces and all"]),
        ("--template=prompt=Review: {body}", ["all 2 rows make the same request"]),
        (r"--template=prompt={{ body }}\nIt", ["scored as two characters"]),
        (r"--template=prompt={{ body }}{{ '\n' }}It", []),
    ],
)
def test_what_was_meant_as_a_template_gets_a_warning(folder, flag, warnings):
    rows = [{"key": at, "body": text, "gold": at} for at, text in enumerate(["Hi", "I like"])]
    ran = folder.run("choose", flag, "-", "--choices", " yes", " B", rows=rows)
    assert len(ran.summary["notices"]) == len(warnings)
    assert all(ran.said.count(warning) == 1 for warning in warnings)


def test_chat_makes_the_prompt_a_message(folder, llama):
    rows = [{"body": "Hi"}]
    flags, chat = (
        ("--template=prompt=I like {{ body }}", "--chat"),
        "<s>[user]I like Hi</s>[assistant]",
    )
    assert sums(folder.run("score", *flags, *YES, rows=rows)) == [logprob(llama, chat, " yes")]
    [made] = folder.run("generate", *flags, "--temperature=0", rows=rows).rows
    assert made["text"] == folder.run("generate", chat, "--temperature=0").rows[0]["text"]
    ids = [{"prompt_ids": [1], "continuation_ids": [5]}]
    assert "the row has ids" in folder.refusal("score", "--chat", rows=ids)
