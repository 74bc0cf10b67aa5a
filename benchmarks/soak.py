"""Many callers at one server: good, bad, oversized and abandoned requests, on both protocols.

The model is small and random, so that minutes hold many requests, and its cache overflows.
"""

import argparse
import asyncio
import gzip
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing, suppress
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from benchmarks.report import HEADER, row
from logitree import AsyncClient, InvalidRequestError, Span, TooLargeError
from tests.support import checkpoints, servers, tokenizers

_BODY_MB = 4
_BAD = [  # The path, the body, its encoding and the status that it must get.
    ("/score", b'{"requests": [{"prompt_ids": [1]', "identity", 400),
    ("/score", b'{"requests": [{"prompt_ids": [999], "continuation_ids": [1]}]}', "identity", 400),
    ("/choose", b"\xff\xfe", "identity", 400),
    ("/v1/completions", json.dumps({"prompt": [5] * 9999}).encode(), "identity", 400),
    ("/nowhere", b"", "identity", 404),
]
_OVERSIZED = [
    ("/score/text", b"[" * 100_000, "identity", 413),
    ("/score", gzip.compress(b" " * (64 << 20)), "gzip", 413),
]


def _good_calls() -> list[tuple[str, tuple[Any, ...], dict[str, Any]]]:
    draw, calls = random.Random(0), []

    def text(most: int) -> str:
        return "".join(draw.choices(tokenizers.WORDS, k=draw.randint(1, most)))

    prefixes, documents = (
        [text(60) for _ in range(20)],
        [Span(text(20), isolated=True) for _ in range(20)],
    )
    for seed in range(100):
        prompt = draw.choice(prefixes) + text(20)
        calls += [
            ("score", (prompt, text(20)), {"top_k": draw.choice([0, 3])}),
            ("score", ([*draw.sample(documents, 3), text(5)], text(5)), {}),
            ("choose", (prompt, [text(4) for _ in range(4)]), {}),
            ("perplexity", (text(200),), {"window": 128}),
            ("generate", (prompt,), {"seed": seed, "max_tokens": 8}),
        ]
    return calls


class _Soak:
    def __init__(self, server: servers.Server) -> None:
        self._server, self._calls, self._expected = server, _good_calls(), list[Any]()
        self.counts = Counter[str]()

    async def run(self, clients: int, seconds: float) -> list[float]:
        """Gives the server's memory, once a second."""
        async with AsyncClient(self._server.url()) as client:
            for at in range(len(self._calls)):
                self._expected.append(await self._call(client, at, cache=False))
        end, memory = time.monotonic() + seconds, []
        async with asyncio.TaskGroup() as group:
            for number in range(clients):
                group.create_task(self._caller(number, end))
            while time.monotonic() < end:
                pages = Path(f"/proc/{self._server.process.pid}/statm").read_text().split()[1]
                memory.append(int(pages) * os.sysconf("SC_PAGESIZE") / 1e6)
                await asyncio.sleep(1)
        return memory

    async def _caller(self, number: int, end: float) -> None:
        draw, url = random.Random(number), self._server.url(["http", "grpc"][number % 2])
        async with AsyncClient(url, retries=0) as client, aiohttp.ClientSession() as session:
            while time.monotonic() < end:
                [kind] = draw.choices(["good", "bad", "oversized", "abandoned"], [70, 12, 3, 15])
                try:
                    await getattr(self, f"_{kind}")(draw, client, session)
                    self.counts[kind] += 1
                except Exception as error:
                    self.counts["unexpected"] += 1
                    print(f"{kind}: {error!r}", file=sys.stderr)

    async def _call(self, client: AsyncClient, at: int, **more: Any) -> Any:
        name, arguments, options = self._calls[at]
        result = await getattr(client, name)(*arguments, **options, **more)
        return result.tokens if name == "generate" else result

    async def _good(self, draw: random.Random, client: AsyncClient, _: object) -> None:
        at = draw.randrange(len(self._calls))
        changed = await self._call(client, at) != self._expected[at]
        self.counts["changed"] += changed

    async def _bad(self, draw: random.Random, client: AsyncClient, session: Any) -> None:
        if draw.random() < 0.5:
            return await self._refused(session, *draw.choice(_BAD))
        with suppress(InvalidRequestError):
            await client.score_batch([{"prompt": "a", "continuation": x} for x in ("b", "")])
            raise AssertionError("an empty continuation was scored")

    async def _oversized(self, draw: random.Random, client: AsyncClient, session: Any) -> None:
        if draw.random() < 0.5:
            return await self._refused(session, *draw.choice(_OVERSIZED))
        with suppress(TooLargeError):
            await client.perplexity("a" * ((_BODY_MB << 20) + 1))
            raise AssertionError("a message past the limit was taken")

    async def _abandoned(self, draw: random.Random, client: AsyncClient, _: object) -> None:
        if draw.random() < 0.5:
            async with aclosing(client.generate_stream("Hi", max_tokens=300)) as pieces:
                await anext(pieces)
            return
        rows = [
            {"prompt_ids": [n] * 300, "continuation_ids": [1]}
            for n in draw.choices(range(400), k=50)
        ]
        with suppress(TimeoutError):
            await asyncio.wait_for(client.score_batch(rows), draw.random() / 5)

    async def _refused(
        self, session: Any, path: str, body: bytes, encoding: str, status: int
    ) -> None:
        url, headers = self._server.url() + path, {"content-encoding": encoding}
        async with session.post(url, data=body, headers=headers) as reply:
            if reply.status != status:
                raise AssertionError(f"{path} answered {reply.status}, not {status}")


def main() -> bool:
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOGITREE_CACHE"] = f"{folder}/cache"
        model = checkpoints.write_llama(Path(folder, "model"))
        with servers.embedded(model, "--cache-mb=4", f"--max-body-mb={_BODY_MB}") as server:
            memory = asyncio.run((soak := _Soak(server)).run(arguments.clients, arguments.seconds))
            time.sleep(2)
            metrics = server.metrics()
    counts, fifth = soak.counts, len(memory) // 5
    answered = {
        key[3]: n for key, n in metrics.items() if key[0] == "logitree_request_seconds_count"
    }
    failed = [status for status in answered if status.startswith(("5", "INTERNAL", "UNKNOWN"))]
    left = sum(n for key, n in metrics.items() if key[0].endswith(("_active", "queued_tokens")))
    early, late = median(memory[fifth : 2 * fifth]), median(memory[-fifth:])
    checks = [
        ("Server errors", f"{failed or 0}", "0", not failed),
        ("Unexpected answers", f"{counts['unexpected']}", "0", not counts["unexpected"]),
        (
            "Results with a changed bit",
            f"{counts['changed']} of {counts['good']}",
            "0",
            counts["good"] and not counts["changed"],
        ),
        ("Work left once all have gone", f"{left:.0f}", "0", not left),
        (
            "Memory in the second and the last fifth",
            f"{early:.0f} and {late:.0f} MB",
            "within 10%",
            late < 1.1 * early,
        ),
    ]
    print(f"{dict(+counts)}\n\n{HEADER}")
    for name, result, target, met in checks:
        row(name, result, target, bool(met))
    return all(met for *_, met in checks)


if __name__ == "__main__":
    sys.exit(not main())
