"""An earlier commit of logitree, which runs in this environment."""

import os
import shlex
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.peers.converted import converted
from benchmarks.worker import ROOT
from tests.support import servers

_PACKAGES = {
    "cli": "logitree_cli",
    "client": "logitree",
    "nodes": "logitree_nodes",
    "server": "logitree_server",
}
_ORIGINS = "import sys; print(*(__import__(name).__file__ for name in sys.argv[1:]), sep='\\n')"


class Release:
    def __init__(self, commit: str, out: Path) -> None:
        self._commit = _output("git", "rev-parse", "--short", f"{commit}^{{commit}}").strip()
        self.title = f"logitree at {self._commit}"
        self.folder = folder = converted(out.resolve() / f"logitree-{self._commit}", self._unpack)
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(folder / part) for part in _PACKAGES),
            "LOGITREE_CACHE": str(folder / "cache"),  # Its builds are not this checkout's.
        }
        asked = sys.executable, "-c", _ORIGINS, *_PACKAGES.values()
        for origin in _output(*asked, env=self.environment).splitlines():
            if not Path(origin).is_relative_to(folder):
                raise ValueError(f"{self.title} would run with {origin}, which is not its own")
        self._program = folder / "logitree"
        python = shlex.quote(sys.executable)
        self._program.write_text(f'#!/bin/sh\nexec {python} -m logitree_cli "$@"\n')
        self._program.chmod(0o755)

    def server(self, *arguments: object) -> AbstractContextManager[servers.Server]:
        return servers.embedded(*arguments, program=self._program, env=self.environment, cwd=ROOT)

    def _unpack(self, folder: Path) -> None:
        _output("git", "archive", "--output", archive := folder / "commit.tar", self._commit)
        _output("tar", "-xf", archive, "-C", folder)
        archive.unlink()


def _output(*command: str | Path, env: dict[str, str] | None = None) -> str:
    ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise ValueError(f"cannot run the commit of --against: {ended.stderr.strip()}")
    return ended.stdout
