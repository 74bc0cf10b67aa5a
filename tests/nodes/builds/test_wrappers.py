"""A checkpoint with a tower serves its text model."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from logitree_nodes import ModelError
from logitree_nodes.builds.store import built_model
from logitree_nodes.models.checkpoint import Checkpoint
from logitree_nodes.runtime.card import Card
from tests.support import checkpoints, oracle
from tests.support.engine import Engine
from tests.support.sources import wrap

PAIR = ([1, 30, 40], [50, 60])


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.", "lm_head."),
        ("model.text_model.", "lm_head."),
    ],
)
def test_either_naming_scores_as_the_text_model(llama, tmp_path, caplog, body, head):
    folder = wrap(llama, tmp_path, body, head, eos_token_id=[2, 7])
    expected = oracle.score_pair(llama, *PAIR)["logprobs"]
    np.testing.assert_allclose(Engine(folder).score([PAIR])["logprobs"][0], expected, atol=1e-4)
    assert "no use for" not in caplog.text
    assert Card.read(built_model(str(folder))).end_ids == (2, 7)


def test_only_the_text_models_own_tensors_get_the_warning(llama, tmp_path, caplog):
    path = wrap(llama, tmp_path) / "model.safetensors"
    save_file(load_file(path) | {"model.language_model.extra": np.ones(1, "f")}, path)
    built_model(str(tmp_path))
    assert "no use for 1 tensors, such as model.extra" in caplog.text


def test_the_wrapper_says_whether_the_head_is_tied(tmp_path):
    text = checkpoints.write_llama(tmp_path / "text", edit=lambda w: w.pop("lm_head.weight"))
    with pytest.raises(ModelError, match=r"no tensor lm_head\.weight"):
        built_model(str(wrap(text, tmp_path / "untied")))
    config = json.loads((text / "config.json").read_text()) | {"tie_word_embeddings": True}
    tied = shutil.copytree(text, tmp_path / "tied")
    (tied / "config.json").write_text(json.dumps(config))
    wrapped = wrap(text, tmp_path / "wrapped", model_type="mistral3")
    assert Engine(wrapped).score([PAIR])["sum"] == Engine(tied).score([PAIR])["sum"]


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        ("gemma3", {}, "gemma3_text"),
        ("qwen3_5", {"model_type": "qwen3_5"}, "qwen3_5_text"),
        ("mistral3", {}, "mistral"),
        ("mistral3", {"model_type": "ministral3"}, "ministral3"),
    ],
)
def test_the_type_of_the_text_model(tmp_path, outer, inner, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": outer, "text_config": inner}))
    assert Checkpoint(tmp_path).config["model_type"] == expected


@pytest.mark.parametrize(
    ("outer", "cause"),
    [
        ({"model_type": "paligemma"}, "not of 'paligemma'"),
        ({"text_config": {"model_type": "t5"}}, "not 't5'"),
        ({"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ({"architectures": ["LlavaForSequenceClassification"]}, "predicts no text"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
    ],
)
def test_what_is_no_plain_decoder_is_refused(llama, tmp_path, outer, cause):
    with pytest.raises(ModelError, match=cause):
        built_model(str(wrap(llama, tmp_path, **outer)))
