"""Calls the scripts of peers/, in the environment that has torch and the peers' libraries."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PEER_PYTHON = ROOT / ".venv-peers/bin/python"

Call = Callable[..., Any]


@contextmanager
def worker(script: str, python: Path = PEER_PYTHON) -> Iterator[Call]:
    """One process, which keeps what it has loaded and sleeps between calls."""
    command = [python, "-m", "benchmarks.peers", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, cwd=ROOT, stderr=log, **pipes) as process,
    ):

        def call(function: str, **arguments: Any) -> Any:
            answer, message = "", json.dumps([function, arguments])
            if process.poll() is None:
                print(message, file=process.stdin, flush=True)
                answer = process.stdout.readline()
            if not answer:
                log.seek(0)
                sys.exit(f"{script} failed:\n{log.read()[-4000:]}")
            return json.loads(answer)

        try:
            yield call
        finally:
            process.kill()


def run_peer(script: str, **arguments: Any) -> Any:
    with worker(script) as call:
        return call("run", **arguments)
