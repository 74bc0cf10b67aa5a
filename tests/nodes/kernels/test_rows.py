"""The operators that take each row alone: the norm and the rotation."""

import numpy as np
import pytest

from logitree_nodes.graphs.operators.norm import norm
from logitree_nodes.graphs.operators.rotation import Waves, rotation
from logitree_nodes.models.decoder import Norm, Rotary
from tests.support.operators import Operator, awkward_rows, weight


@pytest.mark.parametrize("seed", range(16))
def test_the_norm_agrees_with_its_body(seed):
    random = np.random.default_rng(seed)
    width, heads = random.choice([5, 15, 16, 17, 100, 777]), random.choice([1, 1, 3])
    scale, bias = (weight(random.normal(size=width)) for _ in range(2))
    weights = Norm(1e-5, scale, bias if seed % 2 else None)
    rows = awkward_rows(random, random.choice([1, 7, 90]), heads * width)
    operator = Operator(lambda graph, rows: [norm(graph, rows, weights)], rows=rows)
    np.testing.assert_allclose(operator.kernel(), operator.body(), rtol=1e-5, atol=1e-5)


def test_a_layer_norm_loses_nothing_to_a_large_mean():
    rows = (np.random.default_rng(0).normal(size=(3, 200)) + 1e4).astype(np.float32)
    weights = Norm(0.0, weight(np.ones(200)), weight(np.zeros(200)))
    [ours] = Operator(lambda graph, rows: [norm(graph, rows, weights)], rows=rows).kernel()
    centred = rows - rows.mean(axis=1, keepdims=True, dtype=np.float64)
    np.testing.assert_allclose(ours, centred / centred.std(axis=1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("seed", range(16))
def test_the_rotation_agrees_with_its_body(seed):
    random = np.random.default_rng(seed)
    size, heads = random.choice([2, 6, 10, 34, 64, 80]), int(random.choice([1, 3]))
    pairs, count = random.choice([size // 2, random.integers(size // 2) + 1]), [1, 33, 70][seed % 3]
    waves = Waves.of(Rotary(random.random(pairs, np.float32), 1.2, bool(seed % 2)), 100)

    def write(graph, rows, positions):
        return [rotation(graph, rows, positions, waves, heads)]

    rows = awkward_rows(random, count, heads * size)
    operator = Operator(write, rows=rows, positions=random.integers(0, 100, count))
    np.testing.assert_allclose(operator.kernel(), operator.body(), rtol=1e-5, atol=1e-6)
