"""Measures logitree through its server, and its peers in the same run. See docs/performance.md."""

import json
import sys
from argparse import Namespace
from contextlib import ExitStack

import onnxruntime

from benchmarks import (
    cold,
    contenders,
    detokenizer,
    fairness,
    generation,
    growth,
    large_build,
    memory,
    processor,
    serving,
    shapes,
    spans,
    speed,
    stock_client,
    targets,
    workloads,
)
from benchmarks.arguments import parse
from benchmarks.calls import Calls
from benchmarks.release import Release
from benchmarks.subject import CACHE_MB, Subject
from benchmarks.worker import run_peer
from logitree import Client
from tests.support import servers


def main(arguments: Namespace) -> None:
    sections, release = set(arguments.only), None
    if arguments.against != "none" and sections & {"speed", "generation"}:
        release = Release(arguments.against, arguments.out)
    subject = Subject(arguments.device, arguments.out, wide=arguments.wide)
    chosen = _workloads(subject, arguments)
    where = f"{arguments.device}, with {processor.NAME} and ONNX Runtime {onnxruntime.__version__}"
    print(f"{subject.name} on {where}\n", flush=True)
    if "build" in sections:
        large_build.report(arguments.device)
    if "speed" in sections:
        _speed(subject, release, chosen, arguments)
    if "memory" in sections:
        memory.report(subject, arguments.precisions)
    if "generation" in sections:
        peer = "lm-eval" in arguments.peers
        generation.report(subject, arguments.precisions, release, arguments.repeats, peer=peer)
    if "detokenizer" in sections:
        detokenizer.report()
    if sections & {"serving", "spans", "harness"}:
        _on_one_server(subject, arguments)
    if "growth" in sections:
        growth.report(Calls(subject, arguments.precisions[0]), arguments.matching)
    if "shapes" in sections:
        shapes.report(arguments.matching)
    if "fairness" in sections:
        fairness.report(
            Calls(subject, arguments.precisions[0]), arguments.matching, arguments.watch
        )


def _workloads(subject: Subject, arguments: Namespace) -> list[workloads.Workload]:
    if arguments.files:
        return [workloads.read(path, subject.tokenizer, arguments.rows) for path in arguments.files]
    built_in = workloads.built_in(subject.tokenizer, arguments.scale)
    return [workload for workload in built_in if workload.name in arguments.workloads]


def _speed(
    subject: Subject,
    release: Release | None,
    chosen: list[workloads.Workload],
    arguments: Namespace,
) -> None:
    with ExitStack() as stack:
        field = contenders.ours(stack, subject, arguments.precisions, release)
        field |= contenders.peers(stack, subject, arguments.peers, arguments.sample)
        results = [speed.measure(subject, field, one, arguments.repeats) for one in chosen]
    if subject.device == "cpu":
        targets.report(results, release)
    (arguments.out / "speed.json").write_text(json.dumps(results, indent=1))
    run_peer("plot", results=results, path=str(arguments.out.resolve() / "speed.svg"))


def _on_one_server(subject: Subject, arguments: Namespace) -> None:
    sections, precision = arguments.only, arguments.precisions[0]
    flags = f"--cache-mb={CACHE_MB}", "--device", subject.device, "--precision", precision
    print(f"\nIn {precision}:")
    with servers.embedded(subject.folder, *flags) as server, Client(server.url("grpc")) as client:
        cold.warm_up(client, (CACHE_MB << 20) // subject.cache_bytes_per_token)
        if "serving" in sections:
            serving.report(subject, server, client, arguments.repeats)
        if "spans" in sections:
            spans.report(subject, client, arguments.repeats)
        if "harness" in sections:
            stock_client.report(subject, server.url())


if __name__ == "__main__":
    try:
        main(parse(__doc__))
    except (OSError, RuntimeError, ValueError) as error:  # A bad file, commit, device or precision.
        sys.exit(str(error))
