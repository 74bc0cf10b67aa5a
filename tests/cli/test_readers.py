import csv
import io
import json
import random
import tracemalloc
from contextlib import nullcontext
from dataclasses import replace

import msgspec
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from logitree import InvalidRequestError
from logitree_cli.jobs.readers import read_rows
from logitree_cli.jobs.readers.rows import Reading

KNOWN = frozenset({"prompt", "continuation", "choices", "top_k", "cache", "key"})
PAIRS = Reading(required=[["prompt"], ["continuation"]], known=KNOWN, text_field="continuation")
CHOICES = replace(PAIRS, required=[["prompt"], ["choices"]], text_field="prompt")
TEXTS = Reading(required=[["text"]], known=frozenset({"text"}), text_field="text")
ROWS = [
    {"prompt": 'Say "café", twice;\nthen\tstop', "continuation": " NA", "Label": "007"},
    {"prompt": "", "continuation": "  1.50 €", "Label": ""},
]
CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


def read(data, suffix=".csv", reading=PAIRS, **options):
    file = io.BufferedReader(io.BytesIO(data.encode() if isinstance(data, str) else data))
    rows = read_rows(file, suffix, replace(reading, **options))
    return [json.loads(msgspec.json.encode(row.fields)) for row in rows]


def delimited(cells, delimiter=","):
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(cells)
    return out.getvalue()


def workbook(*sheets, edit=None):
    book = openpyxl.Workbook()
    for cells in sheets:
        sheet = book.create_sheet()
        for row in cells:
            sheet.append(row)
    if edit:
        edit(sheet)
    book.save(out := io.BytesIO())
    return out.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


