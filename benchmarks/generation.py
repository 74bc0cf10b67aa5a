"""The rate of generation, against transformers' and the release's."""

import asyncio
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from benchmarks import lineup
from benchmarks.release import Release
from benchmarks.report import HEADER, row
from benchmarks.subject import Subject
from benchmarks.worker import worker
from logitree import AsyncClient

_STREAMS, _TOKENS, _PROMPT_TOKENS = 8, 128, 16
_SENTENCE = "the ferry left at six, when the harbour was still grey and the gulls had not yet come"
_PEER = "transformers' generate"


def report(
    subject: Subject, precisions: list[str], release: Release | None, repeats: int, *, peer: bool
) -> None:
    """Rates count the whole call, prompt included. No two streams share a token."""
    encoded = [subject.tokenizer.encode(f"{n}: {_SENTENCE}").ids for n in range(_STREAMS)]
    prompts = [subject.tokenizer.decode(ids[:_PROMPT_TOKENS]) for ids in encoded]
    ours, turns = [lineup.title(precision) for precision in precisions], {}
    with ExitStack() as stack:
        for name, url in lineup.start(stack, subject, precisions, release).items():
            turns[name, 1] = partial(_rate, url, prompts[:1], subject.end_id)
            if name in ours:
                turns[name, _STREAMS] = partial(_rate, url, prompts, subject.end_id)
        if peer:
            turns[_PEER, 1] = _peer(stack, subject, encoded[0][:_PROMPT_TOKENS])
        # They take turns, since a shared machine's memory bandwidth drifts, and that is the limit.
        rounds = [{key: turn() for key, turn in turns.items()} for _ in range(2 * repeats)]
    rates = {key: max(one[key] for one in rounds) for key in turns}
    rivals = ({release.title: 1.6} if release else {}) | ({_PEER: 2} if peer else {})
    print(f"\n{HEADER}")
    for name in ours:
        one, many = rates[name, 1], rates[name, _STREAMS]
        for rival, target in rivals.items():
            _compare(f"One stream of {name}, against {rival}", one, rates[rival, 1], target)
        _compare(f"{_STREAMS} streams of {name} together, against one", many, one, 4)


def _compare(name: str, ours: float, theirs: float, target: float) -> None:
    result = f"{ours:.1f} against {theirs:.1f} tokens/s, {ours / theirs:.2f}x"
    row(name, result, f"{target}x", ours >= target * theirs)


def _peer(stack: ExitStack, subject: Subject, prompt: list[int]) -> Callable[[], float]:
    call = stack.enter_context(worker("generate"))
    setup = {"model": str(subject.folder), "device": subject.device}
    return lambda: _TOKENS / call("run", **setup, prompt=prompt, tokens=_TOKENS)


def _rate(url: str, prompts: list[str], end_id: int) -> float:
    options = {"max_tokens": _TOKENS, "temperature": 0, "logit_bias": {end_id: -1000}}

    async def stream(client: AsyncClient, prompt: str) -> int:
        events = client.generate_stream(prompt, cache_salt=uuid.uuid4().hex, **options)
        return len([_ async for _ in events])

    async def together() -> float:
        async with AsyncClient(url) as client:
            started = time.perf_counter()
            counts = await asyncio.gather(*(stream(client, prompt) for prompt in prompts))
            return sum(counts) / (time.perf_counter() - started)

    return asyncio.run(together())
