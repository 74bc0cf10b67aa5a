import math

import numpy as np
import pytest

from logitree_nodes.graphs.operators.panels import pack
from logitree_nodes.graphs.operators.product import product
from logitree_nodes.models.decoder import Linear
from tests.support.operators import DTYPES, Operator, awkward_rows, bits, linear, weight


def of(linears, rows, precision="float32", **options):
    def write(graph, rows):
        return product(graph, rows, linears, precision, **options)

    return Operator(write, rows=np.asarray(rows, np.float32))


@pytest.mark.parametrize("seed", range(48))
def test_the_kernel_agrees_with_the_body(seed):
    random, kind = np.random.default_rng(seed), [*DTYPES, "int16"][seed % 4]
    precision, stored = ("int16", "float32") if kind == "int16" else ("float32", kind)
    count = seed // 4 + 1 if seed % 3 else random.choice([13, 25, 47, 193, 400])
    depth = random.choice([1, 7, 64, 65, 129, 300, 520 if count < 50 else 33])
    shape = random.choice(["apart", "gated", "residual"])
    widths = random.choice([1, 15, 17, 32, 33, 100, 290], random.integers(1, 4))
    widths = {"apart": widths, "gated": [widths[0]] * 2, "residual": widths[:1]}[shape]
    linears = [linear(random, depth, n, stored, bias=random.random() < 0.5) for n in widths]
    activation = random.choice([None, "silu", "relu", "gelu", "gelu_new"])

    def write(graph, rows, residual):
        options = {"gated": shape == "gated", "residual": residual if shape == "residual" else None}
        return product(graph, rows, linears, precision, activation=activation, **options)

    rows, residual = awkward_rows(random, count, depth), awkward_rows(random, count, widths[0])
    operator, sound = Operator(write, rows=rows, residual=residual), np.isfinite(rows).all(axis=1)
    results = operator.kernel()
    # By Cauchy-Schwarz, no sum of the products' sizes passes this.
    longest = max(np.linalg.norm(x.weight.load(), axis=0).max() for x in linears)
    size = np.linalg.norm(rows[sound], axis=1, keepdims=True) * longest + 4
    allowed = (1e-4 if kind == "int16" else 1e-6) * size ** (2 if shape == "gated" else 1)
    for ours, theirs in zip(results, operator.body(), strict=True):
        known = np.isfinite(theirs[sound])
        np.testing.assert_array_equal(ours[sound][~known], theirs[sound][~known])
        with np.errstate(invalid="ignore"):
            error = np.abs(ours - theirs)[sound] - 1e-6 * np.abs(theirs[sound])
        assert (error <= allowed)[known].all()
        if kind == "int16":
            assert np.isnan(ours[~sound]).all()
        elif activation is None:
            np.testing.assert_array_equal(ours[~sound], theirs[~sound])
        else:
            assert np.isnan(ours[np.isnan(rows).any(axis=1)]).all()
    at = random.integers(count)
    alone = operator.kernel(rows=rows[at : at + 1], residual=residual[at : at + 1])
    assert [bits(x) for x in alone] == [bits(x[at]) for x in results]


def normal(x):
    return math.erfc(-x / math.sqrt(2)) / 2


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("silu", lambda x: x / (1 + math.exp(-x))),
        ("sigmoid", lambda x: 1 / (1 + math.exp(-x))),
        ("gelu", lambda x: x * normal(x)),
        (
            "gelu_new",
            lambda x: x / 2 * (1 + math.tanh((x + 0.044715 * x**3) / (math.pi / 2) ** 0.5)),
        ),
    ],
)
def test_activations_are_right_to_their_last_digits(activation, exact):
    xs = np.linspace(-70, 70, 20_001, dtype=np.float32) ** 3 / 70**2
    [ours] = of([Linear(weight([[1]]))], xs[:, None], activation=activation).kernel()
    np.testing.assert_allclose(ours[:, 0], list(map(exact, xs.tolist())), rtol=5e-7, atol=5e-8)


def test_a_multiply_add_is_rounded_once_in_every_set():
    """1 + 2**-23 + 2**-24 - 2**-70 is just under a tie, and as a double it is the tie itself."""
    matrix = weight([[1 + 2**-23], [2**-24 * (1 - 2**-23)]])
    [ours] = of([Linear(matrix)], [[1, 1 + 2**-23], [-1, -1 - 2**-23]]).kernel()
    assert ours.ravel().tolist() == [1 + 2**-23, -1 - 2**-23]


@pytest.mark.parametrize("busy", [1, 2, 3, 64])
@pytest.mark.parametrize("size", [1e-12, 1, 1e15])
def test_int16_cannot_overflow(busy, size):
    """A row that is parallel to a column makes the largest sum that there is."""
    column = np.tile(np.arange(64) < busy, 3) * np.where(np.arange(192) % 3, 1.0, -1.0)
    [ours] = of(
        [Linear(weight(column[:, None]))], [size * column, -size * column], "int16"
    ).kernel()
    np.testing.assert_allclose(ours.ravel(), [3 * busy * size, -3 * busy * size], rtol=2e-4)


def test_a_row_too_large_for_int16_is_nan_and_never_wrong():
    [ours] = of([Linear(weight(np.ones((3, 1))))], [[1e30, 1, 2], [3, 1, 2]], "int16").kernel()
    np.testing.assert_allclose(ours.ravel(), [np.nan, 6], rtol=1e-4)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (["bfloat16"] * 2, "bfloat16"),
        (["float16"], "float16"),
        (["float16", "bfloat16"], "float32"),
    ],
)
def test_weights_stay_as_narrow_as_their_checkpoint(stored, expected):
    linears = [linear(np.random.default_rng(0), 5, 3, each) for each in stored]
    assert pack(linears, gated=False, quantised=False).weights.load().dtype.name == expected
