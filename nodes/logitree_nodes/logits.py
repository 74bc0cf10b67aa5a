"""The logits node: runs the model, and returns a summary of each scored row, or the rows whole."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from hashlib import sha256
from itertools import groupby
from typing import NamedTuple

import numpy as np

from logitree_nodes.backends.schedulers import (
    make_scheduler,
)
from logitree_nodes.choice.forks import endings
from logitree_nodes.engine.backlog import Backlog
from logitree_nodes.engine.radix_tree import Scope
from logitree_nodes.engine.sequence import Question, Seq, SeqGroup, depth_first
from logitree_nodes.runtime.arrays import Bools, Ints
from logitree_nodes.runtime.card import Card, Feature
from logitree_nodes.runtime.node import InputError, Monitored, Reply, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, Turns, finish, full
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.summary import Extras, Summary
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import (
    as_ids,
    check_cells,
    column,
    naming_request,
    read_mask,
    read_spans,
    to_column,
)

_log = logging.getLogger(__name__)

_SMALL_ROWS, _SMALL_CELLS = 512, 1 << 16
_SHARE_FOR_TURNS = 0.25  # Of a pass's time.


class _Call(NamedTuple):
    seqs: dict[int, Seq]  # By row.
    results: Steps[Tensors]  # To be run once all the sequences are done.
    extra_seqs: Sequence[tuple[int, Seq]] = ()  # Each for a prefix of that row.


class Logits(Monitored):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))
        if self._card.lacks(Feature.CHATS_AND_PARTS):
            _log.warning(
                "This model is in format 1. Build it again for parts, messages, perplexity and "
                "OpenAI's routes."
            )
        self._scheduler = make_scheduler(setup, self._card)
        self._backlog = Backlog(setup.integer("max_queued_tokens", 1 << 25, least=1))
        self._turns, self._turn_seconds = Turns(), 0.0
        self._in_doubt = False

    def submit(self, request: Request, reply: Reply) -> None:
        inputs = request.inputs
        if ("input_ids" in inputs) == ("prompt_ids" in inputs):
            raise InputError("send either prompt_ids and continuation_ids, or input_ids")
        self._start(self._submit_steps(request, reply), inputs, reply)

    def step(self) -> bool:
        """Turns are far shorter than passes, so one for each pass would starve a large call."""
        end = time.monotonic() + self._turn_seconds
        while self._turns.step() and time.monotonic() < end:
            pass
        started = time.monotonic()
        busy = self._scheduler.step()
        self._turn_seconds = busy * _SHARE_FOR_TURNS * (time.monotonic() - started)
        if in_doubt := self._in_doubt:
            self._in_doubt = False
            self._probe()
        return busy or in_doubt or self._turns.busy

    def readings(self) -> dict[str, float]:
        return self._backlog.readings() | self._scheduler.readings()

    def _start(self, steps: Steps[None], inputs: Tensors, reply: Reply) -> None:
        """Small calls never wait for a turn, so those that arrive together share a pass."""
        arrays = inputs.values()
        if max(map(len, arrays)) <= _SMALL_ROWS and sum(x.size for x in arrays) <= _SMALL_CELLS:
            finish(steps)
        else:
            self._turns.start(steps, reply)

    def _submit_steps(self, request: Request, reply: Reply) -> Steps[None]:
        started, inputs = time.perf_counter(), request.inputs
        call = yield from self._raw(request) if "input_ids" in inputs else self._summaries(inputs)

        def send(passes: int) -> Steps[None]:
            rows = len(next(iter(inputs.values())))
            outputs = (yield from call.results) | (yield from _counts(call, rows))
            whole_call = {
                "forward_passes": np.full((rows, 1), passes, np.int64),
                "seconds": np.full((rows, 1), time.perf_counter() - started),
                "model_fingerprint": np.full((rows, 1), self._card.fingerprint.encode(), object),
            }
            reply.send(outputs | whole_call)

        def answer(passes: int) -> None:
            self._start(send(passes), inputs, reply)

        seqs = yield from depth_first([*call.seqs.values(), *(seq for _, seq in call.extra_seqs)])
        self._backlog.enter(seqs, sum(seq.length for seq in call.seqs.values()), reply)
        reply.add_done_callback(self._note_failure)
        if seqs:
            self._scheduler.add(SeqGroup(seqs, reply, answer))
        else:
            yield from send(0)

    def _note_failure(self, reply: Future[Tensors]) -> None:
        if not reply.cancelled() and (reply.exception() or not self.healthy):
            self._in_doubt = True

    def _probe(self) -> None:
        """One token tells a call that was too much from a device that has failed for good."""

        def judge(reply: Future[Tensors]) -> None:
            self.healthy = not reply.exception()

        ids, row = np.zeros(1, np.int64), np.empty((1, self._card.vocabulary), np.float32)
        (reply := Reply()).add_done_callback(judge)
        seq = Seq(ids, ids[:0], Scope(owner=reply), row)
        self._scheduler.add(SeqGroup([seq], reply, lambda _: reply.send({})))

    def _summaries(self, inputs: Tensors) -> Steps[_Call]:
        pairs = PaddedPairs(inputs)
        terms = yield from pairs.checked(self._card, self._card.vocabulary)
        kinds, top = {own.options for own in terms}, max(own.top for own in terms)
        extras = {options: self._extras(options) for options in kinds}
        has_extras = any(options.has_extras for options in kinds)
        summary = yield from Summary.blank_in_steps(pairs.shape, top, has_extras)
        rotary, leases = self._card.rotary, _leases(inputs, len(terms))
        seqs, continuations = {}, []
        rows = zip(pairs, terms, _scopes(inputs, leases), strict=True)
        for row, ((prompt, continuation), own, scope) in enumerate(rows):
            wanted = _wanted(pairs, row, len(continuation), own.options)
            spanned = len(prompt) + (0 if wanted is None else len(continuation) - 1)
            spans = self._spans(inputs, "prompt_spans", row, spanned)
            continuations.append(continuation)
            if own.scored:
                question = Question(
                    continuation, own.options, own.top, summary, row, wanted, extras[own.options]
                )
                seq = Seq(prompt, continuation, scope, question, spans, rotary, leases[row])
                seqs[row] = self._offset(seq)
            yield
        numbers = enumerate(column(inputs, "choice_set", 0, len(terms)))
        sets = [number if row in seqs else 0 for row, number in numbers]
        ends, extra_seqs = (yield from endings(sets, continuations)), []
        for end in ends:
            seq = seqs[end.row]
            up_to_it = seq.continuation[: end.place + 1]
            extra_seqs.append(
                (end.row, Seq(seq.prompt, up_to_it, seq.scope, end, seq.spans, rotary))
            )
            yield

        def results() -> Steps[Tensors]:
            for end in ends:
                end.write(summary)
                yield
            return summary.tensors()

        return _Call(seqs, results(), extra_seqs)

    def _raw(self, request: Request) -> Steps[_Call]:
        """Masked ids are left out, so padding may be on either side. Their rows are NaN."""
        inputs, mask, whole = request.inputs, read_mask(request.inputs), request.wants("logits")
        shape = len(mask), mask.shape[1] if whole else 1, self._card.vocabulary
        check_cells("logits" if whole else "last_logits", *shape)
        leases = _leases(inputs, len(mask))
        logits, seqs = (yield from full(shape, np.nan, np.float32)), {}
        for row, scope in enumerate(_scopes(inputs, leases)):
            with naming_request(row):
                ids = self._fed(as_ids(inputs["input_ids"][row, mask[row]]))
            spans = self._spans(inputs, "input_spans", row, len(ids))
            output = logits[row, : len(ids)]
            seq = Seq(ids, ids[:0], scope, output, spans, self._card.rotary, leases[row])
            seqs[row] = self._offset(seq)
            yield

        def results() -> Steps[Tensors]:
            if not whole:
                return {"last_logits": logits}
            last = np.empty_like(logits[:, :1])
            for row, places in enumerate(map(np.flatnonzero, mask)):
                last[row] = logits[row, seqs[row].length - 1]
                if len(places) and places[-1] >= len(places):
                    logits[row, places] = logits[row, : len(places)].copy()
                    logits[row, ~mask[row]] = np.nan
                yield
            return {"logits": logits, "last_logits": last}

        return _Call(seqs, results())

    def _extras(self, options: rules.RowOptions) -> Extras:
        if options.has_extras:
            self._card.check_extras()
        return options.extras(lambda: self._card.word_marks(self._card.vocabulary))

    def _offset(self, seq: Seq) -> Seq:
        if offset := self._card.offset(seq.length):
            seq.scope = seq.scope._replace(offset=offset)
        return seq

    def _spans(self, inputs: Tensors, name: str, row: int, length: int) -> Ints | None:
        if name not in inputs:
            return None
        with naming_request(row):
            if (spans := read_spans(inputs, name, row, length)) is not None:
                self._card.check_isolation()
        return spans

    def _fed(self, ids: Ints) -> Ints:
        rules.check_input("input_ids", ids, self._card)
        if len(ids):
            return ids
        if self._card.start_id is None:
            raise InputError("all of input_ids is masked, and this model has no BOS or EOS")
        return np.array([self._card.start_id], np.int64)


def _wanted(pairs: PaddedPairs, row: int, length: int, options: rules.RowOptions) -> Bools | None:
    """The continuation ids whose rows go through the head, unless all do."""
    if not pairs.masks or (scored := pairs.masks.of(row, length) > 0).all():
        return None
    if options.word_correction:  # It reads the row after a word's last token too.
        scored[1:] |= scored[:-1].copy()
    return scored


def _counts(call: _Call, rows: int) -> Steps[Tensors]:
    requested, computed, isolated = [0] * rows, [0] * rows, [False] * rows
    for row, seq in call.seqs.items():
        requested[row], computed[row] = seq.length, seq.tokens_computed
        isolated[row] = seq.spans is not None
        yield
    for row, seq in call.extra_seqs:
        computed[row] += seq.tokens_computed
        yield
    return {
        "isolated": to_column(isolated, bool),
        "tokens_requested": to_column(requested, np.int64),
        "tokens_computed": to_column(computed, np.int64),
    }


def _leases(inputs: Tensors, rows: int) -> list[bytes]:
    return [name and _digest(name) for name in column(inputs, "lease", b"", rows)]


def _scopes(inputs: Tensors, leases: list[bytes]) -> Iterator[Scope]:
    """Rows that opt out of the cache share only within their call, or else their lease."""
    call, rows = object(), len(leases)
    options = column(inputs, "cache", True, rows), column(inputs, "cache_salt", b"", rows), leases
    for (cache, salt, lease), alike in groupby(zip(*options, strict=True)):
        scope = Scope(_digest(salt), None if cache else lease or call)
        yield from (scope for _ in alike)


def _digest(name: bytes) -> bytes:
    """A name that is kept may be of any size."""
    return sha256(name).digest()
