"""Each interface, with inputs for one round of it."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.json import decode, encode
from tritonclient.grpc import InferResult, service_pb2

from benchmarks import workloads
from benchmarks.gpu import calls
from benchmarks.interfaces import load
from benchmarks.interfaces.programs import Program
from benchmarks.interfaces.texts import Row, Texts

_REST = "/v2/models/score_ids/infer"
_HARNESS = """
import json, sys, time, types
from logitree.lm_eval import LogitreeLM
rows = map(json.loads, open(sys.argv[1]))
asked = [types.SimpleNamespace(args=(x["prompt"], y)) for x in rows for y in x["choices"]]
model, started = LogitreeLM(url=sys.argv[2]), time.perf_counter()
model.loglikelihood(asked, disable_tqdm=True)
print(time.perf_counter() - started)
"""


class Timing(NamedTuple):
    count: int
    seconds: float
    processor_seconds: list[float]

    def rate(self) -> float:
        return self.count / self.seconds


Round = Callable[[Program], Timing]


class Case(NamedTuple):
    name: str
    unit: str
    target: float  # Times de4a107's rate.
    prepare: Callable[[], Round]


def cases(texts: Texts, files: Sequence[Path], scale: float, scratch: Path) -> Iterator[Case]:
    """Those of a server come first, so that it starts once."""

    def some(count: int) -> int:
        return max(round(count * scale), 1)

    sets = {x.stem: partial(_repeated, x) for x in files} or {
        "last words": texts.last_words,
        "few-shot": texts.few_shot,
        "endings": texts.endings,
    }
    for own in () if files else workloads.built_in(texts.tokenizer):
        target = 1 if own.name == "documents" else 2.5
        yield Case(f"Ids over gRPC, {own.name}", "tokens", target, partial(_ids, own, some(96)))
    kinds = {name: _verb(rows(1)[0]) for name, rows in sets.items()}
    for name, rows in sets.items():
        path, target = {"score": ("/score/text", 2), "choose": ("/choose", 2.5)}[kinds[name]]
        prepare = partial(_route, path, rows, some(4096), 256 if kinds[name] == "score" else 64)
        yield Case(f"{path}, {name}", "tokens", target, prepare)
        if kinds[name] == "choose" and find_spec("lm_eval"):
            yield Case(f"lm-eval, {name}", "rows", 2, partial(_harness, rows, some(2048), scratch))
    if not files:
        yield Case("/rerank", "passages", 2, partial(_rerank, texts, some(48)))
        for protocol in "gRPC", "KServe's REST", "/score/text":
            prepare = partial(_row_a_call, protocol, texts)
            many, lone = partial(prepare, some(3000), 32), partial(prepare, some(1000), 1)
            yield Case(f"A row a call from 32 callers, {protocol}", "calls", 3, many)
            yield Case(f"A lone request, {protocol}", "calls", 2, lone)
        yield Case("A generation", "steps", 2, partial(_generation, texts, some(8)))
    for name, rows in sets.items():
        verb, target = kinds[name], 2 if kinds[name] == "score" else 2.5
        prepare = partial(_command, verb, rows, some(8192), scratch)
        yield Case(f"logitree {verb}, {name}", "tokens", target, prepare)
    if not files:
        prepare = partial(_command, "perplexity", texts.documents, some(3000), scratch)
        yield Case("logitree perplexity, a corpus", "tokens", 2, prepare)


def _verb(row: Row) -> str:
    return "choose" if "choices" in row else "score"


def _repeated(path: Path, count: int) -> list[Row]:
    rows, name = list(map(decode, path.read_bytes().splitlines())), secrets.token_hex(4)
    copies = enumerate(islice(cycle(rows), count))
    return [row | {"cache_salt": f"{name}{at // len(rows)}"} for at, row in copies]


def _served(path: str, bodies: list[bytes], callers: int, count: Callable[[bytes], int]) -> Round:
    def timed(program: Program) -> Timing:
        before, started = program.processor_seconds(), time.perf_counter()
        replies = load.send(program.server, path, bodies, callers)
        seconds, after = time.perf_counter() - started, program.processor_seconds()
        busy = [x - y for x, y in zip(after, [*before, *[0] * len(after)], strict=False)]
        return Timing(sum(map(count, replies)), seconds, busy)

    return timed


def _ids(workload: workloads.Workload, count: int) -> Round:
    def computed(reply: bytes) -> int:
        result = InferResult(service_pb2.ModelInferResponse.FromString(reply))
        return int(result.as_numpy("tokens_computed").sum())

    tensors = calls.packed(workload.pairs())
    bodies = [calls.body(calls.salted(tensors)) for _ in range(count)]
    return _served(load.GRPC, bodies, 4, computed)


def _route(path: str, make: Callable[[int], list[Row]], count: int, size: int) -> Round:
    rows = make(count)
    bodies = [encode({"requests": rows[at : at + size]}) for at in range(0, count, size)]
    return _served(path, bodies, 4, lambda reply: decode(reply)["stats"]["tokens_computed"])


def _rerank(texts: Texts, count: int) -> Round:
    def body() -> bytes:
        return encode({"query": texts.text(9), "texts": [texts.text(80) for _ in range(100)]})

    return _served("/rerank", [body() for _ in range(count)], 4, lambda _: 100)


def _row_a_call(protocol: str, texts: Texts, count: int, callers: int) -> Round:
    def rest(tensors: dict[str, np.ndarray]) -> bytes:
        own = [{"name": n, "shape": x.shape, "data": x[0].tolist()} for n, x in tensors.items()]
        outputs = [{"name": name} for name in calls.OUTPUTS]
        return encode({"inputs": [x | {"datatype": "INT64"} for x in own], "outputs": outputs})

    rows = texts.last_words(count)
    if protocol.startswith("/"):
        return _served(protocol, [encode({"requests": [x]}) for x in rows], callers, lambda _: 1)
    encoded = (texts.tokenizer.encode(x["prompt"] + x["continuation"]).ids for x in rows)
    tensors = [calls.packed([(ids[:-1], ids[-1:])]) for ids in encoded]
    path, body = (load.GRPC, calls.body) if protocol == "gRPC" else (_REST, rest)
    return _served(path, list(map(body, tensors)), callers, lambda _: 1)


def _generation(texts: Texts, count: int) -> Round:
    options = {"max_tokens": 128, "temperature": 0, "logit_bias": {"0": -100, "2": -100}}
    bodies = [encode({"prompt": texts.text(20), "model": "x"} | options) for _ in range(count)]
    return _served("/v1/completions", bodies, 1, lambda x: decode(x)["usage"]["completion_tokens"])


def _harness(make: Callable[[int], list[Row]], count: int, scratch: Path) -> Round:
    path = _written(scratch / "harness.jsonl", make(count))

    def timed(program: Program) -> Timing:
        return Timing(count, float(program.python(_HARNESS, path, program.server.url("grpc"))), [])

    return timed


def _command(verb: str, make: Callable[[int], list[Row]], count: int, scratch: Path) -> Round:
    """Its time leaves out that of a run on one row, which is the start's."""
    rows, summary = make(count), scratch / "summary.json"
    one, whole = _written(scratch / "one.jsonl", rows[:1]), _written(scratch / "all.jsonl", rows)
    flags = "-o", scratch / "out.jsonl", "--summary", summary, "--overwrite"

    def timed(program: Program) -> Timing:
        program.close()
        start = min(program.command(verb, one, *flags) for _ in range(2))
        seconds, busy = np.subtract(program.command(verb, whole, *flags), start)
        return Timing(json.loads(summary.read_text())["stats"]["tokens_computed"], seconds, [busy])

    return timed


def _written(path: Path, rows: list[Row]) -> Path:
    path.write_bytes(b"".join(encode(row) + b"\n" for row in rows))
    return path
