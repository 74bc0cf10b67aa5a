"""The workloads through a server, and then through the peers."""

from argparse import Namespace
from math import ceil
from statistics import median

import numpy as np

from benchmarks.gpu import calls
from benchmarks.gpu.document import CheckError, Document
from benchmarks.gpu.machine import peer_versions
from benchmarks.gpu.model import Model
from benchmarks.gpu.targets import ONE_STREAM, TARGETS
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
        "It runs with `prompt_logprobs`, or with its prefix cache and `logprob_token_ids` where "
        "that is faster.",
    ),
}

_GENERATED = 128
_AGREEMENT = 0.75  # Mean, for a token. bfloat16's rounding gives about 0.1, and a wrong context 3.


def report(document: Document, model: Model, arguments: Namespace) -> None:
    work = {
        x: pairs for x, pairs in calls.built_in(model.shape).items() if x in arguments.workloads
    }
    for precision in reversed(model.timed):  # The peers meet the first.
        ours: dict[str, calls.Round] = {}
        with document.section(f"Speed, in the shapes of {model.shape.title}, in {precision}"):
            _time(document, model, precision, work, ours, arguments)
    for peer in arguments.peers if ours else ():
        with document.section(f"Beside {peer}, in the shapes of {model.shape.title}"):
            _beside(document, model, peer, {x: work[x] for x in ours}, ours, arguments)


def _time(
    document: Document,
    model: Model,
    precision: str,
    work: dict[str, list[Pair]],
    ours: dict[str, calls.Round],
    arguments: Namespace,
) -> None:
    document.add(
        "",
        f"A server gets ids over gRPC, {arguments.in_flight} calls at a time, and none can use "
        f"another's cache. Rates are tokens a second in the median of {arguments.rounds} rounds. "
        "`prompts` are the documents with few tokens scored. The targets are for computed tokens "
        "on an H100. A score has moved if its bits differ between two of the calls.",
    )
    address = model.address(precision)
    document.table("workload", "computed", "range", "requested", "a round", "moved", "target", "")
    for name, pairs in work.items():
        with document.attempt(f"{name}, {model.shape.title}"):
            rounds = _rounds(address, pairs, arguments)
            ours[name] = usual = rounds[len(rounds) // 2]
            scores = np.concatenate([one.logprobs for one in rounds])
            target = _target(model, precision, name, usual.computed / usual.seconds)
            moved = f"{(scores != scores[0]).any(axis=0).mean():.2%}"
            document.row(name, *_figures(rounds), moved, *target)
            _check(_difference(scores, scores[0]), "the same call's earlier scores")
    with document.attempt(f"{ONE_STREAM}, {model.shape.title}"):
        rate = median(calls.generation_rate(address, _GENERATED) for _ in range(arguments.rounds))
        target = _target(model, precision, ONE_STREAM, rate)
        document.row(ONE_STREAM, f"{rate:,.0f}", "", "", f"{_GENERATED} generated", "", *target)
    document.add("", "The server's log:", "", "```text", model.server_log()[-4000:], "```")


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


def _target(model: Model, precision: str, workload: str, rate: float) -> tuple[str, str]:
    if not (target := TARGETS.get((model.name, precision), {}).get(workload)):
        return "", ""
    return f"{target:,}", verdict(rate >= target)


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
