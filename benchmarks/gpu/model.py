"""One shape's checkpoint, its builds and its server."""

import os
import re
import shutil
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.gpu import checkpoints
from benchmarks.gpu.document import CheckError
from benchmarks.gpu.targets import TARGETS
from benchmarks.peers.packing import Pair
from benchmarks.worker import ROOT, worker
from tests.support import servers


class Model:
    """It is written and built in the background, from the start.

    A server may take all the GPU's memory, so it stops before anything else runs there.
    """

    def __init__(self, name: str, folder: Path, arguments: Namespace) -> None:
        self.name, self.shape, self.folder = name, checkpoints.SHAPES[name], folder
        asked = arguments.precisions
        with_targets = [precision for precision in asked if (name, precision) in TARGETS]
        self.timed = list(dict.fromkeys([asked[0], *with_targets]))
        if self.shape.is_large:
            self.timed = self.timed[-1:]
        has_all = "errors" in arguments.only and not self.shape.is_large
        self.precisions = asked if has_all else self.timed
        self.seconds: dict[str, float] = {}  # That each step of getting ready took.
        self._arguments, self._checkpoint = arguments, folder / "checkpoint"
        self._environment = os.environ | {"LOGITREE_CACHE": str(folder / "builds")}
        self._server, self._serving, self._address = ExitStack(), "", ""
        threads, self._closed = ThreadPoolExecutor(1 + len(self.precisions)), False
        self._written = threads.submit(self._write)
        self._builds = {x: threads.submit(self._build, x) for x in self.precisions}
        threads.shutdown(wait=False)

    def wait(self) -> None:
        """Until nothing of this model's runs in the background."""
        wait(self._builds.values())  # A join that was once interrupted would not wait again.

    def address(self, precision: str) -> str:
        """That of a server's gRPC port. One that is running already is kept."""
        if self._serving != precision:
            self.stop()
            self._builds[precision].result()
            started, ports = time.monotonic(), ["--http-port=0", "--grpc-port=0"]
            command = [sys.executable, "-m", "logitree_cli", *self._serve(precision), *ports]
            process, self._log = self._server.enter_context(self._running(command))
            servers.wait(process, self._log, lambda: "curl" in self._log.read_text())
            self._address = re.search(r"grpc://(\S+)\.", self._log.read_text())[1]
            self._serving = precision
            self.seconds[f"start a server in {precision}"] = time.monotonic() - started
        return self._address

    def server_log(self) -> str:
        """Without the calls that went well, or the example of one."""
        lines = self._log.read_text(errors="replace").splitlines() if self._serving else []
        return "\n".join(x for x in lines if x and not re.search(r'^curl |"status":"OK"', x))

    def stop(self) -> None:
        self._serving = ""
        self._server.close()

    def run(self, module: str, *words: object, variables: dict[str, str]) -> None:
        """A program that loads the model itself, from these words and then those of `serve`."""
        self.stop()
        self._builds[precision := self.precisions[0]].result()
        self._finish([module, *map(str, words), *self._serve(precision)], variables)

    def peer(
        self, script: str, dtypes: list[str], calls: dict[str, list[Pair]], rounds: int
    ) -> list[dict[str, Any]]:
        """What a script of peers/ makes of the calls, in each type."""
        self.stop()
        self._written.result()
        device = self._arguments.device
        setup = {
            "model": str(self._checkpoint),
            "device": device if device.startswith("cuda") else "cpu",
            "context": self._arguments.context,
        }
        with worker(script, self._arguments.peer_python) as call:
            return [
                call("run", setup=setup | {"dtype": dtype}, calls=calls, rounds=rounds)
                for dtype in dtypes
            ]

    def close(self) -> None:
        self._closed = True
        self.stop()
        self.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self) -> None:
        started = time.monotonic()
        checkpoints.write(self.shape.config, self._checkpoint)
        self.seconds["write the checkpoint"] = time.monotonic() - started

    def _build(self, precision: str) -> None:
        self._written.result()
        started = time.monotonic()
        self._finish(["benchmarks.gpu.build", *self._serve(precision)], {})
        self.seconds[f"build in {precision}"] = time.monotonic() - started

    def _serve(self, precision: str) -> list[str]:
        given = self._arguments
        flags = f"--device={given.device}", f"--precision={precision}", f"--context={given.context}"
        return ["serve", str(self._checkpoint), *flags, *given.serve]

    def _running(self, command: list[str], **variables: str) -> Any:
        return servers.running(command, cwd=ROOT, env=self._environment | variables)

    def _finish(self, words: list[str], variables: dict[str, str]) -> None:
        with self._running([sys.executable, "-m", *words], **variables) as (process, log):
            while process.poll() is None and not self._closed:
                time.sleep(0.05)
            if process.poll() != 0:
                output = log.read_text(errors="replace")
                raise CheckError(f"{output}\n{words[0]} ended with status {process.poll()}")
