"""The server's own targets: concurrency, overhead, memory and scaling."""

import asyncio
import json
import random
import socket
import statistics
import time
from typing import Any

from benchmarks import memory, workloads
from benchmarks.cold import cold_requests, timed
from benchmarks.report import HEADER, row
from benchmarks.subject import CACHE_MB, Subject
from logitree import AsyncClient, Client
from tests.support.servers import Server

_CLIENTS = 32


def report(subject: Subject, server: Server, client: Client, repeats: int) -> None:
    print(f"\n{HEADER}")
    _overhead(server.http)
    for workload in workloads.built_in(subject.tokenizer)[:2]:
        pairs, together, singly = workload.pairs(), [], []
        for _ in range(repeats):
            together.append(timed(client, cold_requests(pairs))[0])
            singly.append(asyncio.run(_singly(server.url("grpc"), cold_requests(pairs))))
        share = min(together) / min(singly)
        name = f"{_CLIENTS} clients against one call, {workload.name}"
        row(name, f"{share:.0%}", "80%", share >= 0.8)
    for count, length in ((300, 8), (7, 1000)):
        _scaling(client, count, length)
    peak = memory.held(server, "VmHWM")
    bound = subject.checkpoint_bytes + (CACHE_MB << 20) + 1e9
    row(
        "Peak memory over all of these",
        f"{peak / 1e9:.2f} GB",
        f"{bound / 1e9:.2f} GB",
        peak < bound,
    )


def _overhead(address: str) -> None:
    """A round trip less the logits node's own time, or all of it where the model does not run."""
    host, port = address.rsplit(":", 1)
    connection = socket.create_connection((host, int(port)))  # Bare, so that it adds little itself.

    def call(path: str, request: dict[str, Any]) -> tuple[float, float]:
        body = json.dumps({"requests": [request]})
        head = f"POST {path} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {len(body)}"
        reply, started = b"", time.perf_counter()
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        while not reply.endswith(b"}"):
            reply += connection.recv(1 << 16) or b"closed}"
        seconds = time.perf_counter() - started
        return seconds, json.loads(reply.partition(b"\r\n\r\n")[2])["stats"]["seconds"]

    for path, request in {
        "/score": {"prompt_ids": [504, 3575, 282, 4649, 314], "continuation_ids": [7042]},
        "/score/text": {"prompt": "The capital of France is", "continuation": " Paris"},
    }.items():
        fresh = [call(path, request | {"cache": False}) for _ in range(100)]
        times = {
            "outside the logits node": [whole - inside for whole, inside in fresh],
            "whole, from the cache": [call(path, request)[0] for _ in range(100)],
        }
        for name, seconds in times.items():
            median = 1000 * statistics.median(seconds)
            row(f"A small `{path}` request, {name}", f"{median:.2f} ms", "2 ms", median < 2)


async def _singly(url: str, requests: list[dict[str, Any]]) -> float:
    waiting = iter(requests)

    async def work() -> None:
        async with AsyncClient(url) as client:
            for request in waiting:
                await client.score_batch([request])

    started = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(_CLIENTS)))
    return time.perf_counter() - started


def _scaling(client: Client, count: int, length: int) -> None:
    draw = random.Random(length)

    def seconds(count: int) -> float:
        pairs = [([at], draw.choices(range(40000), k=length)) for at in range(count)]
        return timed(client, cold_requests(pairs))[0]

    before, tenfold, after = seconds(count), seconds(10 * count), seconds(count)
    ratio = tenfold / statistics.mean([before, after])
    name = f"{10 * count:,} continuations of {length:,} tokens against {count}"
    row(name, f"{ratio:.1f}x", "11x", ratio <= 11)
