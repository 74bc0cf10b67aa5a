"""This checkout or an earlier release, as a server and as a command."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from benchmarks import stand_in
from benchmarks.release import Release
from benchmarks.worker import ROOT
from tests.support import checkpoints, servers

_STAND_IN = (
    "from benchmarks.stand_in import InstantLogits; from logitree_nodes import logits; "
    "logits.Logits = InstantLogits; "
)
_COMMAND = "import sys; from logitree_cli.main import main; sys.exit(main())"


def tiny_model(folder: Path, tokenizer_file: Path) -> Path:
    sizes = {"vocab_size": stand_in.VOCABULARY, "max_position_embeddings": stand_in.CONTEXT}
    checkpoints.write_llama(folder, num_hidden_layers=1, **sizes)
    shutil.copyfile(tokenizer_file, folder / "tokenizer.json")
    return folder


class Program:
    def __init__(
        self, release: Release | None, model: Path, flags: list[str], *, stand_in: bool
    ) -> None:
        """A release has its own stand-in, which it finds in the folder that it runs in."""
        self.model, self.flags, self._stack = model, flags, ExitStack()
        self._preamble = _STAND_IN * stand_in
        self._where = {"cwd": release.folder, "env": release.environment} if release else {}
        self._where.setdefault("cwd", ROOT)

    @cached_property
    def server(self) -> servers.Server:
        program = [sys.executable, "-c", self._preamble + _COMMAND]
        started = servers.embedded(self.model, *self.flags, program=program, **self._where)
        return self._stack.enter_context(started)

    def processor_seconds(self) -> list[float]:
        """Of the server, and then of each process that it has started."""
        own = self.server.process.pid
        children = Path(f"/proc/{own}/task").glob("*/children")
        started = sorted(int(x) for path in children for x in path.read_text().split())
        stats = (Path(f"/proc/{x}/stat").read_text().rpartition(")")[2] for x in (own, *started))
        return [sum(map(int, x.split()[11:13])) / os.sysconf("SC_CLK_TCK") for x in stats]

    def command(self, *words: object) -> tuple[float, float]:
        """Its seconds, and its processor's."""
        before, started = os.times(), time.perf_counter()
        self.python(self._preamble + _COMMAND, *words, "--model", self.model, *self.flags)
        seconds, after = time.perf_counter() - started, os.times()
        return seconds, sum(after[2:4]) - sum(before[2:4])

    def python(self, code: str, *words: object) -> str:
        command = [sys.executable, "-c", code, *map(str, words)]
        ended = subprocess.run(command, capture_output=True, text=True, check=False, **self._where)
        if ended.returncode:
            sys.exit(ended.stderr)
        return ended.stdout

    def close(self) -> None:
        """Until it is next needed, since a server takes much of a GPU's memory."""
        self._stack.close()
        vars(self).pop("server", None)
