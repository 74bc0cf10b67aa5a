"""The command in this process, which spares each run a second of imports."""

import csv
import io
import json
import sys
from contextlib import redirect_stderr
from typing import NamedTuple
from unittest.mock import patch

from logitree_cli.main import main
from tests.support import oracle, tokenizers


def run(*arguments, rows=()):
    """Its status and its standard error, with `rows` on a pipe."""
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    pipe = io.TextIOWrapper(io.BufferedReader(io.BytesIO(lines)))
    with patch.object(sys, "stdin", pipe), redirect_stderr(io.StringIO()) as said:
        return main(list(map(str, arguments))), said.getvalue()


def choices(count):
    """64 make a batch."""
    return [{"prompt": f"Row {n}", "choices": [" a", " b"]} for n in range(count)]


class Folder:
    """Runs commands on files in a folder, against a server."""

    def __init__(self, path, server):
        self.path, self._url = path, server.url()

    def file(self, name, content):
        """Of a text, or of rows as JSON Lines."""
        is_text = isinstance(content, str)
        text = content if is_text else "".join(json.dumps(row) + "\n" for row in content)
        (self.path / name).write_text(text)
        return self.path / name

    def run(self, command, *arguments, rows=()):
        """The rows of standard output, the summary's JSON, and standard error."""
        where = () if command == "compare" else ("--url", self._url)
        (summary := self.path / "summary.json").unlink(missing_ok=True)
        with patch.object(sys, "stdout", io.TextIOWrapper(out := io.BytesIO())):
            status, said = run(command, *where, "--summary", summary, *arguments, rows=rows)
            written = [json.loads(line) for line in out.getvalue().splitlines()]
        assert (status == 0) == summary.exists(), said
        return Ran(written, json.loads(summary.read_text()) if status == 0 else None, said)

    def refusal(self, *arguments, rows=()):
        ran = self.run(*arguments, rows=rows)
        assert ran.summary is None and not ran.rows
        return ran.said


class Ran(NamedTuple):
    rows: list
    summary: dict | None
    said: str


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def logprob(llama, prompt, continuation):
    """By the oracle, where no token spans the join. A chat's text has its own start token."""
    tokenizer = tokenizers.sentencepiece()
    start, ids = (
        tokenizer.encode(text, add_special_tokens=not prompt.startswith("<s>")).ids
        for text in (prompt, prompt + continuation)
    )
    assert ids[: len(start)] == start
    return oracle.score_pair(llama, start, ids[len(start) :])["sum"]
