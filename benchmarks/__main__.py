"""Measures logitree through its server, and its peers in the same run. See docs/performance.md."""

import argparse
import json
import os
import platform
import re
from pathlib import Path

import onnxruntime

from benchmarks import large_build, serving, spans, speed, stock_client, text_out, workloads
from benchmarks.subject import CACHE_MB, Subject, run_peer
from logitree import Client
from logitree_nodes import ModelError
from logitree_nodes.backends.device import check_device
from tests.support import servers


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="in place of the built-in workloads: JSON Lines of requests, or a .txt file",
    )
    parser.add_argument("--rows", type=int, help="use only a file's first rows, or windows of text")
    parser.add_argument("--only", choices=["speed", "serving", "text", "spans", "harness", "build"])
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--precision", default="float32", help="logitree's own")
    parser.add_argument("--baseline-only", action="store_true", help="skip the other peers")
    parser.add_argument("--repeats", type=int, default=2, help="the best one counts (default: 2)")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()

    try:
        check_device(arguments.device)
        subject = Subject(arguments.device, arguments.out)
        chosen = [
            workloads.read(path, subject.tokenizer, arguments.rows) for path in arguments.files
        ]
    except (ModelError, OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    arguments.out.mkdir(parents=True, exist_ok=True)
    where = f"{arguments.device}, with {_processor()} and ONNX Runtime {onnxruntime.__version__}"
    print(f"{subject.name} in {arguments.precision} on {where}\n")
    if arguments.only in (None, "build") and not chosen:
        large_build.report(arguments.device)
    if arguments.only != "build":
        _through_the_server(subject, chosen, arguments)


def _through_the_server(
    subject: Subject, chosen: list[workloads.Workload], arguments: argparse.Namespace
) -> None:
    flags = f"--cache-mb={CACHE_MB}", "--device", subject.device, "--precision", arguments.precision
    with servers.embedded(subject.folder, *flags) as server, Client(server.url("grpc")) as client:
        speed.warm_up(client, subject)
        if arguments.only in (None, "speed"):
            repeats, all_peers = arguments.repeats, not arguments.baseline_only
            results = [
                speed.measure(subject, client, workload, repeats, all_peers=all_peers)
                for workload in chosen or workloads.built_in(subject.tokenizer)
            ]
            (arguments.out / "speed.json").write_text(json.dumps(results, indent=1))
            run_peer("plot", results=results, path=str(arguments.out.resolve() / "speed.svg"))
        if arguments.only in (None, "serving") and not chosen:
            serving.report(subject, server, client, arguments.repeats)
        if arguments.only in (None, "text") and not chosen:
            text_out.report(subject, server.url("grpc"), arguments.repeats)
        if arguments.only in (None, "spans") and not chosen:
            spans.report(subject, client, arguments.repeats)
        if arguments.only in (None, "harness") and not chosen:
            stock_client.report(subject, server.url())


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}"


if __name__ == "__main__":
    main()
