"""The logits node: runs the model, and returns a summary of each scored row, or the rows whole."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from hashlib import sha256

import numpy as np

from logitree_nodes.backends.device import choose_device, with_kernels
from logitree_nodes.backends.export import Export
from logitree_nodes.backends.padded import PaddedScheduler
from logitree_nodes.backends.pooled import PooledBackend
from logitree_nodes.engine.backlog import Backlog
from logitree_nodes.engine.blocks import Strand, strands
from logitree_nodes.engine.job import Job, Order, Question
from logitree_nodes.engine.scheduler import Scheduler
from logitree_nodes.engine.tree import Scope
from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Monitored, Reply, Request, Setup, Tensors
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.summary import Summary
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import (
    check_cells,
    column,
    naming_request,
    read_mask,
    read_spans,
    to_column,
)

_log = logging.getLogger(__name__)

_Work = tuple[dict[int, Job], Callable[[], Tensors]]
"""The jobs by row, and what gives the outputs once they are done."""


class Logits(Monitored):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))
        if self._card.format_version < 2:
            _log.warning(
                "This model is in format 1. Build it again for parts, messages, perplexity and "
                "OpenAI's routes."
            )
        self._scheduler = _scheduler(setup, self._card)
        self._backlog = Backlog(setup.integer("max_queued_tokens", 1 << 25, least=1))
        self._in_doubt = False

    def submit(self, request: Request, reply: Reply) -> None:
        started, inputs = time.perf_counter(), request.inputs
        if ("input_ids" in inputs) == ("prompt_ids" in inputs):
            raise InputError("send either prompt_ids and continuation_ids, or input_ids")
        jobs, results = self._raw(request) if "input_ids" in inputs else self._summaries(inputs)
        rows = len(next(iter(inputs.values())))

        def outputs(passes: int) -> Tensors:
            requested, computed, blocks = np.zeros((3, rows, 1), np.int64)
            for row, job in jobs.items():
                requested[row], computed[row] = len(job.tokens), job.tokens_computed
                blocks[row] = len(job.strands) - 1
            return results() | {
                "isolated": blocks > 0,
                "tokens_requested": requested,
                "tokens_computed": computed,
                "forward_passes": to_column([passes] * rows, np.int64),
                "seconds": to_column([time.perf_counter() - started] * rows, np.float64),
                "model_fingerprint": to_column([self._card.fingerprint.encode()] * rows, object),
            }

        self._backlog.enter(jobs.values(), reply)
        reply.add_done_callback(self._note_failure)
        if jobs:
            self._scheduler.add(Order(jobs.values(), reply, outputs))
        else:
            reply.send(outputs(0))

    def step(self) -> bool:
        busy = self._scheduler.step()
        if in_doubt := self._in_doubt:
            self._in_doubt = False
            self._probe()
        return busy or in_doubt

    def readings(self) -> dict[str, float]:
        return self._backlog.readings() | self._scheduler.readings()

    def _note_failure(self, reply: Future[Tensors]) -> None:
        if not reply.cancelled() and (reply.exception() or not self.healthy):
            self._in_doubt = True

    def _probe(self) -> None:
        """One token tells a call that was too much from a device that has failed for good."""

        def judge(reply: Future[Tensors]) -> None:
            self.healthy = not reply.exception()

        ids, row = np.zeros(1, np.int64), np.empty((1, self._card.vocabulary), np.float32)
        (reply := Reply()).add_done_callback(judge)
        job = Job(ids, self._strands(ids, Scope(owner=reply), None), row)
        self._scheduler.add(Order([job], reply, lambda _: {}))

    def _summaries(self, inputs: Tensors) -> _Work:
        pairs = (padded := PaddedPairs(inputs)).checked(self._card, self._card.vocabulary)
        scopes, jobs = _scopes(inputs, [b""] * len(pairs)), {}
        summary = Summary.blank(padded.shape, max(pair.top for pair in pairs))
        for row, pair in enumerate(pairs):
            ids = rules.fed_ids(pair.prompt, pair.continuation)
            with naming_request(row):
                spans = read_spans(inputs, "prompt_spans", row, len(pair.prompt))
                own = self._strands(ids, scopes[row], spans)
            if pair.scored:
                question = Question(pair.continuation, pair.options, pair.top, summary[row])
                jobs[row] = Job(ids, own, question)
        return jobs, lambda: vars(summary)

    def _raw(self, request: Request) -> _Work:
        """Masked ids are left out, so padding may be on either side. Their rows are NaN."""
        inputs, mask, whole = request.inputs, read_mask(request.inputs), request.wants("logits")
        shape = len(mask), mask.shape[1] if whole else 1, self._card.vocabulary
        check_cells(*shape)
        leases = [name and _digest(name) for name in column(inputs, "lease", b"", len(mask))]
        logits, jobs = np.full(shape, np.nan, np.float32), {}
        for row, scope in enumerate(_scopes(inputs, leases)):
            with naming_request(row):
                ids = self._fed(inputs["input_ids"][row, mask[row]])
                own = self._strands(ids, scope, read_spans(inputs, "input_spans", row, len(ids)))
            jobs[row] = Job(ids, own, logits[row, : len(ids)], leases[row])

        def results() -> Tensors:
            if not whole:
                return {"last_logits": logits}
            last = np.stack([logits[row, [len(job.tokens) - 1]] for row, job in jobs.items()])
            for row, places in enumerate(map(np.flatnonzero, mask)):
                if len(places) and places[-1] >= len(places):
                    logits[row, places] = logits[row, : len(places)].copy()
                    logits[row, ~mask[row]] = np.nan
            return {"logits": logits, "last_logits": last}

        return jobs, results

    def _strands(self, ids: Ints, scope: Scope, spans: Ints | None) -> list[Strand]:
        if spans is not None:
            self._card.check_isolation()
        return strands(ids, scope, spans, rotary=self._card.rotary)

    def _fed(self, ids: Ints) -> Ints:
        rules.check_input("input_ids", ids, self._card)
        if len(ids):
            return ids
        if self._card.start_id is None:
            raise InputError("all of input_ids is masked, and this model has no BOS or EOS")
        return np.array([self._card.start_id], np.int64)


def _scheduler(setup: Setup, card: Card) -> Scheduler | PaddedScheduler:
    folder = setup.path("model_dir")
    device = choose_device(setup.parameters.get("device", "auto"), setup.integer("threads", 0))
    pass_tokens = setup.integer("pass_tokens", 0) or device.plan.pass_tokens
    if card.padded:
        return PaddedScheduler(Export(folder, device), pass_tokens=pass_tokens)
    backend = PooledBackend(folder, card, with_kernels(device, card))
    cache_slots = (setup.integer("cache_mb", 1024) << 20) // backend.slot_bytes
    return Scheduler(
        backend, context=card.context, cache_slots=cache_slots, pass_tokens=pass_tokens
    )


def _scopes(inputs: Tensors, leases: list[bytes]) -> list[Scope]:
    """Rows that opt out of the cache share only within their call, or else their lease."""
    call, rows = object(), len(leases)
    options = column(inputs, "cache", True, rows), column(inputs, "cache_salt", b"", rows), leases
    return [
        Scope(_digest(salt), None if cache else lease or call)
        for cache, salt, lease in zip(*options, strict=True)
    ]


def _digest(name: bytes) -> bytes:
    """A name that is kept may be of any size."""
    return sha256(name).digest()