UNTIDY = [["My results", "", ""], [], [" PROMPT", "Continuation ", "Label"], CELLS[1], [], [""] * 3]
UNTIDY += [CELLS[2], [""] * 3]
TEXT_FILES = {
    "csv": delimited(CELLS),
    "CSV": "sep=;\n" + delimited(UNTIDY, ";"),
    "tsv": delimited(UNTIDY, "\t"),
    "txt": delimited(CELLS, "\t"),
    "jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "Json": json.dumps({"requests": ROWS}),
    "dump": "\n".join(json.dumps(row, indent=1) for row in ROWS),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("suffix", TEXT_FILES)
def test_text_files_as_people_save_them(suffix, encoding):
    for ending in "\n", "\r\n", "\r":
        data, notices = TEXT_FILES[suffix].replace("\n", ending).encode(encoding), []
        assert read(data, f".{suffix}", notice=notices.append) == read(data, "") == ROWS
        assert any("1252" in x for x in notices) == (encoding == "cp1252" and not data.isascii())


def test_workbooks_and_parquet():
    assert read(workbook([["Notes"]], UNTIDY), ".XLSX") == read(parquet(ROWS), "") == ROWS

    def pad(sheet):
        sheet["A2"].number_format = "000"

    numbers = workbook([["prompt", "continuation", "top_k"], [7, 0.1 + 0.2, 3]], edit=pad)
    assert read(numbers) == [{"prompt": "007", "continuation": "0.3", "top_k": 3}]
    assert read(workbook(CELLS, CELLS[:2]), sheet="Sheet2") == ROWS[:1]


@pytest.mark.parametrize("seed", range(30))
def test_any_cells_come_back(seed):
    draw = random.Random(seed)
    rows = [
        {name: "".join(draw.choices(' ,;\t"\n|é=a', k=6)) + "x" for name in CELLS[0]}
        for _ in range(5)
    ]
    cells = [CELLS[0], *(list(row.values()) for row in rows)]
    assert read(delimited(cells, draw.choice(",;\t|"))) == rows


def test_choices_and_settings():
    expected = [{"prompt": "Hi", "choices": [" a", "b"], "cache": False}]
    for cells in [
        [["prompt", "choices", "cache", "top_k"], ["Hi", '[" a", "b"]', "FALSE", ""]],
        [["prompt", "choices", "cache"], ["Hi", "[' a', 'b']", "False"]],
        [["Q", "Choice 1", "choice_2", "choice_3", "cache"], ["Hi", " a", "b", "", "false"]],
    ]:
        renamed = {"q": "prompt"} if "Q" in cells[0] else {}
        assert read(delimited(cells), reading=CHOICES, renamed=renamed) == expected


def test_plain_text():
    text = " One, two\r\n\r\n[three]\n"
    assert read(text, ".txt", TEXTS) == read(text, "", TEXTS) == [{"text": text.replace("\r", "")}]
    assert read(text, ".txt", TEXTS, format="lines") == [{"text": " One, two"}, {"text": "[three]"}]
    assert read("Text\nOne, two\n", ".csv", TEXTS) == [{"text": "One, two"}]
    assert read("да".encode("cp1251"), ".txt", TEXTS, encoding="cp1251") == [{"text": "да"}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("question,answer\na,b", "no header names the columns prompt and continuation"),
        ('prompt,continuation\n"a\nb",c\nd,e,f', r"row 3 \(line 4\): it has 3 cells"),
        ('prompt,continuation\n"a" b,c', "row 2: a cell starts with a quote"),
        ('prompt,continuation\na,"b\nc,d', "row 2: a cell starts with a quote"),
        ("prompt,Prompt,continuation\n", "row 1: the header names a column twice"),
        ("prompt,continuation\nprompt,continuation", "row 2: it repeats the header"),
        ("prompt;continuation;top_k\na;b;0,5", "row 2: top_k is '0,5'"),
        ("prompt,continuation,choices\na,b,['a' 'b']", "row 2: choices is"),
        (b"prompt,continuation\n\xe9,a\n\xc3\xa9,a", "line 3: the file is neither"),
        ('[{"a": 1},\n{"a": 2}\n{"a": 3}]', "item 2: not a JSON object .*trailing"),
        ('[{"a": 1},\n{"a": 2},\n{"a": 3', "line 3: not JSON, after item 2"),
        ('[{"a": 1}, 5]', "item 2: not a JSON object"),
        ('{"requests": [], "model": 1}', "'model' beside"),
        (b"\x1f\x8b", "cut short"),
        ("一二 x".encode("utf-16-le"), "zero bytes"),
        ("Ā b".encode("utf-16-le"), "zero bytes"),
        (b"a\0b c", "zero bytes"),
        (workbook(CELLS, CELLS), "pick one with --sheet"),
        (workbook([CELLS[0], ["=1+1", "b"]]), "row 2: the formula in A2 has no value"),
        (workbook(CELLS)[:900], "cannot read the file as an .xlsx"),
        (parquet(ROWS)[:-9], "cannot read the file as Parquet"),
    ],
    ids=range(21),
)
def test_what_is_broken_is_named(data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read(data)


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, suffix):
    rows = [{"prompt": "a" * 2000, "continuation": "b"}] * 5000
    texts = {".json": json.dumps(rows), ".jsonl": "\n".join(map(json.dumps, rows))}
    text = texts.get(suffix) or delimited([rows[0], *(row.values() for row in rows)])
    (path := tmp_path / "rows").write_text(text)
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_rows(path.open("rb"), suffix, PAIRS))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 5000 and peak < len(text) / 5


def test_spaces_after_the_delimiters_are_kept_with_a_notice():
    notices = []
    rows = read("prompt, continuation\na, b\n", notice=notices.append)
    assert rows == [{"prompt": "a", "continuation": " b"}]
    assert notices == ["The header has spaces before names. In a row, such a space is scored"]


def test_choice_columns_go_by_their_names():
    expected = [{"prompt": "Hi", "choices": ["a", "b", "c"]}]
    for names in ["choice_b", "choice_c", "choice_a"], ["choice_2", "choice_10", "choice1"]:
        row = dict(zip(["prompt", *names], ["Hi", "b", "c", "a"], strict=True))
        for data in delimited([row, row.values()]), json.dumps(row | {"choice_11": None}):
            assert read(data, "", CHOICES) == expected


