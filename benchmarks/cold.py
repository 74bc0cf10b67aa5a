"""Calls that the server's cache cannot answer."""

import time
import uuid
from typing import Any

from benchmarks.peers.packing import Pair
from logitree import Client, Scores


def cold_requests(pairs: list[Pair]) -> list[dict[str, Any]]:
    salt = uuid.uuid4().hex
    return [{"prompt_ids": p, "continuation_ids": c, "cache_salt": salt} for p, c in pairs]


def timed(client: Client, requests: list[dict[str, Any]]) -> tuple[float, Scores]:
    started = time.perf_counter()
    scores = client.score_batch(requests)
    return time.perf_counter() - started, scores


def warm_up(client: Client, tokens: int) -> None:
    """Fill the cache with other texts, as on a server in use: it evicts, and has its memory."""
    others = [([at] * 128, [1]) for at in range(tokens // 128 - 4)]
    timed(client, cold_requests([*others, ([1], [2] * 512)]))
