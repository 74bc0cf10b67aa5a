"""How long a tiny call waits behind the largest that the default limits allow on each route."""

import os
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import cycle
from pathlib import Path

import msgspec

from benchmarks import memory
from benchmarks.calls import Call, Calls, post
from benchmarks.report import HEADER, row
from logitree_nodes.choice.tokenizer import MAX_ROWS
from logitree_nodes.scoring.rules import MAX_TOP_K
from logitree_nodes.tensors.rows import MAX_CELLS, MAX_TEXT_BYTES
from logitree_server.settings import Limits
from tests.support.servers import Server

_TARGET = 2
_PASS_TOKENS = 1024
_IDLE_SHARE, _IDLE_SECONDS = 0.1, 0.3  # Of one core, over this long.
_PATIENCE = 10  # Passes, after which a wait is given up.

_Shape = tuple[str, Callable[[], Call], Callable[[], Call]]
"""A name, the large call, and a tiny one of its route."""


def report(calls: Calls, matching: str, watch: float) -> None:
    with calls.server() as server:
        one_pass = calls.score(prompt=1, continuation=_PASS_TOKENS)
        unit = statistics.median(one_pass.seconds(server) for _ in range(3))
    print(
        f"\nA pass of {_PASS_TOKENS:,} scored tokens takes {unit:.2f} s. A large call's caller "
        f"leaves after {watch:g} s.\n\n{HEADER}"
    )
    for name, large, tiny in _shapes(calls):
        if matching in name:
            try:
                result, passes = _measure(calls, large(), tiny(), watch, unit)
                row(name, result, f"{_TARGET} passes", passes <= _TARGET)
            except RuntimeError as refusal:
                row(name, str(refusal), f"{_TARGET} passes", met=False)


def _shapes(calls: Calls) -> list[_Shape]:
    most, body, context = Limits().max_requests, Limits().body_bytes - 1000, calls.subject.context
    widest = {"prompt": 1, "continuation": context - 1, "top_k": MAX_TOP_K}
    shared = " the" * (MAX_CELLS // MAX_ROWS - 16)  # The longest that the most rows can have.

    def many_ids(count: int) -> msgspec.Raw:
        return msgspec.Raw(b"[%b99]" % (b"99," * (count - 1)))

    def as_json(name: str, count: int) -> dict[str, object]:
        return {"name": name, "datatype": "INT64", "shape": [1, count], "data": many_ids(count)}

    def longest_texts() -> Call:
        request = {"prompt": calls.text_of_bytes(MAX_TEXT_BYTES), "continuation": " a"}
        return post("/score/text", requests=[request] * (body // MAX_TEXT_BYTES))

    routes: dict[tuple[str, Callable[[], Call]], dict[str, Callable[[], Call]]] = {
        ("`/score`", calls.score): {
            "most requests": lambda: calls.score(most, prompt=100, continuation=10),
            "longest prompt": lambda: post(
                "/score", requests=[{"prompt_ids": many_ids(MAX_CELLS), "continuation_ids": [1]}]
            ),
            "widest top": lambda: calls.score(**widest),
        },
        ("`score_ids`", calls.score_tensors): {
            "most rows": lambda: calls.score_tensors(MAX_ROWS, body // 8 // MAX_ROWS - 1),
            "most ids as JSON": lambda: post(
                "/v2/models/score_ids/infer",
                inputs=[as_json("prompt_ids", MAX_CELLS - 1), as_json("continuation_ids", 1)],
            ),
        },
        ("`/score/text`", calls.score_text): {
            "most requests": lambda: calls.score_text(most, prompt=50, continuation=10),
            "longest texts": longest_texts,
            "widest top": lambda: calls.score_text(**widest),
        },
        ("`/choose`", calls.choose): {
            "most choices": lambda: calls.choose_number("greedy", MAX_ROWS),
            "most choices after a long prompt": lambda: calls.choose_number(
                "sum", MAX_ROWS, shared
            ),
            "longest prompt": lambda: calls.choose_number(
                "sum", 20, calls.text_of_bytes(MAX_TEXT_BYTES)
            ),
        },
        ("`/perplexity`", calls.perplexity): {
            "most requests": lambda: calls.perplexity(most, text=50),
            "longest text": lambda: post(
                "/perplexity", requests=[{"text": calls.text_of_bytes(body)}]
            ),
        },
        ("`generate`", calls.generate): {
            "a full context": lambda: calls.generate(context // 2, context // 2, MAX_TOP_K),
        },
        ("`/v1/completions` with echo", calls.echo): {
            "most prompts": lambda: calls.echo(most, prompt=50),
            "widest top": lambda: calls.echo(prompt=context - 1, logprobs=MAX_TOP_K),
            "most ids": lambda: post(
                "/v1/completions", prompt=[many_ids(context - 1)] * (body // 3 // context - 1)
            ),
            "most samples": lambda: calls.echo(most // 128, tokens=100, n=128),
        },
        ("`/tokenize`", calls.tokenize): {"longest text": lambda: calls.tokenize(MAX_TEXT_BYTES)},
        ("`/detokenize`", calls.detokenize): {
            "most ids": lambda: post("/detokenize", tokens=many_ids(MAX_CELLS)),
        },
    }
    return [
        (f"{route}, {shape}", large, tiny)
        for (route, tiny), shapes in routes.items()
        for shape, large in shapes.items()
    ]


def _measure(calls: Calls, large: Call, tiny: Call, watch: float, unit: float) -> tuple[str, float]:
    """In words, and the worse of the longest wait and the time to go idle, in passes."""
    with (
        ThreadPoolExecutor(1) as pool,
        calls.server() as server,
        closing(HTTPConnection(server.http)) as connection,
    ):
        # One of its own route, and one that goes through the nodes that all routes share.
        alone = [(x, min(x.seconds(server) for _ in range(3))) for x in (tiny, calls.score_text())]
        connection.connect()
        sent, end, waits = pool.submit(large.send, connection), time.monotonic() + watch, [0.0]
        for call, seconds in cycle(alone):
            if sent.done() or time.monotonic() > end:
                break
            waits.append((call.seconds(server, _PATIENCE * unit + seconds) - seconds) / unit)
        if sent.done():
            sent.result()
            ending, passes = "answered", 0.0
        else:
            queued = server.metrics()["logitree_queued_tokens", "logits"]
            connection.sock.shutdown(socket.SHUT_RDWR)
            passes = _seconds_until_idle(server, _PATIENCE * unit) / unit
            ending = f"left {'in' if queued else 'outside'} the model, idle after {_shown(passes)}"
        peak = memory.held(server, "VmHWM")
        server.process.kill()  # It would wait for work that outlives its caller.
    result = f"waits {_shown(max(waits))}, {ending}, at most {peak / 1e9:.1f} GB"
    return result, max(*waits, passes)


def _shown(passes: float) -> str:
    return f"{passes:.1f}" if passes < _PATIENCE else f"more than {_PATIENCE}"


def _seconds_until_idle(server: Server, most: float) -> float:
    def used() -> float:
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    started = time.monotonic()
    while (waited := time.monotonic() - started) < most:
        before = used()
        time.sleep(_IDLE_SECONDS)
        if used() - before < _IDLE_SHARE * _IDLE_SECONDS:
            break
    return waited
