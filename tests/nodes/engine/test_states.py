"""Which states are kept, on a model whose state is the ids that it has seen."""

from itertools import count

import numpy as np
import pytest

from logitree_nodes.backends.onnx.segments import parents, segments
from logitree_nodes.engine.scheduler import Scheduler
from logitree_nodes.scoring.summary import Summary
from tests.support.checkpoints import CONTEXT
from tests.support.engine import Engine, random_pairs


class Remembering:
    """A row's maximum is the sum of the ids up to it. Each pass runs twice, as after a NaN."""

    slot_bytes, state_bytes, head_rows = 1, 64, 64

    def __init__(self, overlaps=False, fails=lambda: False):
        self.overlaps, self.fails = overlaps, fails

    def allocate(self, slots, states):
        self.seen, self.states = [None] * slots, [(), *[None] * (states - 1)]

    def start(self, work):
        for _ in range(2 * bool(work.runs)):
            self.fill(work)
        summaries = [self.read(reading) for reading in work.readings]
        return self.results(summaries, self.fails())

    def fill(self, work):
        slots = np.concatenate([run.path[run.positions] for run in work.runs])
        assert len(set(slots)) == len(slots)
        for start, stop, source, target, _ in segments(slots, parents(work.runs), work.states):
            state = self.states[source]
            for at in range(start, stop):
                state = self.seen[slots[at]] = (*state, work.ids.item(at))
            if target:
                self.states[target] = state

    def read(self, reading):
        summary = Summary.blank(reading.entries.rows.shape, 4)
        summary.row_max[:] = [sum(self.seen[x]) for x in reading.slots[reading.entries.rows]]
        return np.empty(0), summary

    def results(self, summaries, fails):
        if fails:
            raise MemoryError
        yield from summaries


def engine_on(llama, backend, states, *, cache_slots=5000, pass_tokens=100):
    engine, sizes = Engine(llama), {"cache_slots": cache_slots, "pass_tokens": pass_tokens}
    engine.logits._scheduler = Scheduler(backend, context=CONTEXT, cache_states=states, **sizes)
    return engine


def computed(engine, *calls, **columns):
    """Checks the calls' results, and tells how many tokens those took that did not fail."""
    replies, total = [engine.submit(pairs, **columns)[0] for pairs in calls], 0
    for steps in count():
        if not engine.logits.step():
            break
        assert steps < 5000
    for pairs, reply in zip(calls, replies, strict=True):
        if not isinstance(reply.exception(timeout=0), MemoryError):
            total += (outputs := reply.result())["tokens_computed"].sum()
            for row, (prompt, rest) in zip(outputs["row_max"], pairs, strict=True):
                sums = np.cumsum([*prompt, *rest])[len(prompt) - 1 : -1]
                assert row[: len(rest)].tolist() == sums.tolist()
    return total


def text(random, length):
    return random.integers(3, 400, length).tolist()


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(x, marks=pytest.mark.thorough) for x in range(12, 80))]
)
def test_each_token_goes_on_from_the_state_of_its_own_sequence(llama, seed):
    random = np.random.default_rng(seed)
    backend = Remembering(seed % 2, lambda: seed % 3 == 0 and random.random() < 0.05)
    sizes = {
        "cache_slots": random.choice([0, 400, 9000]),
        "pass_tokens": random.choice([9, 90, 900]),
    }
    engine, pairs = (
        engine_on(llama, backend, random.choice([0, 3, 50]), **sizes),
        random_pairs(random, 40),
    )
    for _ in range(4):
        calls = [[pairs[x] for x in random.integers(40, size=5)] for _ in range(4)]
        computed(engine, *calls, lease=[b"", b"a", b"", b"b", b""])


@pytest.mark.parametrize("states", [0, 30])
def test_a_prefix_is_computed_once_however_few_states_are_kept(llama, states):
    random, engine = np.random.default_rng(0), engine_on(llama, Remembering(), states)
    prefix = text(random, 170)
    questions = [[*prefix, 3 + number, *text(random, 29)] for number in range(20)]
    pairs = [(question, [5 + x, 6, 7]) for question in questions for x in range(4)]
    assert computed(engine, pairs) == 170 + 20 * (30 + 4 * 2)


def test_a_new_fork_computes_less_than_an_interval_again_and_only_once(llama):
    random, engine = np.random.default_rng(0), engine_on(llama, Remembering(), 30, pass_tokens=400)
    trunk = text(random, 300)
    assert computed(engine, [(trunk, [5])]) == 300
    assert computed(engine, [(trunk[:200], [1, 5])]) == 200 % 64 + 1
    assert computed(engine, [(trunk[:200], [2, 5])]) == 1
    assert computed(engine, [(trunk[:77], trunk[77:99])]) == 0


@pytest.mark.parametrize(("streams", "states"), [(3, 0), (16, 16), (40, 40)])
def test_generations_compute_each_token_once(llama, streams, states):
    """The second lot starts while the first one's leases still run."""
    random, engine = np.random.default_rng(0), engine_on(llama, Remembering(), states)
    for lot in range(2):
        texts = [[3 + 50 * lot + number, *text(random, 60)] for number in range(streams)]
        leases = [bytes(ids[:1]) for ids in texts]
        steps = [
            computed(engine, [(x[:n], [0]) for x in texts], lease=leases) for n in range(20, 40)
        ]
        assert steps[3 * lot + 1 :] == [streams] * (19 - 3 * lot)


def test_other_callers_forks_leave_a_generation_its_state(llama):
    random, engine = np.random.default_rng(0), engine_on(llama, Remembering(), 4)
    ids = [1, *text(random, 60)]
    for end in range(20, 26):
        assert computed(engine, [(ids[:end], [0])], lease=b"own") == (1 if end > 20 else 20)
        questions = [text(random, 9) for _ in range(40)]
        computed(engine, [(question, [x, 5]) for question in questions for x in (3, 4)])


def test_a_text_that_grows_from_call_to_call(llama):
    ids, engine = text(np.random.default_rng(0), 60), engine_on(llama, Remembering(), 4)
    assert [computed(engine, [(ids[:end], [0])]) for end in (30, 34, 60)] == [30, 4, 26]


def test_more_long_texts_than_states_all_end_and_compute_nothing_twice(llama):
    random, engine = np.random.default_rng(0), engine_on(llama, Remembering(), 0, pass_tokens=20)
    calls = [[([3 + number], text(random, 200))] for number in range(20)]
    assert computed(engine, *calls) == 20 * 200
