"""The CUDA head, against the scoring rules on whole rows of logits."""

import numpy as np
import pytest

from logitree_nodes.scoring.summary import Entries, Extras
from tests.gpu.test_gpu_plan import CRAFTED, check_crafted
from tests.support import oracle
from tests.support.operators import DTYPES


class Head:
    def __init__(self, weights, bias=None, cap=0.0, precision="float32", room=1 << 20):
        from logitree_nodes.backends.cuda import driver, gpu, head, program, rows, staging

        (own := gpu.gpu_at(0)).enter()
        self._sent = lambda x: program.Tensor(driver.Buffer.of(own, np.float32(x)))
        matrix, bias = rows.uploaded(own, weights, precision), bias is not None and self._sent(bias)
        self._head = head.Head(own, matrix, bias or None, cap, room)
        self._staging = staging.Staging(own)

    def run(self, hidden, entries, whole=()):
        hidden = self._sent(hidden)
        with self._staging as staging:
            logits = self._head.take(staging, hidden, np.array(whole, int))
            summary = self._head.summarise(staging, hidden, entries)
        staging.wait()
        return logits, summary()


def of_one_row(logits, entries):
    """A bias is float32, so with no weights it gives any logits."""
    head = Head(np.zeros((len(logits), 1), np.float16), logits, precision="float16")
    return head.run(np.ones((1, 1)), entries)[1]


@pytest.fixture(autouse=True)
def guarded(cuda, monkeypatch):
    from tests.gpu.guarded import guard

    guard(monkeypatch)


@pytest.mark.parametrize("seed", range(6))
def test_summaries_are_those_of_the_whole_rows(seed):
    random = np.random.default_rng(seed)
    vocabulary, depth = [1, 255, 257, 700, 1025, 1500][seed], random.choice([3, 64, 90])
    precision, stored = (
        [("float32", x) for x in DTYPES][seed // 2] if seed % 2 else ("float16",) * 2
    )
    weights = random.normal(size=(vocabulary, depth)).astype(DTYPES[stored])
    weights[random.integers(vocabulary, size=vocabulary)] = weights[: min(vocabulary, 1)]  # Ties.
    bias, cap = (random.normal(size=vocabulary).round() if seed % 3 else None), 9.0 * (seed > 3)
    hidden = random.normal(size=(9, depth)).astype(np.float16).astype(float) / 4
    rows, targets = random.integers(9, size=20), random.integers(vocabulary, size=20)
    temperatures, top = random.choice([1, 0.3, 5], 20), [3, 1, 12, 2, 5, 9][seed]
    marks = random.integers(2, size=vocabulary).astype(np.float32)
    entries = Entries(rows, targets, temperatures, np.full(20, top), Extras(True, True, marks))
    head = Head(weights, bias, cap, precision, room=[1 << 20, 30_000][seed % 2])
    logits, summary = head.run(hidden, entries, range(9))

    expected = hidden @ weights.astype(float).T + (0 if bias is None else bias)
    np.testing.assert_allclose(
        logits, cap * np.tanh(expected / cap) if cap else expected, atol=2e-5
    )
    assert summary.target_logits.tolist() == logits[rows, targets].tolist()
    best = np.argsort(-logits, kind="stable")[rows, :top]
    assert summary.top_ids[:, :vocabulary].tolist() == best.tolist()
    assert (summary.top_ids[:, vocabulary:] == -1).all()
    assert summary.top_logits[:, :vocabulary].tolist() == logits[rows[:, None], best].tolist()
    for at, (row, target, temperature) in enumerate(zip(rows, targets, temperatures, strict=True)):
        terms = np.exp((logits[row].astype(float) - logits[row].max()) / temperature)
        [entropy], [rank] = oracle.positions([logits[row]], [target], temperature)
        (moment, our_rank, marked), total = summary.row_extras[at], summary.row_exp_sum[at]
        ours = total, np.log(total) - moment / total, our_rank, marked
        np.testing.assert_allclose(ours, (terms.sum(), entropy, rank, terms @ marks), 2e-6, 2e-6)

    plain = head.run(hidden, entries._replace(tops=np.ones(20, int), extras=Extras()))[1]
    assert plain.row_exp_sum.tobytes() == summary.row_exp_sum.tobytes()
    assert plain.top_ids[:, 0].tolist() == best[:, 0].tolist()


@pytest.mark.parametrize("row", [row for row in CRAFTED if np.isfinite(row).any()], ids=str)
def test_crafted_logits(row):
    check_crafted(np.float32([row]), 4, lambda entries: of_one_row(np.float32(row), entries))


def test_ties_among_many_ids_go_to_the_lowest():
    logits = np.random.default_rng(0).integers(-60, 1, 9000).clip(-3).astype(np.float32) * 1.9999999
    summary = of_one_row(logits, Entries(*map(np.array, ([0], [5], [1.0], [30]))))
    assert summary.top_ids[0].tolist() == np.flatnonzero(logits == 0)[:30].tolist()


def test_a_sum_of_many_small_terms_loses_none():
    logits = np.full(40_000, -17, np.float32)
    logits[0] = 0
    summary = of_one_row(logits, Entries(*map(np.array, ([0], [5], [1.0], [1]))))
    assert summary.row_exp_sum[0] == pytest.approx(1 + 39_999 * np.exp(-17), rel=2e-6)


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_a_temperature_past_float32(temperature):
    summary = of_one_row(np.arange(300.0), Entries(*map(np.array, ([0], [5], [temperature], [1]))))
    assert summary.row_exp_sum[0] == pytest.approx(1 if temperature < 1 else 300)


def test_float32_keeps_its_precision_at_any_scale():
    random = np.random.default_rng(0)
    weights = np.float32(random.normal(size=(50, 200)) * 10.0 ** random.integers(-12, 12, (50, 1)))
    hidden = np.float32(random.normal(size=(9, 200)) * 10.0 ** random.integers(-12, 12, (9, 1)))
    none = Entries(*np.empty((4, 0), int))
    logits, _ = Head(weights).run(hidden, none, range(9))
    lengths = np.outer(*(np.linalg.norm(x.astype(float), axis=1) for x in (hidden, weights)))
    assert (np.abs(logits - hidden.astype(float) @ weights.astype(float).T) / lengths).max() < 2e-7
