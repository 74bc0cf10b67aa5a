import numpy as np
import pytest

from logitree_nodes.backends.device import PROFILES
from logitree_nodes.backends.onnx.tiles import Tiling, layout, one_by_one
from logitree_nodes.engine.backend import Run
from logitree_nodes.graphs.operators.attention import TileInputs, attention
from logitree_nodes.graphs.operators.rotation import Waves
from logitree_nodes.models.decoder import Rotary
from tests.support.operators import Operator, bits

SLOTS = 260
PADDED = Tiling(PROFILES["cpu"], 64, 512)


def laid_out(runs, tiling=None):
    return {name: x for name, x in layout(runs, tiling).items() if name in TileInputs._fields}


def random_run(random):
    length = random.choice([1, 2, 63, 64, 65, 130, 200])
    positions = np.arange(length)[-random.choice([1, 2, 5, 17, 70]) :]
    positions = positions[(random.random(len(positions)) < 0.8) | (positions == length - 1)]
    shifts = random.choice([0, 0, 3, 90], length) if random.random() < 0.4 else None
    return Run(random.permutation(SLOTS)[:length], positions, shifts)


def of(random, runs, *, heads, kv_heads, size, window, cap=None, turning=True):
    pairs = random.integers(size // 2) + 1
    waves = Waves.of(Rotary(random.random(pairs, np.float32), 1, random.random() < 0.5), 100)

    def write(graph, queries, keys, values, **places):
        settings = {"heads": heads, "kv_heads": kv_heads, "scale": size**-0.5, "window": window}
        operands = queries, (keys, values), TileInputs(**places), waves if turning else None
        return [attention(graph, *operands, **settings, cap=cap)]

    tokens = sum(len(run.positions) for run in runs)
    queries = random.standard_normal((tokens, heads * size), np.float32)
    queries *= random.choice(np.float32([0, 1, 1, 1, 40]), (tokens, 1))
    keys, values = random.standard_normal((2, SLOTS, kv_heads * size), np.float32)
    return Operator(write, queries=queries, keys=keys, values=values, **laid_out(runs))


@pytest.mark.parametrize("seed", range(24))
def test_the_kernel_agrees_with_the_body_however_tokens_are_laid_out(seed):
    random = np.random.default_rng(seed)
    runs = [random_run(random) for _ in range(random.integers(1, 4))]
    heads, kv_heads = [(1, 1), (2, 2), (6, 2), (7, 1), (50, 1)][seed % 5]
    size, window = (
        [2, 6, 8, 22, 64][random.integers(3 if heads == 50 else 5)],
        [None, 1, 70][seed % 3],
    )
    kind = {"window": window, "cap": [None, None, 0.7, 50][seed % 4], "turning": seed % 7 > 0}
    operator = of(random, runs, heads=heads, kv_heads=kv_heads, size=size, **kind)
    [ours] = operator.kernel()
    np.testing.assert_allclose(ours, *operator.body(**laid_out(runs, PADDED)), atol=1e-4)
    assert bits(*operator.kernel(**laid_out(runs, PADDED))) == bits(ours)
    assert bits(*operator.kernel(**laid_out(one_by_one(runs)))) == bits(ours)


@pytest.mark.parametrize("spoilt", ["queries", "keys", "values"])
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
def test_what_is_not_finite_spoils_only_the_tokens_that_attend_to_it(spoilt, poison):
    random = np.random.default_rng(0)
    runs = one_by_one([Run(np.arange(100), np.arange(100))])
    operator = of(random, runs, heads=4, kv_heads=2, size=8, window=None)
    operator.inputs["queries"] = random.standard_normal((100, 32), np.float32)
    operator.inputs[spoilt][70, 3] = poison
    [ours], [theirs] = operator.kernel(), operator.body()
    touched = np.arange(100) == 70 if spoilt == "queries" else np.arange(100) >= 70
    assert (np.isfinite(theirs).all(axis=1) == ~touched).all()
    assert not np.isfinite(ours[touched]).all()
    np.testing.assert_allclose(ours[~touched], theirs[~touched], atol=1e-5)


def test_a_window_reads_only_its_window():
    runs = [Run(np.arange(200), np.arange(190, 200))]
    operator = of(np.random.default_rng(0), runs, heads=2, kv_heads=1, size=8, window=20)
    [expected] = operator.body()
    operator.inputs["keys"][:171] = operator.inputs["values"][:171] = np.nan
    np.testing.assert_allclose(*operator.kernel(), expected, atol=1e-4)
