"""The perplexity node: each caller has a few windows at a time in a call to `score_ids`."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import Node, Reply, Request, Setup, Tensors
from logitree_nodes.runtime.turns import TURN_SECONDS, Steps, Turns
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.windows import Window
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import columns, naming_request, to_column
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.rolling import check_window, text_windows

_CALL_TOKENS, _CALL_CELLS = 1 << 14, 1 << 19  # The second counts padding too.
_THREADS = 16  # For a host whose calls only wait.
_COUNTS = "tokens_requested", "tokens_computed"


@dataclass
class _Text:
    row: int
    windows: Iterator[Window]
    size: int  # In bytes.
    cache: bool
    cache_salt: bytes
    total: float = 0.0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_COUNTS, 0))
    tokens: int = 0


class _Caller:
    def __init__(self, texts: list[_Text], reply: Reply) -> None:
        self.texts, self.reply, self.passes = texts, reply, 0
        self.sent: list[tuple[_Text, Window]] = []
        self._left = texts[::-1]
        self._next: Window | None = None  # One that the last call had no room for.
        self._started = time.perf_counter()

    def take_windows(self) -> Steps[None]:
        self.sent, size, widest = [], 0, 0
        while size < _CALL_TOKENS and self._left:
            if window := self._next or next(self._left[-1].windows, None):
                widest = max(widest, length := sum(map(len, window)))
                self._next = window if len(self.sent) * widest > _CALL_CELLS else None
                if self._next:
                    return
                self.sent.append((self._left[-1], window))
                size += length
            else:
                self._left.pop()
            yield

    def add(self, outputs: Tensors) -> None:
        for row, (text, (_, scored)) in enumerate(self.sent):
            text.total = rules.total(np.append(text.total, outputs["logprobs"][row, : len(scored)]))
            text.tokens += len(scored)
            for name in _COUNTS:
                text.counts[name] += int(outputs[name][row, 0])
        self.passes += int(outputs["forward_passes"][0, 0])

    def outputs(self, fingerprint: str) -> Tensors:
        texts, rows = self.texts, len(self.texts)
        means = [-text.total / text.tokens if text.tokens else math.nan for text in texts]
        bits = [-t.total / math.log(2) / t.size if t.tokens else math.nan for t in texts]
        return {
            "sum": to_column([text.total for text in texts], np.float64),
            "token_count": to_column([text.tokens for text in texts], np.int64),
            "perplexity": to_column([math.inf if x > 709 else math.exp(x) for x in means], float),
            "bits_per_byte": to_column(bits, np.float64),
            **{name: to_column([t.counts[name] for t in texts], np.int64) for name in _COUNTS},
            "forward_passes": to_column([self.passes] * rows, np.int64),
            "seconds": to_column([time.perf_counter() - self._started] * rows, np.float64),
            "model_fingerprint": to_column([fingerprint.encode()] * rows, object),
        }


class Perplexity(Node):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))
        self._encoder = PairEncoder.load(setup.path("model_dir"))
        threads = ThreadPoolExecutor(_THREADS)
        self._start = setup.start or (lambda *call: threads.submit(setup.call, *call))
        self._score_model = setup.parameters.get("score_model", "score_ids")
        self._outputs = ["logprobs", "forward_passes", *_COUNTS]
        self._outputs += same_build.outputs_to_check(setup, self._score_model, "score_ids")
        self._turns = Turns()
        self._calls: dict[Future[Tensors], _Caller] = {}

    def submit(self, request: Request, reply: Reply) -> None:
        self._turns.start(self._begin(request.inputs, reply), reply)

    def step(self) -> bool:
        """It never waits long for a call, so the logits node sees all callers and shares fairly."""
        if not self._turns.step():
            wait(self._calls, TURN_SECONDS, FIRST_COMPLETED)
        for call, caller in list(self._calls.items()):
            if not caller.reply.awaited():
                call.cancel()
                del self._calls[call]
            elif call.done():
                self._turns.start(self._go_on(self._calls.pop(call), call), caller.reply)
        return bool(self._calls) or self._turns.busy

    def _begin(self, inputs: Tensors, reply: Reply) -> Steps[None]:
        defaults = {"window": 0, "stride": 0, "dry_run": False, "cache": True, "cache_salt": b""}
        options, texts = columns(inputs, len(inputs["text"]), **defaults), []
        for row, (size, stride, dry_run, *caching) in enumerate(options):
            with naming_request(row):
                raw = inputs["text"][row, 0]
                cut = text_windows(self._encoder, self._card, raw, size, stride)
            texts.append(_Text(row, iter(()) if dry_run else cut, len(raw), *caching))
            yield
        yield from self._go_on(_Caller(texts, reply))

    def _go_on(self, caller: _Caller, last_call: Future[Tensors] | None = None) -> Steps[None]:
        if last_call:
            same_build.check(self._card.fingerprint, last_call.result(), "model_fingerprint")
            caller.add(last_call.result())
        yield from caller.take_windows()
        if caller.sent:
            self._calls[self._score(caller.sent)] = caller
        else:
            caller.reply.send(caller.outputs(self._card.fingerprint))

    def _score(self, rows: list[tuple[_Text, Window]]) -> Future[Tensors]:
        for text, window in rows:
            with naming_request(text.row):
                check_window(self._encoder, self._card, *window)
        inputs = PaddedPairs.write(window for _, window in rows) | {
            "cache": to_column([text.cache for text, _ in rows], bool),
            "cache_salt": to_column([text.cache_salt for text, _ in rows], object),
        }
        return self._start(self._score_model, inputs, self._outputs)
