"""The logits node: runs the model, and returns a summary of each scored row, or the rows whole."""

import logging
import time
from concurrent.futures import Future

import numpy as np

from logitree_nodes.backends.schedulers import make_scheduler
from logitree_nodes.engine.backlog import Backlog
from logitree_nodes.engine.radix_tree import ID_BYTES, Scope
from logitree_nodes.engine.sequence import Seq, SeqGroup, depth_first
from logitree_nodes.runtime import same_build
from logitree_nodes.runtime.card import Card, Feature
from logitree_nodes.runtime.node import InputError, Monitored, Reply, Request, Setup, Tensors
from logitree_nodes.runtime.turns import Steps, Turns, finish
from logitree_nodes.tensors import sequences

_log = logging.getLogger(__name__)

_SMALL_ROWS, _SMALL_CELLS = 512, 1 << 16
_SHARE_FOR_TURNS = 0.25  # Of a pass's time.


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
        same_build.check(self._card.fingerprint, inputs := request.inputs)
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
        if "input_ids" in inputs:
            call = yield from sequences.of_ids(request, self._card)
        else:
            call = yield from sequences.of_pairs(inputs, self._card)

        def send(passes: int) -> Steps[None]:
            outputs, rows = (yield from call.results) | call.counts(), len(call.requested)
            whole_call = {
                "forward_passes": np.full((rows, 1), passes, np.int64),
                "seconds": np.full((rows, 1), time.perf_counter() - started),
                "model_fingerprint": np.full((rows, 1), self._card.fingerprint.encode(), object),
            }
            whole_call["model_fingerprint_copy"] = whole_call["model_fingerprint"]
            reply.send(outputs | whole_call)

        def answer(passes: int) -> None:
            self._start(send(passes), inputs, reply)

        seqs = yield from depth_first(call.seqs)
        self._backlog.enter(seqs, int(call.requested.sum()), reply)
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

        row = np.empty((1, self._card.vocabulary), np.float32)
        (reply := Reply()).add_done_callback(judge)
        seq = Seq(bytes(ID_BYTES), b"", Scope(owner=reply), row, 1, [0])
        self._scheduler.add(SeqGroup([seq], reply, lambda _: reply.send({})))
