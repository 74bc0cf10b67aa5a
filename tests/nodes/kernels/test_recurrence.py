import numpy as np
import pytest

from logitree_nodes.backends.segments import parents, segments
from logitree_nodes.engine.backend import Run
from logitree_nodes.graphs.operators import recurrence
from logitree_nodes.graphs.paged.delta_rule import delta_rule
from tests.support.operators import Operator, bits, weight

STATES = 6
TRUNK, BRANCH = np.arange(40), np.array([*range(11), *range(40, 49)])
RUNS = [Run(TRUNK, np.arange(40)), Run(BRANCH, np.arange(11, 20))]


def laid_out(runs, states):
    slots = np.concatenate([run.path[run.positions] for run in runs])
    return slots, segments(slots, parents(runs), states)


def check(call, by_token, size, expected):
    """`expected` gives the results of one whole sequence from its slots."""
    stale = np.full((STATES, size), np.nan, np.float32)
    stale[0] = 0
    _, layout = laid_out(RUNS, {10: 3, 24: 5})
    operator = Operator(call, **by_token, segments=layout, states=stale)
    together, pool = operator.kernel()
    for results, states in (together, pool), operator.body():
        for path in TRUNK, BRANCH:
            np.testing.assert_allclose(results[path], expected(path), atol=3e-6)
        np.testing.assert_allclose(states, pool, atol=3e-6)
    assert np.isnan(pool).any(axis=1).tolist() == [False, True, True, False, True, False]

    slots, layout = laid_out([Run(TRUNK, np.arange(25, 26))], {24: 5, 25: 1})
    later = {name: rows[slots] for name, rows in by_token.items()}
    results, pool = operator.kernel(**later, segments=layout, states=pool)
    assert bits(results) == bits(together[slots])
    slots, layout = laid_out([Run(TRUNK, np.arange(26, 40))], {25: 1})
    later = {name: rows[slots] for name, rows in by_token.items()}
    assert bits(operator.kernel(**later, segments=layout, states=pool)[0]) == bits(together[slots])


@pytest.mark.parametrize(("span", "width"), [(2, 1), (4, 37), (5, 530)])
def test_the_convolution(span, width):
    random = np.random.default_rng(span)
    rows, taps = (random.standard_normal((n, width), np.float32) for n in (49, span))
    taps /= span

    def call(graph, rows, segments, states):
        return recurrence.convolution(graph, rows, weight(taps), segments, states)

    def expected(path):
        columns = zip(rows[path].T.astype(float), taps[::-1].T, strict=True)
        sums = np.array([np.convolve(*pair)[: len(path)] for pair in columns]).T
        return sums / (1 + np.exp(-sums))

    check(call, {"rows": rows}, (span - 1) * width, expected)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 6, 12, 20), (2, 2, 33, 70)])
def test_the_delta_rule(sizes):
    shape = dict(zip(("key_heads", "heads", "key_size", "value_size"), sizes, strict=True))
    random = np.random.default_rng(sizes)
    rows, decays, rates, speed, bias, state = delta_rule.samples(random, **shape)
    by_token = {"rows": rows[:49], "decays": 8 * decays[:49], "rates": 4 * rates[:49]}

    def call(graph, segments, states, **inputs):
        body, weights = recurrence.in_segments(recurrence.delta_rule), map(weight, (speed, bias))
        return graph.call("Recurrence", body, *inputs.values(), *weights, segments, states, **shape)

    def expected(path):
        own = (rows[path].astype(float) for rows in by_token.values())
        return delta_rule.reference(*own, speed, bias, 0 * state, **shape)[0]

    check(call, by_token, state.size, expected)


@pytest.mark.parametrize(
    "layout",
    [
        [[0, 3, 0, 6, 0]],
        [[0, 3, -1, 0, 0]],
        [[0, 3, 2, 2, 0]],
        [[0, 2, 0, 0, 0]],
        [[1, 3, 0, 0, 0]],
    ],
)
def test_segments_that_do_not_fit_are_refused(layout):
    def call(graph, rows, segments, states):
        return recurrence.convolution(graph, rows, weight(np.ones((2, 4))), segments, states)

    rows, states = np.zeros((3, 4), np.float32), np.zeros((STATES, 4), np.float32)
    with pytest.raises(RuntimeError, match="Convolution has "):
        Operator(call, rows=rows, segments=np.array(layout), states=states).kernel()
