"""The trial of each fused operator at the start, and the standard body that it falls back on."""

import logging

import numpy as np
import pytest

from logitree_nodes.backends.plan import PLANS
from logitree_nodes.graphs.paged.lowering import OPERATORS
from tests.gpu.models import TOLERANCES
from tests.support import checkpoints, oracle
from tests.support.engine import Engine

PAIR = [3], list(range(4, 60))


@pytest.fixture(autouse=True)
def trying(monkeypatch, caplog):
    monkeypatch.setitem(PLANS, "cpu", PLANS["cpu"]._replace(fused=True))
    caplog.set_level(logging.INFO, "logitree_nodes")


def offer(monkeypatch, name, **bodies):
    monkeypatch.setitem(OPERATORS, name, OPERATORS[name]._replace(fused=bodies))


def check_scores(folder, precision="float16"):
    ours = Engine(folder, precision=precision).score([PAIR])["logprobs"][0]
    expected = oracle.score_pair(folder, *PAIR)["logprobs"]
    np.testing.assert_allclose(ours, expected, atol=TOLERANCES[precision])


def always_writing(*operands, writes, **attributes):
    """As the fused attention does, which a trial relies on: its pools start empty."""
    results = OPERATORS["PagedAttention"].standard(*operands, writes=1, **attributes)
    return results if writes else results[:1]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_each_standard_body_agrees_with_numpy(tmp_path, monkeypatch, caplog, family, precision):
    for name, operator in OPERATORS.items():
        offer(monkeypatch, name, itself=operator.standard)
    offer(monkeypatch, "PagedAttention", itself=always_writing)
    Engine(checkpoints.write(family, tmp_path), precision=precision)
    assert "runs as" not in caplog.text


def test_an_operator_that_the_device_lacks(models, caplog):
    check_scores(models["rotary"])
    assert "PagedAttention runs as its slower standard body, since " in caplog.text
    assert "SiluGate runs as 16-bit steps, since SwiGLU has no kernel" in caplog.text


@pytest.mark.parametrize("name", ["PagedAttention", "AddNorm", "SiluGate", "NarrowProduct"])
def test_one_that_is_a_little_off(models, monkeypatch, caplog, name):
    standard = OPERATORS[name].standard

    def skewed(graph, *operands, **attributes):
        first, *others = standard(graph, *operands, **attributes)
        factor = graph.op("CastLike", np.array(1.02, np.float32), first)
        return [graph.op("Mul", first, factor), *others]

    offer(monkeypatch, name, skewed=skewed)
    check_scores(models["rotary"])
    assert f"{name} runs as its slower standard body, since skewed differs from" in caplog.text


def test_one_that_ignores_a_window_wider_than_the_trial(tmp_path, monkeypatch, caplog):
    standard = OPERATORS["PagedAttention"].standard
    offer(monkeypatch, "PagedAttention", wide=lambda *x, **y: standard(*x, **y | {"window": 0}))
    check_scores(checkpoints.write_llama(tmp_path, model_type="mistral", sliding_window=40))
    assert "since wide differs from numpy" in caplog.text
