"""Each CUDA kernel against its standard body, in shapes that no model has.

The start's own check does the comparing. `test_checks.py` shows that it can fail.
"""

import numpy as np
import pytest

from logitree_nodes.backends.device import Device
from logitree_nodes.graphs.gpu_flow import GpuFlow
from logitree_nodes.models.decoder import (
    Attention,
    Block,
    Decoder,
    Experts,
    KeysValues,
    Mlp,
    Norm,
    Recurrence,
    Rotary,
)
from tests.support.operators import linear, weight

PRECISIONS = ["float32", "float16", "bfloat16"]
ACTIVATIONS = ["silu", "gelu", "gelu_new", "relu"]


def seeds(quick, thorough):
    more = (pytest.param(x, marks=pytest.mark.thorough) for x in range(quick, thorough))
    return pytest.mark.parametrize("seed", [*range(quick), *more])


@pytest.fixture
def gpu(cuda, seed, monkeypatch):
    """The interpreter takes each generation's tiles in turn."""
    from logitree_nodes.backends.cuda.gpu import gpu_at
    from logitree_nodes.backends.cuda.tiles import tiles_for
    from tests.gpu.guarded import guard, interpreter

    (gpu := gpu_at(0)).enter()
    guard(monkeypatch)
    if interpreter.memory.strict:
        tiles = tiles_for([90, 80, 90, 120, 100][seed % 5])
        monkeypatch.setattr(gpu, "tiles", tiles._replace(long_stretch=70))
    return gpu


def norm(random, width, *, bias=False):
    scale, shift = weight(random.uniform(0.5, 1.5, width)), weight(random.normal(size=width))
    return Norm(1e-5, scale, shift if bias else None)


def check(gpu, seed, hidden, *blocks, first=()):
    """The operators of these steps, and not those of a first one that a decoder needs."""
    from logitree_nodes.backends.cuda import checks, lowering
    from logitree_nodes.backends.cuda.weights import Weights

    random, table = np.random.default_rng(0), weight(np.zeros((2, hidden)))
    ends = {"final_norm": norm(random, hidden), "head": linear(random, hidden, 2)}
    steps = [*blocks, Block(None, attention(random, hidden, 1, 1, 2))]
    flow = GpuFlow(Decoder(context=9, embedding=table, steps=steps, **ends), PRECISIONS[seed % 3])
    flow.embed()
    flow.keep_ahead(first, flow.stream)
    flow.run(blocks)
    flow.store("pool.hidden", flow.stream, hidden)
    chosen = lowering.operators_of(flow.graph.model(), gpu, Weights(gpu))
    for call, operator in chosen.items():
        checks.check(operator, lowering.result_form(call, chosen), Device("cuda"))
    return {call.op_type for call in chosen}


def attention(random, hidden, kv_heads, group, size, *, normed=False, rotary=None, **others):
    key, value = (linear(random, hidden, kv_heads * size) for _ in range(2))
    norms = {name: norm(random, size) for name in ("key_norm", "value_norm") if normed}
    return Attention(
        heads=kv_heads * group,
        query=linear(random, hidden, kv_heads * group * size),
        query_norm=norm(random, size) if normed else None,
        kept=KeysValues(heads=kv_heads, key=key, value=value, rotary=rotary, **norms),
        scale=size**-0.5,
        output=linear(random, kv_heads * group * size, hidden),
        **others,
    )


