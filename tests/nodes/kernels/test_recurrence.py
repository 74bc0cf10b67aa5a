import numpy as np
import pytest

from logitree_nodes.backends.onnx.segments import parents, segments
from logitree_nodes.engine.backend import Run
from logitree_nodes.graphs.operators import recurrence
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
    key_heads, heads, key_size, value_size = sizes
    shapes = (
        (49, 2 * key_heads * key_size + heads * value_size),
        (49, heads),
        (49, heads),
        heads,
        heads,
    )
    rows, decays, rates, speed, bias = (random.standard_normal(x, np.float32) for x in shapes)
    by_token = {"rows": rows, "decays": 8 * decays, "rates": 4 * rates}

    def call(graph, segments, states, **inputs):
        body, weights = recurrence.recur, map(weight, (speed, bias))
        return graph.call("Recurrence", body, *inputs.values(), *weights, segments, states, **shape)

    def expected(path):
        matrices, recalled = np.zeros((heads, key_size, value_size)), []
        for row, decay, rate in zip(
            *(x[path].astype(float) for x in by_token.values()), strict=True
        ):
            pair, value = np.split(row, [2 * key_heads * key_size])
            pair = pair.reshape(2, key_heads, 1, key_size).repeat(heads // key_heads, axis=1)
            query, key = pair / np.sqrt(np.square(pair).sum(-1, keepdims=True) + 1e-6)
            matrices *= np.exp(-np.exp(speed) * np.logaddexp(0, decay + bias))[:, None, None]
            surprise = (value.reshape(heads, 1, -1) - key @ matrices) / (1 + np.exp(-rate))[
                :, None, None
            ]
            matrices += key.swapaxes(1, 2) * surprise
            recalled.append((query @ matrices).ravel() / key_size**0.5)
        return np.array(recalled)

    check(call, by_token, heads * key_size * value_size, expected)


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
