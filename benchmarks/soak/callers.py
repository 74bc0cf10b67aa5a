"""The calls, and what each must get."""

import asyncio
import gzip
import json
import math
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import aiohttp

from benchmarks.soak.cluster import BODY_MB
from logitree import AsyncClient, InvalidRequestError, Span, TooLargeError
from logitree.transport.retries import ResetError, Retries
from tests.support import servers, tokenizers

Call = tuple[str, tuple[Any, ...], dict[str, Any]]  # A client's method, and its arguments.

_KILL_SECONDS = 10  # For the calls that a replica had in hand to come to their end.
_KINDS = {"good": 900, "bad": 75, "oversized": 5, "abandoned": 20}
_BAD = [  # The path, the body, its encoding and the status that it must get.
    ("/score", b'{"requests": [{"prompt_ids": [1]', "identity", 400),
    ("/score", b'{"requests": [{"prompt_ids": [999], "continuation_ids": [1]}]}', "identity", 400),
    ("/choose", b"\xff\xfe", "identity", 400),
    ("/v1/completions", json.dumps({"prompt": [5] * 9999}).encode(), "identity", 400),
    ("/nowhere", b"", "identity", 404),
]
_OVERSIZED = [
    ("/score/text", b"[" * 100_000, "identity", 413),
    ("/score", gzip.compress(b" " * (4 * BODY_MB << 20)), "gzip", 413),
]


def _good_calls(rows: int) -> list[Call]:
    draw, calls = random.Random(0), list[Call]()

    def text(most: int) -> str:
        return "".join(draw.choices(tokenizers.WORDS, k=draw.randint(1, most)))

    def ids(most: int) -> list[int]:
        return draw.choices(range(3, 250), k=draw.randint(1, most))

    prefixes = [(text(60), ids(100)) for _ in range(20)]
    documents = [Span(text(20), isolated=True) for _ in range(20)]
    for seed in range(50):
        start, start_ids = draw.choice(prefixes)
        prompt = start + text(20)
        calls += [
            ("score", ([*draw.sample(documents, 3), text(5)], text(5)), {}),
            ("choose", (prompt, [text(4) for _ in range(4)]), {}),
            ("perplexity", (text(100),), {"window": 128}),
            ("generate", (prompt,), {"seed": seed, "max_tokens": 4}),
        ]
        for top_k in 0, 3:
            texts = [
                {"prompt": prompt, "continuation": text(8), "top_k": top_k} for _ in range(rows)
            ]
            calls.append(("score_batch", (texts,), {}))
        for _ in range(10):
            pairs = [{"prompt_ids": start_ids, "continuation_ids": ids(8)} for _ in range(rows)]
            calls.append(("score_batch", (pairs,), {}))
    return calls


async def _result(client: AsyncClient, call: Call, **more: Any) -> Any:
    name, arguments, options = call
    if name == "score_batch":
        return (await client.score_batch([row | more for row in arguments[0]])).results
    result = await getattr(client, name)(*arguments, **options, **more)
    return result.tokens if name == "generate" else result


class Callers:
    """Their clients send a call again as they do by default, and each time is counted."""

    def __init__(self, rows: int) -> None:
        self._calls, self._expected = _good_calls(rows), list[list[Any]]()
        self.counts = Counter[str]()
        self.killed_at = -math.inf

    async def learn(self, model: Path) -> None:
        """What a model answers in this process, with no cache and no other caller."""
        async with AsyncClient(model_repository=model, threads=1) as client:
            self._expected.append([await _result(client, x, cache=False) for x in self._calls])

    def counting_retries(self) -> Any:
        pause_or_raise = Retries.pause_or_raise

        async def counted(retries: Retries, error: Any, failures: int) -> None:
            await pause_or_raise(retries, error, failures)
            at_kill = time.monotonic() < self.killed_at + _KILL_SECONDS
            why = " at the kill" if at_kill else " for a reset" * isinstance(error, ResetError)
            self.counts[f"sent again{why}"] += 1

        return patch.object(Retries, "pause_or_raise", counted)

    async def call(self, proxy: servers.Server, number: int, is_over: Callable[[], bool]) -> None:
        draw, url = random.Random(number), proxy.url(["http", "grpc"][number % 2])
        async with (
            AsyncClient(url, timeout=120) as client,
            aiohttp.ClientSession(proxy.url()) as session,
        ):
            while not is_over():
                [kind] = draw.choices(list(_KINDS), list(_KINDS.values()))
                await self._counted(kind, draw, client, session)

    async def _counted(self, kind: str, *arguments: Any) -> None:
        try:
            requests = await getattr(self, f"_{kind}")(*arguments) or 1
            self.counts.update({kind: 1, "calls": 1, "requests": requests})
        except Exception as error:
            self.counts["failed"] += 1
            print(f"{kind}: {error!r}", file=sys.stderr)

    async def _good(self, draw: random.Random, client: AsyncClient, _: object) -> int:
        """A whole reply is one model's, or it counts as changed."""
        result = await _result(client, self._calls[at := draw.randrange(len(self._calls))])
        models = [f"model {n}" for n, own in enumerate(self._expected, 1) if own[at] == result]
        self.counts[models[0] if models else "changed"] += 1
        return len(result) if self._calls[at][0] == "score_batch" else 1

    async def _bad(self, draw: random.Random, client: AsyncClient, session: Any) -> None:
        if draw.random() < 0.5:
            return await self._refused(session, *draw.choice(_BAD))
        with suppress(InvalidRequestError):
            await client.score_batch([{"prompt": "a", "continuation": x} for x in ("b", "")])
            raise AssertionError("an empty continuation was scored")

    async def _oversized(self, draw: random.Random, client: AsyncClient, session: Any) -> None:
        if draw.random() < 0.5:
            return await self._refused(session, *draw.choice(_OVERSIZED))
        with suppress(TooLargeError, ResetError):  # HAProxy may lose gRPC's status for it.
            await client.perplexity("a" * ((BODY_MB << 20) + 1))
            raise AssertionError("a message past the limit was taken")

    async def _abandoned(self, draw: random.Random, client: AsyncClient, _: object) -> None:
        if draw.random() < 0.5:
            async with aclosing(client.generate_stream("Hi", max_tokens=300)) as pieces:
                await anext(pieces)
            return
        rows = [
            {"prompt_ids": [n] * 300, "continuation_ids": [1]}
            for n in draw.choices(range(400), k=10)
        ]
        with suppress(TimeoutError):
            await asyncio.wait_for(client.score_batch(rows), draw.random() / 50)

    async def _refused(
        self, session: Any, path: str, body: bytes, encoding: str, status: int
    ) -> None:
        async with session.post(path, data=body, headers={"content-encoding": encoding}) as reply:
            if reply.status != status:
                raise AssertionError(f"{path} answered {reply.status}, not {status}")
