"""A back end that computes while the next pass is prepared."""

from contextlib import suppress

import numpy as np
import pytest

from logitree_nodes import Request
from logitree_nodes import logits as logits_node
from logitree_nodes.backends.onnx.backend import OnnxBackend
from logitree_nodes.backends.selection import choose_device, with_c_kernels
from logitree_nodes.engine.scheduler import Scheduler
from logitree_nodes.runtime.node import Reply, offer
from tests.support.checkpoints import CONTEXT
from tests.support.engine import Engine, bits, random_pairs, random_spans

POISON = 399
PAIR = (list(range(10, 50)), [3, 4])


class Deferred:
    """As a GPU: a pass runs only when the next one starts, or when its results are asked for."""

    overlaps = True

    def __init__(self, real):
        self._real, self._due = real, lambda: None
        self.slot_bytes, self.head_rows, self.allocate = real.slot_bytes, 50, real.allocate
        self.state_bytes = real.state_bytes
        self.events, self.fails_at_start = [], lambda work: False

    def start(self, work):
        if self.fails_at_start(work):
            raise MemoryError
        self._due()
        number, outcome = sum(kind == "start" for kind, _ in self.events), []
        self.events.append(("start", number))

        def run():
            if not outcome:
                outcome.append(self._run(work))

        def results():
            self.events.append(("wait", number))
            run()
            if outcome[0] is None:
                raise MemoryError
            yield from outcome[0]

        self._due = run
        return results()

    def _run(self, work):
        if POISON not in work.ids:
            return list(self._real.start(work))
        list(self._real.start(work._replace(ids=work.ids[::-1] // 2)))  # It spoils its slots.
        return None


@pytest.fixture
def overlapping(llama, monkeypatch):
    def make(cache_slots, pass_tokens):
        def scheduler(setup, card):
            device = with_c_kernels(choose_device("cpu", 1), card)
            made.append(Deferred(OnnxBackend(setup.path("model_dir"), card, device)))
            sizes = {"cache_slots": cache_slots, "pass_tokens": pass_tokens}
            return Scheduler(made[0], context=card.context, **sizes)

        made = []
        with monkeypatch.context() as patch:
            patch.setattr(logits_node, "make_scheduler", scheduler)
            return Engine(llama), made[0]

    return make


def test_one_large_call_keeps_two_passes_in_flight(overlapping):
    engine, backend = overlapping(0, 64)
    reply, _ = engine.submit([([row], [5] * 96) for row in range(2)])
    for _ in range(3):
        assert engine.logits.step() and not reply.done()
    assert not engine.logits.step() and reply.done()
    kinds = "start", "start", "wait", "start", "wait", "wait"
    assert backend.events == list(zip(kinds, (0, 1, 0, 2, 1, 2), strict=True))


def test_a_call_is_answered_by_the_step_after_its_last_pass_began(overlapping):
    engine, _ = overlapping(0, 64)
    small, _ = engine.submit([PAIR])
    engine.logits.step()
    large, _ = engine.submit([([1], [5] * 300)])
    engine.logits.step()
    assert small.done() and not large.done()


def test_a_slot_that_is_reused_before_its_row_comes_back_keeps_no_summary(llama, overlapping):
    """The second text gets the slots of the first, and asks each for the same id."""
    engine, _ = overlapping(0, 64)
    pairs = [([1], [5] * 64), ([2], [5] * 64 + [6] * 64)]
    engine.submit(pairs[:1])
    engine.logits.step()
    engine.submit([([2] + [5] * 64 + [6] * 200, [7])])
    engine.logits.step()
    expected = Engine(llama).score(pairs[1:])
    assert bits(engine.score(pairs[1:]), 0, pairs[1]) == bits(expected, 0, pairs[1])


@pytest.mark.parametrize("seed", range(4))
def test_overlap_computes_no_more_tokens(llama, overlapping, seed):
    pairs = random_pairs(np.random.default_rng(seed), 30, longest=CONTEXT, vocabulary=POISON)
    fed = [(*prompt, *continuation[:-1]) for prompt, continuation in pairs]
    distinct = {ids[: end + 1] for ids in fed for end in range(len(ids))}
    engine, _ = overlapping(0, [16, 100][seed % 2])
    assert engine.score(pairs)["tokens_computed"].sum() == len(distinct)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(12, 60))]
)
def test_bits_are_equal_amid_failures_and_callers_that_leave(llama, overlapping, seed):
    random = np.random.default_rng(seed)
    pairs, spans = random_spans(random, 8, longest=CONTEXT - 4)
    pairs += random_pairs(random, 16, longest=[40, CONTEXT][seed % 2])
    pairs = [tuple([token % POISON for token in ids] for ids in pair) for pair in pairs]
    spans += [[0]] * 16
    plain = Engine(llama).score(pairs, spans=spans)
    engine, backend = overlapping([0, 150, 5000][seed % 3], [16, 64, 200, 512][seed % 4])
    backend.fails_at_start = lambda work: POISON in work.ids and random.random() < 0.3
    good, bad = [], []
    for _ in range(12):
        rows = random.permutation(len(pairs))[: random.integers(1, 8)]
        if random.random() < 0.5:  # It is first to compute a prefix that others want.
            prompt, continuation = pairs[rows[0]]
            bad.append(engine.submit([([*(prompt + continuation)[:300], POISON], [1])])[0])
            if random.random() < 0.5:
                engine.logits.step()
        reply, scores = engine.submit(
            [pairs[row] for row in rows],
            spans=[spans[row] for row in rows],
            cache=(random.random(len(rows)) < 0.9).tolist(),
        )
        for _ in range(random.integers(4)):
            engine.logits.step()
        if not (random.random() < 0.2 and reply.cancel()):
            good.append((rows, scores))
    engine.drain()
    assert good and bad
    for rows, scores in good:
        outputs = scores()
        for at, row in enumerate(rows):
            assert bits(outputs, at, pairs[row]) == bits(plain, row, pairs[row])
    assert all(isinstance(reply.exception(0), MemoryError) for reply in bad)
    readings = engine.logits.readings()
    assert readings["cache_tokens"] <= readings["cache_capacity_tokens"]
    assert engine.logits.healthy and readings["queued_tokens"] == 0


@pytest.mark.parametrize("fails", [False, True])
def test_a_lease_keeps_its_slots_through_overlap_and_failure(llama, overlapping, fails):
    engine, _ = overlapping(0, 64)
    ids, lease = np.arange(10, 40)[None], np.array([[b"mine"]], object)
    expected = Engine(llama).whole_rows(ids)["logits"]
    for length in range(26, 31):
        _, neighbour = engine.submit([([7, POISON if fails else length], [1])])
        engine.logits.step()
        inputs = {"input_ids": ids[:, :length], "lease": lease}
        offer(engine.logits, Request(inputs, outputs=["last_logits"]), reply := Reply())
        engine.drain()
        with suppress(MemoryError):
            assert neighbour() and not fails
        assert reply.result(0)["tokens_computed"] == (26 if length == 26 else 1)
        assert reply.result(0)["last_logits"].tobytes() == expected[0, length - 1].tobytes()
