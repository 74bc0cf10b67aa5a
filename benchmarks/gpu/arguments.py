"""The report's command line."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

from benchmarks.arguments import positive, some_of
from benchmarks.gpu.calls import WORKLOADS
from benchmarks.gpu.checkpoints import SHAPES
from benchmarks.gpu.speed import PEERS
from benchmarks.worker import PEER_PYTHON

_SECTIONS = ["machine", "tests", "errors", "speed", "profile"]
_REAL_SHAPES = ["qwen3-0.6b", "llama-3.1-8b", "smollm2-135m"]
_PRECISIONS = {
    "cuda": ["float16", "bfloat16", "float32"],
    "webgpu": ["float16"],
    "cpu": ["float32"],
}


def parse(words: list[str], description: str | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-report", description=description)
    add = parser.add_argument
    add("--only", **some_of(_SECTIONS, "all"), default=_SECTIONS)
    add("--shapes", **some_of([*SHAPES], "the first three"), default=_REAL_SHAPES)
    add("--workloads", **some_of(WORKLOADS, "all"), default=WORKLOADS)
    add("--peers", **some_of([*PEERS, "none"], "all"), default=[*PEERS])
    add("--device", default="cuda", help="cuda, cuda:N, webgpu or cpu (default: %(default)s)")
    add(
        "--precisions",
        nargs="+",
        metavar="NAME",
        help="whose errors are measured. The first is timed and profiled, and so is each that has "
        "targets. A large shape has only one (default: float16 bfloat16 float32; float16 on "
        "WebGPU; float32 on a CPU)",
    )
    add("--context", type=positive(int), default=4096, help="in tokens (default: %(default)s)")
    add(
        "--serve",
        type=shlex.split,
        default=[],
        metavar="FLAGS",
        help="more for `logitree serve`, as in --serve='--cache-mb 8000'",
    )
    add("--rounds", type=positive(int), default=3, help="the median counts (default: %(default)s)")
    add("--seconds", type=positive(float), default=1.5, help="of a round (default: %(default)s)")
    add("--in-flight", type=positive(int), default=4, help="calls at once (default: %(default)s)")
    add(
        "--peer-python",
        type=_program,
        default=PEER_PYTHON if PEER_PYTHON.exists() else Path(sys.executable),
        metavar="PATH",
        help="the interpreter that has the peers (default: that of .venv-peers, or else this one)",
    )
    add("--out", type=Path, default=Path("build/gpu-report.md"), help="(default: %(default)s)")
    arguments = parser.parse_args(words)
    if not (usual := _PRECISIONS.get(arguments.device.partition(":")[0])):
        parser.error(f"--device must be cuda, cuda:N, webgpu or cpu, not {arguments.device!r}")
    arguments.precisions = list(dict.fromkeys(arguments.precisions or usual))
    arguments.shapes = list(dict.fromkeys(arguments.shapes))
    arguments.peers = [name for name in PEERS if name in arguments.peers]
    return arguments


def _program(name: str) -> Path:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return Path(path).absolute()  # Resolving its link would leave its environment.
