"""Each route at ten times its usual size, in one dimension at a time."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks import memory
from benchmarks.calls import Call, Calls
from benchmarks.report import HEADER, row

_TARGET = 12
_LEAST_BYTES = 4e6  # Allocators take and return megabytes at a time, so less than this is noise.
_ROUNDS = 3


class _Case(NamedTuple):
    name: str
    usual: int
    call: Callable[[int], Call]


def report(calls: Calls, matching: str) -> None:
    print(
        "\nMemory is a fresh server's peak over its idle state. The usual size counts as "
        f"{_LEAST_BYTES / 1e6:.0f} MB at least.\n\n{HEADER}"
    )
    for case in _cases(calls):
        name, target = f"{case.name}: {10 * case.usual:,} against {case.usual:,}", f"{_TARGET}x"
        if matching in name:
            try:
                result, ratio = _measure(calls, case)
                row(name, result, target, ratio <= _TARGET)
            except RuntimeError as refusal:
                row(name, str(refusal), target, met=False)


def _cases(calls: Calls) -> Iterator[_Case]:
    def each(route: str, call: Callable[..., Call], **usual: int) -> Iterator[_Case]:
        """The other dimensions stay as small as they can, or they would hide this one's growth."""
        for dimension, size in usual.items():
            yield _Case(f"{route}, {dimension}", size, lambda n, at=dimension: call(**{at: n}))

    for route, score in ("`/score`", calls.score), ("`/score/text`", calls.score_text):
        yield from each(route, score, rows=32, prompt=100, continuation=100)
        yield from each(route, partial(score, continuation=100), top_k=20)
    yield from each("`/score` with few-shot examples", calls.score, prompt=600)
    for method in "sum", "greedy":
        route, choose = f"`/choose` by {method}", partial(calls.choose, method, choices=4)
        yield from each(route, choose, rows=16, prompt=100, choices=20, choice=25)
        yield _Case(f"{route}, numbers", 1000, partial(calls.choose_number, method))
    too_long = partial(calls.choose_number, "sum", prompt=calls.text_of_bytes(100_000))
    yield _Case("`/choose` after 100 KB, which is `over_ctx`, choices", 20, too_long)
    yield _Case(
        "`/choose` that is `over_ctx`, bytes",
        100_000,
        lambda size: calls.choose_number("sum", 20, calls.text_of_bytes(size)),
    )
    yield from each("`/perplexity`", calls.perplexity, rows=32)
    yield from each(
        "`/perplexity` in windows of 512", partial(calls.perplexity, window=512), text=512
    )
    yield from each("`/perplexity` of 2,000", partial(calls.perplexity, text=2000), window=200)
    yield from each("`generate`", calls.generate, prompt=100, tokens=20)
    yield from each("`generate`", partial(calls.generate, tokens=8), top_logprobs=20)
    route = "`/v1/completions` with echo"
    yield from each(route, calls.echo, rows=32, prompt=100, tokens=20)
    yield from each(route, partial(calls.echo, prompt=100), logprobs=20)
    yield from each(route, partial(calls.echo, tokens=8), n=4)
    yield from each("`/tokenize`", calls.tokenize, size=100_000)
    yield from each("`/detokenize`", calls.detokenize, length=20_000)


def _measure(calls: Calls, case: _Case) -> tuple[str, float]:
    """In words, and the worse of the two ratios."""
    seconds, grown = [], []
    with calls.server() as server:
        # What a first call reads or builds, such as the mapped weights, belongs to the idle state.
        for tiny in calls.score_text, calls.choose, calls.perplexity, calls.generate, calls.echo:
            tiny().seconds(server)
        idle = memory.forget_peak(server)
        for size in case.usual, 10 * case.usual:
            rounds = [case.call(size).seconds(server)]
            grown.append(memory.held(server, "VmHWM") - idle)
            while len(rounds) < _ROUNDS and sum(rounds) < 1:
                rounds.append(case.call(size).seconds(server))  # New words, which no lease holds.
            seconds.append(statistics.median(rounds))
    longer, larger = seconds[1] / seconds[0], grown[1] / max(grown[0], _LEAST_BYTES)
    time = f"{longer:.1f}x the time ({seconds[0]:.3f} to {seconds[1]:.3f} s)"
    room = f"{larger:.1f}x the memory ({grown[0] / 1e6:.0f} to {grown[1] / 1e6:.0f} MB)"
    return f"{time}, {room}", max(longer, larger)
