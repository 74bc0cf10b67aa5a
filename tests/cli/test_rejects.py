"""`--on-error skip`"""

import pytest

from tests.support.commands import run
from tests.support.corpora import documents, lines, read, write

BAD = {
    b'{"text": null}': "text must be a string, not null",
    b'{"text": "caf\xe9"}': "not in the encoding of the rest",
    b'{"text": "cut': "one whole JSON object",
    b"[1]": "one whole JSON object",
    b'{"body": "Hi"}': "text is missing",
    b'{"text": "\\ud800"}': "half of a character",
    b'{"text": "Hi", "window": 9999}': "window must be from 1 to this model's 320",
    b'{"text": "Hi", "window": 4, "stride": 5}': "stride must be from 1",
}


def test_each_bad_row_is_set_aside_with_its_place_and_cause(folder, tmp_path):
    good = [row | {"text": row["text"] + " é"} for row in documents(len(BAD))]
    data = lines([{"text": "Hi"}]) + b"".join(
        bad + b"\n" + lines([row]) for bad, row in zip(BAD, good, strict=True)
    )
    ran = folder.run(
        "perplexity",
        write(tmp_path / "x.jsonl", data),
        *("--on-error=skip", "--column=window=window", "--column=stride=stride"),
        "-o",
        out := tmp_path / "out.jsonl",
    )
    rejects, clean = read(tmp_path / "out.jsonl.rejects"), folder.run("perplexity", rows=good).rows
    assert read(out)[1:] == [row | {"i": 2 * row["i"] + 2} for row in clean]
    assert [(x["i"], x["place"]) for x in rejects] == [
        (n, f"line {n + 1}") for n in range(1, 17, 2)
    ]
    for cause, reject in zip(BAD.values(), rejects, strict=True):
        assert cause in reject["cause"]
    assert [x["row"] for x in rejects[:3]] == [
        {"text": None},
        r'{"text": "caf\xe9"}',
        '{"text": "cut',
    ]
    assert ran.summary["rejected"] == 8 and f"skipped: 8, which are in {out}.rejects" in ran.said


def test_a_table(folder, tmp_path):
    data = "text,window\né,\nHi,x\nHi,1,2\n".encode() + b"caf\xe9,\nHi,\n"
    ran = folder.run(
        "perplexity",
        write(tmp_path / "x.csv", data),
        *("--on-error=skip", "--column=window=window"),
        "--rejects",
        path := tmp_path / "bad",
    )
    assert [row["i"] for row in ran.rows] == [0, 4]
    assert [x["row"] for x in read(path)] == [
        ["Hi", "x"],
        ["Hi", "1", "2"],
        {"text": r"caf\xe9", "window": None},
    ]


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.arrow"])
def test_a_resumed_run_has_each_row_once(server, tmp_path, name):
    """A quote that is never closed stops even this run, in its second batch."""
    rows = [f"Hi,{'x' if n % 100 == 7 else ''}\n" for n in range(300)]
    command = "perplexity", tmp_path / "x.csv", "--url", server.url(), "--on-error=skip"
    command += "--column=window=window", "-o"
    write(tmp_path / "x.csv", "".join(["text,window\n", *rows, '"Hi']).encode())
    out = tmp_path / name
    assert run(*command, out)[0] == 1
    with (tmp_path / f"{name}.rejects").open("a") as file:
        file.write("what a killed run left")
    write(tmp_path / "x.csv", "".join(["text,window\n", *rows, "Hi,x"]).encode())
    status, said = run(*command, out)
    assert status == 0 and "after 256 rows" in said
    assert [x["i"] for x in read(tmp_path / f"{name}.rejects")] == [7, 107, 207, 300]
    assert [x["i"] for x in read(out)] == [n for n in range(300) if n % 100 != 7]


def test_a_run_with_no_good_row_fails(server, tmp_path):
    command = "perplexity", "--url", server.url(), "--on-error=skip", "--rejects", tmp_path / "bad"
    status, said = run(*command, rows=[{"body": "Hi"}])
    assert status == 1 and "every row is bad" in said
    assert "bad exists: pass --overwrite" in run(*command, rows=[{"text": "Hi"}])[1]
