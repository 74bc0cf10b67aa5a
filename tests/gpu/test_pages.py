"""The layout of pages, on a model whose key is a hash of all that its token has seen."""

import numpy as np
import pytest

from logitree_nodes.backends.pages import Pages
from logitree_nodes.engine.scheduler import Scheduler
from logitree_nodes.scoring.summary import Summary
from tests.support.engine import Engine, random_pairs, random_spans

CONTEXT = 160


class Hashing:
    """Computes each pass twice: from its runs as they are defined, and through its waves."""

    slot_bytes, state_bytes, head_rows, overlaps = 1, 0, 64, False

    def __init__(self, size, most):
        self.size, self.most, self.count = size, most, -(-CONTEXT // size)

    def allocate(self, slots, states):
        self.pages = Pages(slots, self.count, self.size)
        self.expected, self.slots, self.rows = {}, {}, {}

    def start(self, work):
        ids = iter(work.ids.tolist())
        for path, positions, shifts, offset in work.runs:
            shifts = np.zeros_like(path) if shifts is None else shifts
            for at in positions.tolist():
                seen = [(self.expected[x], y) for x, y in zip(path[:at], shifts, strict=False)]
                self.expected[path[at]] = hash((next(ids), at + offset, *seen))
        waves = self.pages.plan(work.runs, work.ids, self.most) if work.runs else []
        assert sum(len(wave.inputs["ids"]) for wave in waves) == len(work.ids)
        for wave in waves:
            self.rows |= {
                y: (self.slots[x], shift) for x, y, shift in zip(*wave.loads, strict=True)
            }
            self.attend(**wave.inputs)
            self.slots |= {x: self.rows[y][0] for x, y, _ in zip(*wave.saves, strict=True)}
        assert self.slots == self.expected
        return ((np.empty(0), Summary.blank(x.entries.rows.shape, 4)) for x in work.readings)

    def attend(self, ids, offsets, starts, pasts, tables, bounds, **_):
        """As the operator does, all write first. So a row that is written twice is a fault."""
        tokens = {}
        for table, past, start, stop in zip(tables, pasts, starts, starts[1:], strict=False):
            assert stop - start <= bounds[0] <= self.most and past + stop - start <= bounds[1]
            rows = (table[:, None] * self.size + np.arange(self.size)).ravel().tolist()
            for at, token in enumerate(range(start, stop), past):
                assert rows[at] not in tokens and rows[at] < self.count * self.size
                tokens[rows[at]] = at, token, rows[:at]
                self.rows.pop(rows[at], None)
        for row, (at, token, before) in sorted(tokens.items(), key=lambda item: item[1][0]):
            seen = map(self.rows.__getitem__, before)
            self.rows[row] = hash((ids[token], at + offsets[token], *seen)), 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(x, marks=pytest.mark.thorough) for x in range(6, 30))]
)
def test_each_token_is_computed_once_and_sees_just_its_sequence(request, family, seed):
    """There are pages for one context alone, so a pass takes several rounds."""
    random, engine = np.random.default_rng(seed), Engine(request.getfixturevalue(family))
    backend = Hashing(size=[4, 16, 64][seed % 3], most=random.choice([1, 7, 200]))
    sizes = {"cache_slots": random.choice([0, 300, 3000]), "pass_tokens": random.choice([50, 999])}
    engine.logits._scheduler = Scheduler(backend, context=CONTEXT, **sizes)
    for _ in range(4):
        pairs, spans = random_spans(random, 8)
        calls = engine.submit(random_pairs(random, 8)), engine.submit(pairs, spans=spans)
        engine.drain()
        assert all(reply.result(timeout=0)["tokens_requested"].all() for reply, _ in calls)
    assert len(backend.slots) > CONTEXT
