"""The divergence node: asks two logits nodes for hidden states, and projects both together."""

import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import chain, pairwise

import numpy as np

from logitree_nodes.comparison.models import Couple, Served
from logitree_nodes.comparison.rounds import Stretch, rounds, tensors
from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.arrays import Array, Doubles, Floats, Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Node, Reply, Request, Setup, Tensors
from logitree_nodes.runtime.turns import TURN_SECONDS, Steps, finish
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.divergence import Compared, compared
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import (
    column,
    columns,
    decode_text,
    naming_request,
    pad_with,
    to_column,
)
from logitree_nodes.text.boundary import PairEncoder
from logitree_nodes.text.rolling import check_window, text_windows
from logitree_nodes.text.spelling import Speller

_ROUNDS_AT_ONCE, _COUPLES_KEPT = 4, 2
_OF_PAIRS = "prompt", "parts", "messages", "continuation", "boundary", "add_bos", "add_eos"
_ENCODED = [f"{side}_{name}" for side in ("prompt", "continuation") for name in ("ids", "lengths")]
_ENCODED += ["prompt_spans", "continuation_mask", "scored_text", "token_ends", same_build.NAME]
_COUNTS = "tokens_requested", "tokens_computed"
_BLANKS = Compared(*map(np.array, (np.nan, False, np.nan, np.nan)))


