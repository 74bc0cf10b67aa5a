"""Wrappers, FP8 and LoRAs, as transformers and PEFT write and read them."""

import numpy as np
import pytest

from tests.support import tokenizers
from tests.support.engine import Engine, random_pairs
from tests.support.reference import reference_logprobs, scored

pytestmark = pytest.mark.reference

LAYERS = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
LAYERS |= {"intermediate_size": 64}
TEXT = LAYERS | {"vocab_size": 400, "num_key_value_heads": 2, "max_position_embeddings": 128}
EARS = {"d_model": 48, "encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 64}
WRAPPERS = {
    "idefics3": {"vision_config": LAYERS, "pad_token_id": 0},
    "internvl": {"vision_config": LAYERS},
    "llava": {"vision_config": LAYERS},
    "llava_next": {"vision_config": LAYERS},
    "llava_onevision": {"vision_config": LAYERS},
    "mistral3": {"vision_config": LAYERS},
    "qwen2_audio": {"audio_config": EARS},
    "smolvlm": {"vision_config": LAYERS, "pad_token_id": 0},
    "voxtral": {"audio_config": LAYERS},
}


def shaken(model, spread=0.2):
    import torch

    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += spread * torch.randn_like(parameter)
    return model.eval()


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizers.byte_level().save(str(folder / "tokenizer.json"))
    return folder


def wrapper(transformers, kind):
    config = transformers.AutoConfig.for_model(kind, text_config=dict(TEXT), **WRAPPERS[kind])
    name = type(config).__name__.replace("Config", "ForConditionalGeneration")
    return shaken(getattr(transformers, name)(config))


def assert_agrees(model, folder, pairs=None):
    pairs = pairs or random_pairs(np.random.default_rng(0), 4, longest=40)
    expected = np.concatenate([reference_logprobs(model.double(), *pair)[0] for pair in pairs])
    error = np.abs(scored(Engine(folder), pairs) - expected).max()
    print(f"largest error {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_on_text(transformers, tmp_path, caplog, kind):
    model = wrapper(transformers, kind)
    for older in (True, False):
        assert_agrees(model, saved(model, tmp_path / str(older), save_original_format=older))
    assert "no use for" not in caplog.text