@seeds(9, 24)
def test_norms_and_products(gpu, seed):
    random = np.random.default_rng(seed)
    hidden, inner = random.choice([1, 7, 64, 70, 257]), random.choice([3, 64, 129, 530])
    kind = {"stored": PRECISIONS[seed // 3 % 3], "bias": random.random() < 0.5}
    gate, up = (linear(random, hidden, inner, **kind) for _ in range(2))
    mlp = Mlp(
        activation=ACTIVATIONS[seed % 4],
        gate=gate if random.random() < 0.6 else None,
        up=up,
        valve=gate if random.random() < 0.3 else None,
        down=linear(random, inner, hidden, **kind),
    )
    block = Block(norm(random, hidden, bias=random.random() < 0.5), mlp)
    assert check(gpu, seed, hidden, block) == {"Norm", "MatrixProduct", "Store"}


@seeds(10, 24)
def test_attention(gpu, seed):
    random = np.random.default_rng(seed)
    kv_heads, group = [(1, 1), (2, 3), (3, 2), (1, 7), (1, 71), (2, 1), (1, 2)][seed % 7]
    size = int(random.choice([6, 22] if group > 3 else [2, 7, 16, 64, 80, 128, 160, 512]))
    pairs = random.choice([size // 2, random.integers(size // 2) + 1])
    turning = Rotary(random.random(pairs, np.float32), 1.1, random.random() < 0.4)
    layer = attention(
        *(random, 5, kv_heads, group, size),
        normed=random.random() < 0.5,
        rotary=turning if size % 2 == 0 and random.random() < 0.8 else None,
        window=random.choice([None, None, 1, 33, 500]),
        cap=random.choice([None, None, 0.7, 50]),
        query_factors=weight(np.ones((9, 1))) if random.random() < 0.3 else None,
    )
    block = Block(None, layer)
    assert "SelfAttention" in check(gpu, seed, 5, block, first=[block] * (seed % 4 == 3))


@seeds(4, 12)
def test_experts(gpu, seed):
    random = np.random.default_rng(seed)
    hidden, inner, count = random.choice([5, 72]), random.choice([3, 140]), [5, 1, 2, 33][seed % 4]
    stored, shapes = random.choice(PRECISIONS), [(hidden, inner)] * 2 + [(inner, hidden)]
    each = ([linear(random, *shape, stored) for shape in shapes] for _ in range(count))
    layer = Experts(
        router=linear(random, hidden, count),
        top=int(random.integers(min(count, 8))) + 1,
        normalised=random.random() < 0.5,
        factors=weight(random.uniform(0.5, 2, count)) if random.random() < 0.5 else None,
        mlps=[Mlp(activation=ACTIVATIONS[seed % 4], gate=x, up=y, down=z) for x, y, z in each],
    )
    assert "MatrixExperts" in check(gpu, seed, hidden, Block(None, layer, factor=1 + seed % 2))


@seeds(3, 6)
def test_recurrences(gpu, seed):
    random = np.random.default_rng(seed)
    key_heads, heads, key, value = [(1, 1, 1, 1), (2, 6, 12, 20), (2, 2, 33, 70)][seed // 2 % 3]
    width = 2 * key_heads * key + heads * value
    layer = Recurrence(
        key_heads=key_heads,
        heads=heads,
        inputs=linear(random, 4, width),
        taps=weight(random.normal(size=(2 + seed, width))),
        decay=linear(random, 4, heads),
        decay_speed=weight(random.normal(size=heads)),
        decay_bias=weight(random.normal(-2, 3, heads)),
        rate=linear(random, 4, heads),
        norm=norm(random, value),
        gate=linear(random, 4, heads * value),
        output=linear(random, heads * value, 4),
    )
    assert {"Convolution", "Recurrence"} <= check(gpu, seed, 4, Block(None, layer))


@pytest.mark.parametrize("seed", [0])
def test_a_kernel_that_leaves_its_tensor_is_noticed(gpu, capfd):
    from logitree_nodes.backends.cuda.driver import Buffer, CudaError
    from logitree_nodes.backends.cuda.program import Count, Direct, Tensor
    from logitree_nodes.backends.cuda.rows import Rows, move
    from tests.support.interpreter import memory

    if not memory.strict:
        pytest.skip("it would lose a real GPU")
    rows = Rows(Tensor(Buffer(gpu, 4 * 29)), Count(3), 10)
    with pytest.raises(CudaError):
        move(Direct(gpu, None), rows, rows)
    assert "outside a tensor" in capfd.readouterr().err
