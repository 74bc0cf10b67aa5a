"""A score that an overflow touched is NaN on any device, and no other score is."""

import numpy as np
import pytest

from tests.gpu.models import MODELS
from tests.support import checkpoints
from tests.support.engine import Engine

PAIRS = [([3], [4, 5, 50, 7, 8]), ([3], [4, 5, 6, 7, 8])]
EXPECTED = [[False] * 3 + [True] * 2, [False] * 5]


def nulls(engine):
    cold, warm = (np.isnan(engine.score(PAIRS)["logprobs"]).tolist() for _ in range(2))
    assert cold == warm
    return cold


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_an_infinite_embedding(tmp_path, any_device, precision):
    def spoil(weights):
        weights["model.embed_tokens.weight"][50] = np.inf

    folder = MODELS["rotary"](tmp_path, edit=spoil)
    assert nulls(Engine(folder, device=any_device, precision=precision, for_gpu=True)) == EXPECTED


def with_a_large(product, folder, factor):
    """Only token 50 has anything in the channel that this product magnifies."""

    def spoil(weights):
        weights["model.embed_tokens.weight"][:, 0] = 0
        weights["model.embed_tokens.weight"][50, 0] = 100
        weights[f"model.layers.0.self_attn.{product}_proj.weight"][1, 0] = factor

    return checkpoints.write_llama(folder, edit=spoil, hidden_size=64, num_attention_heads=4)


@pytest.mark.parametrize("product", "qkv")
@pytest.mark.parametrize("sign", [1, -1])
def test_a_product_past_float16(tmp_path, cuda, product, sign):
    folder = with_a_large(product, tmp_path, sign * 60_000)
    assert nulls(Engine(folder, device=cuda, precision="float16")) == EXPECTED


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_which_other_precisions_hold(tmp_path, cuda, precision):
    folder = with_a_large("v", tmp_path, 60_000)
    assert not np.any(nulls(Engine(folder, device=cuda, precision=precision, for_gpu=True)))


@pytest.mark.parametrize("product", "kv")
def test_and_which_a_standard_body_cannot_cache(tmp_path, device, product):
    folder = with_a_large(product, tmp_path, -60_000)
    assert nulls(Engine(folder, device=device, precision="float16")) == EXPECTED


@pytest.mark.parametrize("product", "qk")
def test_a_product_past_float32(tmp_path, any_device, product):
    folder = with_a_large(product, tmp_path, 3e38)
    assert nulls(Engine(folder, device=any_device, for_gpu=True)) == EXPECTED


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_text"])
def test_experts_and_states_spread_no_nan(tmp_path, cuda, family):
    def spoil(weights):
        weights["model.embed_tokens.weight"][50] = np.nan

    folder = checkpoints.FAMILIES[family](tmp_path, edit=spoil)
    assert nulls(Engine(folder, device=cuda, precision="float16")) == EXPECTED
