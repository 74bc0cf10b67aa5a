"""The command in this process, which spares each run a second of imports."""

import io
import json
import sys
from contextlib import redirect_stderr
from unittest.mock import patch

from logitree_cli.main import main


def run(*arguments, rows=()):
    """Its status and its standard error, with `rows` on a pipe."""
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    pipe = io.TextIOWrapper(io.BufferedReader(io.BytesIO(lines)))
    with patch.object(sys, "stdin", pipe), redirect_stderr(io.StringIO()) as said:
        return main(list(map(str, arguments))), said.getvalue()


def choices(count):
    """64 make a batch."""
    return [{"prompt": f"Row {n}", "choices": [" a", " b"]} for n in range(count)]
