"""The perplexity node: each step sends some windows of every waiting text to `score_ids`."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Node, Reply, Request, Setup, Tensors, together
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.windows import Window, windows
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import columns, decode_text, naming_request, to_column
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.encoding import ID, pieces

_STEP_TOKENS = 4096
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
        self.turn: list[tuple[_Text, Window]] = []
        self._windows = ((text, window) for text in texts for window in text.windows)
        self._started = time.perf_counter()

    def take_turn(self) -> int:
        """Takes the next windows, and tells how many ids they have."""
        self.turn, size = [], 0
        while size < _STEP_TOKENS and (item := next(self._windows, None)):
            self.turn.append(item)
            size += sum(map(len, item[1]))
        return size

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
        self._calls: deque[_Caller] = deque()

    def submit(self, request: Request, reply: Reply) -> None:
        inputs, texts = request.inputs, []
        defaults = {"window": 0, "stride": 0, "dry_run": False, "cache": True, "cache_salt": b""}
        options = columns(inputs, len(inputs["text"]), **defaults)
        for row, (size, stride, dry_run, *caching) in enumerate(options):
            with naming_request(row):
                cut = self._windows(raw := inputs["text"][row, 0], size, stride)
            texts.append(_Text(row, iter(()) if dry_run else cut, len(raw), *caching))
        self._calls.append(_Caller(texts, reply))

    def step(self) -> bool:
        """Callers take turns, and short calls share a step."""
        taken, room = [], _STEP_TOKENS
        while room > 0 and self._calls:
            if not (call := self._calls.popleft()).reply.awaited():
                continue
            if size := call.take_turn():
                taken.append(call)
                room -= size
            else:
                call.reply.send(call.outputs(self._card.fingerprint))
        if taken:
            together(self._score, taken)
        self._calls += taken
        return bool(self._calls)

    def _windows(self, raw: bytes, size: int, stride: int) -> Iterator[Window]:
        context, start_id = self._card.context, self._card.start_id
        if not 1 <= (size := size or context) <= context:
            raise InputError(f"window must be from 1 to this model's {context}, not {size}")
        if not 1 <= (stride := stride or size) <= size:
            raise InputError(f"stride must be from 1 to the window, {size}, not {stride}")
        if start_id is None:
            raise InputError("this model has no BOS or EOS for a text to start from")
        cut = pieces(self._encoder.tokenizer, decode_text(raw, "text", limit=len(raw)))
        ids = chain.from_iterable(piece[:, ID].tolist() for piece in cut)
        restart = self._encoder.adds_bos
        return windows(ids, size, stride, start_id=start_id, restart=restart)

    def _score(self, taken: list[_Caller]) -> None:
        rows = [row for call in taken for row in call.turn]
        for text, window in rows:  # Here, since score_ids would name the window's row.
            with naming_request(text.row):
                prompt, ids = map(np.array, window)
                rules.check(prompt, ids, self._card.vocabulary, self._card.state_tokens)
        inputs = PaddedPairs.write(window for _, window in rows) | {
            "cache": to_column([text.cache for text, _ in rows], bool),
            "cache_salt": to_column([text.cache_salt for text, _ in rows], object),
        }
        outputs = self.setup.call("score_ids", inputs, ["logprobs", "forward_passes", *_COUNTS])
        for row, (text, (_, scored)) in enumerate(rows):
            text.total = rules.total(np.append(text.total, outputs["logprobs"][row, : len(scored)]))
            text.tokens += len(scored)
            for name in _COUNTS:
                text.counts[name] += int(outputs[name][row, 0])
        for call in taken:
            call.passes += int(outputs["forward_passes"][0, 0])
