"""What the report ran on, and whether the GPU's tests pass there."""

import json
import os
import platform
import shutil
import subprocess
import sys
from argparse import Namespace
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.gpu.document import CheckError, Document
from benchmarks.worker import ROOT
from tests.support import servers

_PACKAGES = "logitree", "onnx", "numpy", "grpcio", "triton", "nvidia-cublas", "nvidia-cuda-runtime"
_MARKS = {"cuda": "gpu", "webgpu": "webgpu", "cpu": "not (gpu or webgpu or compiled or thorough)"}
_ASK_VERSIONS = """
import importlib.metadata as m, importlib.util as u, json
names = "torch", "transformers", "vllm"
print(json.dumps({name: u.find_spec(name) and m.version(name) for name in names}))
"""


@cache
def peer_versions(python: Path) -> dict[str, str | None]:
    return json.loads(subprocess.check_output([python, "-c", _ASK_VERSIONS]))


def describe(document: Document, arguments: Namespace) -> None:
    with document.section("Machine"):
        query = "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader"
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        # The first on the path is the one that is imported.
        ours = {found.name: found.version for found in reversed([*distributions()])}
        wanted = [name for name in ours if name in _PACKAGES or str(name).startswith("onnxruntime")]
        document.table("", "")
        document.row("GPU, memory, compute capability, driver", _output("nvidia-smi", *query))
        document.row("Host", f"{os.cpu_count()} cores, {memory >> 30} GiB, {platform.platform()}")
        document.row("Commit", _output("git", "describe", "--always", "--dirty"))
        document.row("Python", platform.python_version())
        document.row("Packages", ", ".join(f"{name} {ours[name]}" for name in sorted(wanted)))
        theirs = peer_versions(arguments.peer_python).items()
        document.row("Peers", ", ".join(f"{name} {own or 'missing'}" for name, own in theirs))


def test(document: Document, scratch: Path, device: str) -> None:
    marks = _MARKS[device.partition(":")[0]]
    with document.section("Tests"):
        # One at a time, since a model's cache is sized by the memory that it finds free.
        options = ["-q", "--tb=short", f"--basetemp={scratch}"]
        command = [sys.executable, "-m", "pytest", "-m", marks, "tests/gpu", *options]
        with servers.running(command, cwd=ROOT) as (process, log):
            status, output = process.wait(), log.read_text(errors="replace").strip()
        shutil.rmtree(scratch, ignore_errors=True)
        document.add("", f"`pytest -m '{marks}' tests/gpu`: {output.splitlines()[-1]}")
        if status:
            raise CheckError(output)


def _output(*command: str) -> str:
    try:
        text = subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return f"unknown: {command[0]} did not answer"
    return "; ".join(text.splitlines())
