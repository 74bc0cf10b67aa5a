"""Readies logitree's servers and the peers for a workload."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks import lineup, processor
from benchmarks.cold import cold_requests, timed, warm_up
from benchmarks.peers.packing import Pair
from benchmarks.release import Release
from benchmarks.remembered import remembered
from benchmarks.subject import Subject
from benchmarks.tuning import Settings, best_settings
from benchmarks.worker import Call, worker
from benchmarks.workloads import Workload
from logitree import Client

PEERS = {  # With their scripts in peers/.
    "lm-eval": ["harness"],
    "llama.cpp": ["llama"],
    "OpenVINO": ["vino"],
    "CTranslate2": ["translate", "translate_mkl"],
}

_TRIAL_TOKENS = 768


@dataclass(frozen=True)
class Entry:
    """A contender that is ready for one workload."""

    run: Callable[[], dict[str, Any]]  # Gives `seconds`, and the `sums` of the first pairs.
    share: float = 1  # Of the workload's arithmetic, which is all that it is timed on.
    settings: Settings = field(default_factory=dict)
    limit: int | None = None  # logitree's, as a multiple of the processor's rate in float32.


Contender = Callable[[Workload], Entry]


def ours(
    stack: ExitStack, subject: Subject, precisions: list[str], release: Release | None
) -> dict[str, Contender]:
    urls = lineup.start(stack, subject, precisions, release)
    doubled = lineup.title("int16") if processor.HAS_VNNI else None
    return {name: _served(url, 2 if name == doubled else 1) for name, url in urls.items()}


def peers(
    stack: ExitStack, subject: Subject, names: list[str], sample: int | None
) -> dict[str, Contender]:
    calls = [(name, stack.enter_context(worker(x))) for name in names for x in PEERS[name]]
    contenders = {}
    for name, call in calls:
        for dtype in call("types", has_bfloat16=subject.device != "cpu" or processor.HAS_BFLOAT16):
            contenders[f"{name} {dtype}"] = partial(_peer, subject, name, call, dtype, sample)
    return contenders


def _served(url: str, limit: int) -> Contender:
    with Client(url) as client:
        warm_up(client, lineup.CACHE_TOKENS)

    def run(pairs: list[Pair]) -> dict[str, Any]:
        with Client(url) as client:  # A kept connection would be closed as idle between turns.
            client.score([1], [2])  # It connects before the clock starts.
            seconds, scores = timed(client, cold_requests(pairs))
        return {"seconds": seconds, "sums": [score.sum for score in scores.results]}

    return lambda workload: Entry(partial(run, workload.pairs()), limit=limit)


def _peer(
    subject: Subject, name: str, call: Call, dtype: str, sample: int | None, workload: Workload
) -> Entry:
    setup = {"model": str(subject.folder), "scratch": str(subject.scratch)}
    score = partial(call, "score", setup=setup | {"device": subject.device, "dtype": dtype})
    work = partial(
        subject.arithmetic.work, sharing=call("offer", pairs=workload.pairs())["sharing"]
    )
    pairs = workload.first(lambda some: work(some).tokens >= sample) if sample else workload.pairs()
    offered = call("offer", pairs=pairs)["settings"]

    def cost(settings: Settings) -> float:
        """Seconds for a FLOP, on enough items to fill a batch."""
        if batch := settings.get("batch"):
            trial = workload.first(lambda some: len({(*p, *c[:-1]) for p, c in some}) >= batch)
        else:
            tokens = max(_TRIAL_TOKENS, settings.get("tokens", 0))
            trial = workload.first(lambda some: work(some).tokens >= tokens)
        return score(pairs=trial, **settings)["seconds"] / work(trial).flops

    question = processor.NAME, subject.device, name, dtype, pairs
    best = remembered(subject.scratch / "settings", question, partial(best_settings, offered, cost))
    share = work(pairs).flops / work(workload.pairs()).flops
    return Entry(partial(score, pairs=pairs, **best), share, best)
