"""The workloads through a server, and then through the peers."""

from argparse import Namespace
from math import ceil

import numpy as np

from benchmarks.gpu import calls
from benchmarks.gpu.document import CheckError, Document
from benchmarks.gpu.machine import peer_versions
from benchmarks.gpu.model import Model
from benchmarks.peers.packing import Pair
from benchmarks.report import verdict

PEERS = {  # With each one's script in peers/, and how it runs.
    "transformers": (
        "batched",
        "It runs SDPA on sorted batches, computes each distinct input once, and makes logits for "
        "the scored rows alone.",
    ),
    "vllm": (
        "prefill",
        "It runs with `prompt_logprobs` and prefix caching. We have never run this comparison.",
    ),
}

_TARGETS = {"qwen3-0.6b": {"documents": 150_000, "few-shot": 250_000, "prompts": 250_000}}
_AGREEMENT = 0.75  # Mean, for a token. bfloat16's rounding gives about 0.1, and a wrong context 3.


def report(document: Document, model: Model, arguments: Namespace) -> None:
    work = {
        x: pairs for x, pairs in calls.built_in(model.shape).items() if x in arguments.workloads
    }
    ours: dict[str, calls.Round] = {}
    with document.section(f"Speed, in the shapes of {model.shape.title}"):
        document.add(
            "",
            f"A server in {model.precisions[0]} gets ids over gRPC, {arguments.in_flight} calls at "
            "a time, and none can use another's cache. Rates are tokens a second in the median of "
            f"{arguments.rounds} rounds. `prompts` are the documents with few tokens scored. The "
            "targets are for computed tokens on an H100.",
        )
        address = model.address(model.precisions[0])
        document.table("workload", "computed", "range", "requested", "a round", "target", "")
        for name, pairs in work.items():
            with document.attempt(f"{name}, {model.shape.title}"):
                rounds = _rounds(address, pairs, arguments)
                ours[name] = rounds[len(rounds) // 2]
                document.row(name, *_figures(rounds), *_target(model, name, ours[name]))
                scores = np.concatenate([one.logprobs for one in rounds])
                _check(_difference(scores, scores[0]), "the same call's earlier scores")
        document.add("", "The server's log:", "", "```text", model.server_log()[-4000:], "```")
    for peer in arguments.peers if ours else ():
        with document.section(f"Beside {peer}, in the shapes of {model.shape.title}"):
            _beside(document, model, peer, {x: work[x] for x in ours}, ours, arguments)


def _rounds(address: str, pairs: list[Pair], arguments: Namespace) -> list[calls.Round]:
    """From the fastest to the slowest, after a round to warm up and one to find their size."""
    count = in_flight = arguments.in_flight
    for _ in range(2):
        trial = calls.send(address, pairs, count, in_flight)
    count = max(count, ceil(count * arguments.seconds / trial.seconds))
    rounds = [calls.send(address, pairs, count, in_flight) for _ in range(arguments.rounds)]
    return sorted(rounds, key=lambda one: one.seconds / one.computed)


def _figures(rounds: list[calls.Round]) -> list[str]:
    rates, middle = [one.computed / one.seconds for one in rounds], len(rounds) // 2
    usual = rounds[middle]
    return [
        f"{rates[middle]:,.0f}",
        f"{rates[-1]:,.0f} to {rates[0]:,.0f}",
        f"{usual.requested / usual.seconds:,.0f}",
        f"{len(usual.logprobs)} calls, {usual.computed:,} computed, {usual.seconds:.2f} s",
    ]


def _target(model: Model, workload: str, usual: calls.Round) -> tuple[str, str]:
    if not (target := _TARGETS.get(model.name, {}).get(workload)):
        return "", ""
    return f"{target:,}", verdict(usual.computed / usual.seconds >= target)


def _beside(
    document: Document,
    model: Model,
    peer: str,
    work: dict[str, list[Pair]],
    ours: dict[str, calls.Round],
    arguments: Namespace,
) -> None:
    if not peer_versions(arguments.peer_python)[peer]:
        document.add("", f"Not run: {arguments.peer_python} has no {peer}.")
        return
    script, method = PEERS[peer]
    dtype = "bfloat16" if arguments.device.startswith("cuda") else "float32"
    document.add("", f"{peer} scores one of those calls in {dtype}, in its own process. {method}")
    [theirs] = model.peer(script, [dtype], work, arguments.rounds)
    document.table(
        "workload", "its computed", "its requested", "logitree's speed-up", "mean difference"
    )
    for name, our in ours.items():
        with document.attempt(f"{name} beside {peer}, {model.shape.title}"):
            their, count = theirs[name], len(our.logprobs)
            difference = _difference(our.logprobs, np.array(their["logprobs"]))
            document.row(
                name,
                f"{their['computed'] / their['seconds']:,.0f}" if "computed" in their else "",
                f"{our.requested / count / their['seconds']:,.0f}",
                f"{their['seconds'] * count / our.seconds:.2f}x",
                f"{difference:.1e}",
            )
            _check(difference, f"those of {peer}")


def _difference(logprobs: np.ndarray, expected: np.ndarray) -> float:
    """The mean difference of a token's log-probability, in the call where it is largest."""
    return float(np.abs(logprobs - expected).mean(axis=1).max())


def _check(difference: float, whose: str) -> None:
    if not difference < _AGREEMENT:  # A NaN too.
        raise CheckError(f"logitree's scores differ from {whose} by {difference:.2f} a token")