class Divergence(Node):
    """Callers take turns by the round. A few rounds run at once, each on a thread that may wait."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.fingerprint = Card.read(setup.path("model_dir")).fingerprint
        self.encoder = PairEncoder.load(setup.path("model_dir"))
        self.speller = Speller(self.encoder.tokenizer)
        self.own_models = [setup.parameters.get(f"{x}_model", x) for x in ("logits", "tokenizer")]
        self._threads, callers = (ThreadPoolExecutor(x * _ROUNDS_AT_ONCE) for x in (1, 2))
        self.start = setup.start or (lambda *call: callers.submit(setup.call, *call))
        self._couple = lru_cache(_COUPLES_KEPT)(partial(_new_couple, setup, self.fingerprint))
        self._running: dict[Future[bool], tuple[Steps[None], Reply]] = {}

    def submit(self, request: Request, reply: Reply) -> None:
        if len(names := set(request.inputs["against"].flat)) > 1:
            raise InputError("against must be the same in every row of a call")
        prefix = (name := decode_text(names.pop(), "against")) and f"{name}."
        ours = Served.find(self.setup, *self.own_models)
        theirs = Served.find(self.setup, f"{prefix}logits", f"{prefix}tokenizer")
        self._go_on(_Call(self, self._couple(ours, theirs), request, reply).steps(), reply)

    def step(self) -> bool:
        wait(self._running, TURN_SECONDS, "FIRST_COMPLETED")
        for turn, (steps, reply) in list(self._running.items()):
            if reply.awaited() and not turn.done():
                continue
            del self._running[turn]
            if not reply.done() and (error := turn.exception()):
                reply.fail(error)
            if not reply.done():
                self._go_on(steps, reply)
        return bool(self._running)

    def _go_on(self, steps: Steps[None], reply: Reply) -> None:
        turn = self._threads.submit(lambda: not reply.done() and next(steps, False) is None)
        self._running[turn] = steps, reply


def _new_couple(setup: Setup, fingerprint: str, ours: Served, theirs: Served) -> Couple:
    couple = Couple(ours, theirs, setup.of_node(ours.logits_model) or setup)
    same_build.check(fingerprint, same_build.mark(couple.card.fingerprint, 1))
    return couple


class _Call:
    def __init__(self, node: Divergence, couple: Couple, request: Request, reply: Reply) -> None:
        self._node, self._couple, self._request, self._reply = node, couple, request, reply
        self._inputs, self._count = request.inputs, len(request.inputs["against"])
        self._temperatures = column(self._inputs, "temperature", 1.0, self._count)
        self._found = [
            list[tuple[Array, ...]]() for _ in range(self._count)
        ]  # Ids, and `Compared`.
        self._texts: dict[int, list[str]] = {}  # Of the pairs' tokens.
        self._over_ctx = np.zeros((self._count, 1), bool)
        self._counts = {name: np.zeros((self._count, 1), np.int64) for name in _COUNTS}
        self._passes, self._started = 0, time.perf_counter()

    def steps(self) -> Steps[None]:
        stretches = chain(*self._checked_rows())
        for own in rounds(stretches, max(card.hidden_size for card in self._couple.cards)):
            self._compare(own)
            yield
        self._reply.send(self._outputs())

    def _checked_rows(self) -> Iterator[Iterator[Stretch]]:
        """A row is a whole text, unless it has a continuation or messages."""
        inputs, count = self._inputs, self._count
        is_pair = list(map(any, columns(inputs, count, continuation=b"", messages=b"")))
        pairs = self._encoded(is_pair) if any(is_pair) else {}
        defaults = {"text": None, "window": 0, "stride": 0, "dry_run": False}
        for row, (text, size, stride, dry_run) in enumerate(columns(inputs, count, **defaults)):
            with naming_request(row):
                rules.RowOptions(self._temperatures[row]).check()
                if (text is None and not is_pair[row]) or (text and is_pair[row]):
                    raise InputError("send either a text, or a continuation or messages")
                own = (
                    self._pair(pairs, row) if is_pair[row] else self._text(row, text, size, stride)
                )
            yield iter(()) if dry_run else own

    def _encoded(self, is_pair: list[bool]) -> Tensors:
        """The other rows get any continuation, so that a refusal has its row's number."""
        inputs = {name: self._inputs[name] for name in _OF_PAIRS if name in self._inputs}
        given = zip(column(inputs, "continuation", b"", self._count), is_pair, strict=True)
        inputs["continuation"] = to_column([x if own else b"a" for x, own in given], object)
        [outputs] = self._wait_for(self._node.start(self._node.own_models[1], inputs, _ENCODED))
        same_build.check(self._node.fingerprint, outputs)
        return outputs

    def _pair(self, encoded: Tensors, row: int) -> Iterator[Stretch]:
        prompt, ids = (pairs := PaddedPairs(encoded))[row]
        spans = encoded["prompt_spans"][row]
        for card in self._couple.cards:
            rules.check(prompt, ids, card.vocabulary, card.state_tokens)
            if spans.any():
                card.check_isolation()
        if not rules.fits(len(prompt), len(ids), self._couple.card.context):
            self._over_ctx[row] = True
            return iter(())
        places = np.flatnonzero(pairs.masks.of(row, len(ids)))
        text, ends = encoded["scored_text"][row, 0].decode(), encoded["token_ends"][row].tolist()
        self._texts[row] = [text[start:end] for start, end in pairwise([0, *ends[: len(places)]])]
        return iter([Stretch(row, prompt, ids, places, spans)])

    def _text(self, row: int, raw: bytes, size: int, stride: int) -> Iterator[Stretch]:
        def checked(prompt: Ints, ids: Ints) -> Stretch:
            with naming_request(row):
                check_window(self._node.encoder, self._couple.card, prompt, ids)
            return Stretch(row, prompt, ids, np.arange(len(ids)))

        windows = text_windows(self._node.encoder, self._couple.card, raw, size, stride)
        return (checked(*window) for window in windows)

    def _compare(self, stretches: list[Stretch]) -> None:
        ours, theirs = self._hidden(stretches)
        targets = np.concatenate([x.continuation[x.places] for x in stretches])
        counts = [len(x.places) for x in stretches]
        temperatures = np.repeat([self._temperatures[x.row] for x in stretches], counts)
        projections, fields = self._couple.projections, list[Doubles]()
        for start in range(0, len(targets), projections.most_rows):
            self._wait_for()
            at = slice(start, start + projections.most_rows)
            with self._couple.turn():
                fields.append(
                    projections.reduce(ours[at], theirs[at], targets[at], temperatures[at])
                )
        arrays = targets, *compared(np.concatenate(fields), temperatures)
        for stretch, (start, stop) in zip(
            stretches, pairwise([0, *np.cumsum(counts)]), strict=True
        ):
            self._found[stretch.row].append(tuple(array[start:stop] for array in arrays))

    def _hidden(self, stretches: list[Stretch]) -> list[Floats]:
        """Of each model, [the stretches' tokens, its hidden size]."""
        rows, inputs, found = [x.row for x in stretches], tensors(stretches), []
        inputs |= {x: self._inputs[x][rows] for x in ("cache", "cache_salt") if x in self._inputs}
        wanted = ["hidden", "model_fingerprint", "forward_passes", *_COUNTS]
        calls = (self._node.start(x.logits_model, inputs, wanted) for x in self._couple.served)
        for card, outputs in zip(self._couple.cards, self._wait_for(*calls), strict=True):
            same_build.check(card.fingerprint, outputs, "model_fingerprint")
            self._passes += int(outputs["forward_passes"][0, 0])
            requested = outputs["tokens_requested"] * to_column(
                [x.is_first for x in stretches], bool
            )
            np.add.at(self._counts["tokens_requested"], rows, requested)
            np.add.at(self._counts["tokens_computed"], rows, outputs["tokens_computed"])
            each = zip(outputs["hidden"], stretches, strict=True)
            found.append(np.concatenate([own[: len(x.places)] for own, x in each]))
        return found

    def _wait_for(self, *calls: Future[Tensors]) -> list[Tensors]:
        """Ends them, and this round, if one fails or the caller has left."""
        with ExitStack() as stack:
            for call in calls:
                stack.callback(call.cancel)
            while not self._reply.done():
                done, left = wait(calls, 10 * TURN_SECONDS, "FIRST_EXCEPTION")
                if all(call.result() for call in done) and not left:
                    return [call.result() for call in calls]
            raise CancelledError

    def _outputs(self) -> Tensors:
        blanks = np.array(-1), *_BLANKS
        ids, *arrays = (
            [
                np.concatenate([np.empty(0, blank.dtype), *(x[at] for x in own)])
                for own in self._found
            ]
            for at, blank in enumerate(blanks)
        )
        each = zip(Compared._fields, arrays, _BLANKS, strict=True)
        outputs = {name: pad_with(rows, blank, blank.dtype, name) for name, rows, blank in each}
        if self._request.wants("tokens"):
            outputs["tokens"] = pad_with(list(map(self._tokens, range(len(ids)), ids)), b"", object)
        means = [rules.total(kl) / len(kl) if len(kl) else np.nan for kl in arrays[0]]
        return {
            **outputs,
            **self._counts,
            "token_count": to_column(list(map(len, ids)), np.int64),
            "mean_kl": to_column(means, np.float64),
            "over_ctx": self._over_ctx,
            "forward_passes": to_column([self._passes] * len(ids), np.int64),
            "seconds": to_column([time.perf_counter() - self._started] * len(ids), np.float64),
            "model_fingerprint": to_column([self._couple.fingerprint.encode()] * len(ids), object),
        }

    def _tokens(self, row: int, ids: Ints) -> list[bytes]:
        texts = self._texts.get(row) or finish(self._node.speller.texts([], ids.tolist()))
        return [text.encode() for text in texts[: len(ids)]]