@pytest.mark.parametrize("data", [delimited(CELLS), json.dumps(ROWS)])
def test_a_column_that_is_not_there_is_named(data):
    with pytest.raises(InvalidRequestError, match="has no column 'lable'"):
        read(data, renamed={"lable": "key"})


def test_a_pipe_is_a_table_only_with_a_header_and_says_when_it_is_one_text():
    for data, suffix in ("Mine\ntext,n\nHi,1", ""), ("Mine\ntext\tn\nHi\t1", ".txt"):
        assert read(data, suffix, TEXTS) == [{"text": "Hi", "n": "1"}]
    for data, suffix in [
        ("Kinds:\nimage, text, sound\nand more", ""),
        ("Text\nA line", ".md"),
        ('{"a": 1} is JSON.\nMore', ".txt"),
    ]:
        notices = []
        assert read(data, suffix, TEXTS, notice=notices.append) == [{"text": data}]
        assert len(notices) == (not suffix)


def test_doubtful_rows_get_a_notice_and_quotes_can_be_text():
    data, notices = 'prompt\tcontinuation\tn\n"Hi\t a\t1\n5"\t b\t2\nHi\t c\nHi\t d\n', []
    assert len(read(data, notice=notices.append)) == 3
    assert [x.split(": ")[0] for x in notices] == ["row 2", "row 3 (line 4)"]
    assert [row["prompt"] for row in read(data, quoting=False)] == ['"Hi', '5"', "Hi", "Hi"]


def test_parquet_with_times_from_pandas():
    table = pyarrow.table({"text": ["Hi"], "at": pyarrow.array([1], pyarrow.timestamp("ns"))})
    pyarrow.parquet.write_table(table, out := io.BytesIO())
    assert read(out.getvalue(), "", TEXTS)[0]["at"] == "1970-01-01 00:00:00.000000001"


@pytest.mark.parametrize("delimiter", ",;|")
def test_a_stray_quote_that_joins_rows_gets_a_notice_and_a_text_of_lines_none(delimiter):
    joined = [f'1,"He said\n{line}\n3,a nail 5"' for line in ("2,fine", "2,fine, yes", "", "2")]
    prose = ['1,"Well, yes\nand no"', '1,"Well, yes\nand, no"']
    for rows, count in [*((x, 1) for x in joined), *((x, 0) for x in prose)]:
        data, notices = f"prompt,continuation\n{rows}\n".replace(",", delimiter), []
        assert len(read(data, notice=notices.append)) == 1
        assert ["row 2" in x and "--no-quoting" in x for x in notices] == [True] * count


@pytest.mark.parametrize("seed", range(20))
def test_json_is_cut_into_its_rows_wherever_its_pieces_end(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr("logitree_cli.jobs.readers.text._PIECE", draw.choice([2, 3, 7, 1000]))

    def value(depth):
        text = "".join(draw.choices('[]{},"\\\n é🦊', k=draw.randint(0, 6)))
        inner = [value(depth - 1) for _ in range(draw.randint(0, 3) * bool(depth))]
        return draw.choice([text, text, 1.5, None, inner, dict(zip(text, inner, strict=False))])

    rows = [{"text": value(0), "more": value(3)} for _ in range(draw.randint(0, 5))]
    how = {"indent": draw.choice([None, 1]), "ensure_ascii": draw.random() < 0.5}
    layouts = json.dumps(rows, **how), json.dumps({"requests": rows}, **how)
    for text in *layouts, "\n".join(json.dumps(row, indent=1) for row in rows):
        assert read(text, ".json", TEXTS) == rows
        with pytest.raises(InvalidRequestError) if text else nullcontext():
            read(text[: draw.randrange(max(len(text) - 9, 1), len(text) or 2)], ".json", TEXTS)
