import math

import numpy as np
import pytest

from logitree_nodes.backends.onnx.reducer import Reductions
from logitree_nodes.graphs.operators.head import head
from logitree_nodes.models.decoder import Linear
from logitree_nodes.scoring import portable_math
from logitree_nodes.scoring.summary import Entries, Extras
from tests.support import oracle
from tests.support.operators import DTYPES, Operator, awkward_rows, linear, weight

INF, NAN = np.inf, np.nan


def both(projection, rows, entries, precision="float32", cap=None):
    """The logits and the summary, of the kernel and of the body."""
    operator = Operator(
        lambda graph, rows: head(graph, rows, projection, precision, cap), rows=rows
    )
    reductions = Reductions(entries, projection.weight.shape[1])
    asked = reductions.inputs | {"whole_rows": np.arange(len(rows))}
    results = operator.kernel(**asked), operator.body(**asked)
    return [(logits, reductions.summary(*(x for x in own if x.size))) for logits, *own in results]


def extras(random, vocabulary):
    return Extras(True, True, random.integers(0, 2, vocabulary).astype(np.float32))


def check_extras(summary, logits, entries):
    wanted = entries.extras
    for at, (row, target, temperature) in enumerate(zip(*entries[:3], strict=True)):
        moment, rank, marked = summary.row_extras[at]
        [entropy], [expected] = oracle.positions(row := logits[[row]], [target], temperature)
        total = summary.row_exp_sum[at]
        np.testing.assert_allclose(np.log(total) - moment / total, entropy, atol=1e-12)
        assert rank == expected
        if wanted.word_starts is not None:
            with np.errstate(all="ignore"):
                terms = np.exp((row[0].astype(float) - row.max()) / temperature)
            np.testing.assert_allclose(marked, terms @ wanted.word_starts, rtol=1e-13, atol=1e-250)
            on_host = portable_math.all_sums(row[0], row.max(), temperature, wanted.word_starts)
            np.testing.assert_equal(on_host, (total, moment, marked))


def check_summary(summary, logits, entries):
    if entries.extras.bits:
        check_extras(summary, logits, entries)
    for at, (row, target, temperature, top) in enumerate(zip(*entries[:4], strict=True)):
        row, ours = logits[row], summary[at]
        best = np.argsort(np.where(np.isnan(row), INF, -row), kind="stable")[:top]
        assert ours.top_ids[: len(best)].tolist() == best.tolist()
        np.testing.assert_array_equal(ours.top_logits[: len(best)], row[best])
        np.testing.assert_array_equal([ours.row_max, ours.target_logits], [row.max(), row[target]])
        with np.errstate(all="ignore"):
            exact = math.fsum(np.exp((row.astype(float) - row.max()) / temperature))
        np.testing.assert_allclose(ours.row_exp_sum, exact, rtol=1e-13)
        np.testing.assert_equal(
            ours.row_exp_sum, portable_math.exp_sum(row, row.max(), temperature)
        )


@pytest.mark.parametrize("seed", range(16))
def test_the_kernel_agrees_with_the_body_and_summarises_its_own_logits(seed):
    random, kind = np.random.default_rng(seed), [*DTYPES, "int16"][seed % 4]
    precision, stored = ("int16", "float32") if kind == "int16" else ("float32", kind)
    count, depth = random.choice([1, 3, 13, 200]), random.choice([5, 70, 130])
    vocabulary = random.choice([1, 31, 256, 257, 700, 4500 if count < 99 else 300])
    rows = awkward_rows(random, count, depth)
    projection = linear(random, depth, vocabulary, stored, bias=random.random() < 0.5)
    entries = Entries(
        random.integers(0, count, 30),
        random.integers(0, vocabulary, 30),
        random.choice([1, 1, 0.6, 1e-310, 50], 30),
        np.full(30, random.choice([1, 5, 300])),
        [Extras(), Extras(True, True), extras(random, vocabulary)][seed % 3],
    )
    (logits, summary), (expected, _) = both(projection, rows, entries, precision)
    sound = np.isfinite(rows).all(axis=1)
    size = np.linalg.norm(rows[sound], axis=1, keepdims=True) + 1
    error = np.abs(logits[sound] - expected[sound]) / size
    assert error.max(initial=0) < (5e-4 if kind == "int16" else 5e-6)
    assert not np.isfinite(logits[~sound]).any()
    check_summary(summary, logits, entries)


@pytest.mark.parametrize("top", [1, 4, 1024])
@pytest.mark.parametrize(
    "values",
    [
        [0],
        [-0.0, 0, 1e-45],
        [7, 7.0000005, -7],
        [3e38, -3e38],
        [-INF, 2],
        [-INF],
        [INF, 0],
        [NAN, 5, -INF],
    ],
)
def test_ties_and_what_is_not_finite(values, top):
    """Each logit is its bias. The first chunk has the first value alone."""
    random = np.random.default_rng(0)
    bias = np.concatenate([np.full(256, values[0]), random.choice(values, 900)])
    entries = Entries(
        np.zeros(2, int),
        np.array([0, 1155]),
        np.array([1, 0.6]),
        np.full(2, top),
        extras(random, len(bias)),
    )
    projection = Linear(weight(np.zeros((1, len(bias)))), weight(bias))
    (logits, ours), (_, theirs) = both(projection, np.ones((1, 1), np.float32), entries)
    check_summary(ours, logits, entries)
    for name, field in vars(ours).items():
        np.testing.assert_allclose(field, getattr(theirs, name), rtol=1e-13)


def test_a_cap_is_exact_to_a_few_roundings_and_hides_no_overflow():
    values = np.float32([*np.geomspace(1e-6, 400, 300), *-np.geomspace(1e-6, 400, 300), 0, 3e38])
    entries = Entries(*map(np.array, ([0], [0], [1.0], [1])))
    rows = np.float32([[1], [2]])
    for logits, _ in both(Linear(weight(values[None])), rows, entries, cap=30):
        np.testing.assert_allclose(logits[0], 30 * np.tanh(values.astype(float) / 30), rtol=5e-7)
        assert np.isnan(logits[1]).tolist() == [False] * 601 + [True]
