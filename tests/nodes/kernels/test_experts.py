import numpy as np
import pytest

from logitree_nodes.graphs.operators.experts import experts
from logitree_nodes.models.decoder import Experts, Mlp
from tests.support.operators import DTYPES, Operator, bits, linear, weight


def layer_of(random, count, depth, inner, stored="float32", **options):
    def mlp():
        gate, up = (linear(random, depth, inner, stored) for _ in range(2))
        return Mlp(activation="silu", gate=gate, up=up, down=linear(random, inner, depth, stored))

    return Experts(
        router=linear(random, depth, count), mlps=[mlp() for _ in range(count)], **options
    )


def of(layer, rows, logits, precision="float32"):
    def write(graph, rows, logits):
        return [experts(graph, rows, logits, layer, precision)]

    return Operator(write, rows=np.float32(rows), logits=np.float32(logits))


def one_by_one(layer, rows, logits):
    mixed, factors = np.zeros(rows.shape), layer.factors.load() if layer.factors else None
    for total, row, odds in zip(mixed, rows.astype(float), np.exp(logits), strict=True):
        chosen = np.argsort(-odds, kind="stable")[: layer.top]
        for at in chosen:
            mlp, share = (
                layer.mlps[at],
                odds[at] / (odds[chosen] if layer.normalised else odds).sum(),
            )
            gate, up = row @ mlp.gate.weight.load(), row @ mlp.up.weight.load()
            result = gate / (1 + np.exp(-gate)) * up @ mlp.down.weight.load()
            total += share * (1 if factors is None else factors[at]) * result
    return mixed


@pytest.mark.parametrize("seed", range(16))
def test_the_kernel_and_the_body_agree_with_numpy(seed):
    """Whole logits make many ties, which go to the lowest expert."""
    random, kind = np.random.default_rng(seed), [*DTYPES, "int16"][seed % 4]
    precision, stored = ("int16", "float32") if kind == "int16" else ("float32", kind)
    count, tokens = random.choice([1, 3, 8, 35]), random.choice([1, 2, 13, 40, 420])
    depth, inner = random.choice([1, 7, 33, 140], 2).tolist()
    factors = weight(random.uniform(0.5, 2, count)) if seed % 3 == 0 else None
    options = {"top": int(random.integers(min(count, 8))) + 1, "normalised": seed % 5 < 3}
    layer = layer_of(random, count, depth, inner, stored, factors=factors, **options)
    rows, logits = (
        np.float32(random.normal(size=(tokens, depth))),
        random.integers(-3, 4, (tokens, count)),
    )
    operator, expected = of(layer, rows, logits, precision), one_by_one(layer, rows, logits)
    allowed = (2e-3 if kind == "int16" else 2e-6) * (np.abs(expected).max() + 1)
    [ours] = operator.kernel()
    np.testing.assert_allclose(ours, expected, atol=allowed)
    np.testing.assert_allclose(*operator.body(), expected, atol=allowed)
    at = random.integers(tokens)
    alone = {name: array[at : at + 1] for name, array in operator.inputs.items()}
    assert bits(*operator.kernel(**alone)) == bits(ours[at])


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_logit_that_has_overflowed_spoils_its_row_alone(normalised, poison):
    random = np.random.default_rng(0)
    layer, logits = layer_of(random, 5, 8, 8, top=2, normalised=normalised), random.random((3, 5))
    logits[1, 3] = poison
    operator = of(layer, random.normal(size=(3, 8)), logits)
    for [mixed] in operator.kernel(), operator.body():
        assert np.isnan(mixed).tolist() == [[False] * 8, [True] * 8, [False] * 8]


def test_an_expert_that_no_row_chooses_is_not_computed():
    random = np.random.default_rng(0)
    layer, rows = layer_of(random, 3, 8, 8, top=2, normalised=True), random.normal(size=(4, 8))
    layer.mlps[1].down.weight.load()[:] = np.nan
    operator = of(layer, rows, [[1, -1, 0]] * 4)
    assert np.isfinite([operator.kernel(), operator.body()]).all()
