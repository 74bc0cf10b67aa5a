"""What a server holds for its model, with no cache."""

import re
import tempfile
from pathlib import Path

from benchmarks.report import HEADER, row
from benchmarks.subject import Subject
from logitree import Client
from tests.support import checkpoints, servers

_TEXT = "The ferry left at six, when the harbour was still grey. " * 4


def report(subject: Subject, precisions: list[str]) -> None:
    print(f"\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        tiny = checkpoints.write_llama(Path(scratch))
        for precision in precisions:
            flags = "--cache-mb=0", "--device", subject.device, "--precision", precision
            ours, bare = _resident(subject.folder, *flags), _resident(tiny, *flags)
            ratio = (ours - bare) / subject.checkpoint_bytes
            result = f"{ours / 1e6:.0f} MB, less {bare / 1e6:.0f} MB with a tiny model, "
            result += (
                f"against a checkpoint of {subject.checkpoint_bytes / 1e6:.0f} MB: {ratio:.2f}x"
            )
            row(f"Resident memory in {precision}, with no cache", result, "1.25x", ratio < 1.25)


def held(server: servers.Server, field: str) -> int:
    """Bytes, by a field of Linux's status of the process."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024


def forget_peak(server: servers.Server) -> int:
    """Linux counts VmHWM anew from what the process now holds, which is returned."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    return held(server, "VmRSS")


def _resident(*arguments: object) -> int:
    with servers.embedded(*arguments):  # A first start may build, which is not what is measured.
        pass
    with servers.embedded(*arguments) as server, Client(server.url("grpc")) as client:
        client.score_batch([{"prompt": f"{at}:", "continuation": _TEXT} for at in range(16)])
        return held(server, "VmRSS")
