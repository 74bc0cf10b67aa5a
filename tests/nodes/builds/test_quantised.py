import json
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from logitree_nodes import ModelError
from logitree_nodes.builds.inspection import inspect
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.models.checkpoint import Checkpoint, Weights
from tests.support import checkpoints, oracle, tokenizers
from tests.support.engine import Engine
from tests.support.servers import ROOT
from tests.support.sources import QUERY, edited, quantised, wrap

PAIR = ([1, 30, 40], [50, 60])
FP8 = ml_dtypes.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 20]}  # Neither divides 48.


def compressed(**scheme):
    weights = {"type": "float", "num_bits": 8} | scheme
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "block", "scale"),
    [
        (BLOCKS, (32, 20), "weight_scale_inv"),
        ({"quant_method": "fp8", "weight_block_size": None}, None, "weight_scale_inv"),
        ({"quant_method": "fbgemm_fp8"}, (1, 100), "weight_scale"),
        (compressed(), None, "weight_scale"),
        (compressed(block_structure=[16, 32]), (16, 32), "weight_scale"),
        (compressed(group_size=16), (1, 16), "weight_scale"),
    ],
)
def test_it_scores_as_its_values_in_float32(llama, tmp_path, caplog, config, block, scale):
    narrow, wide = quantised(llama, tmp_path, config, block, scale)
    expected = oracle.score_pair(wide, *PAIR)["logprobs"]
    np.testing.assert_allclose(Engine(narrow).score([PAIR])["logprobs"][0], expected, atol=1e-4)
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("name", ["awq", "gptq2", "gptq3", "gptq4", "gptq8", "gptq4-gpt2"])
def test_what_its_own_library_packed_scores_as_transformers_did(tmp_path, caplog, name):
    """tests/reference/pack_checkpoints.py wrote them."""
    with zipfile.ZipFile(ROOT / "tests/formats/packed.zip") as archive:
        archive.extractall(tmp_path)
    tokenizers.wordpiece().save(str((folder := tmp_path / name) / "tokenizer.json"))
    ids, expected = json.loads((tmp_path / f"{name}.json").read_text())
    found = Engine(folder).score([(ids[:1], ids[1:])])["logprobs"][0]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert "no use for" not in caplog.text
    assert inspect(str(folder), Recipe()).widened in name

    weights = load_file(folder / "model.safetensors")
    del weights[lost := next(x for x in weights if x.endswith("qzeros"))]
    with pytest.raises(ModelError, match=f"no tensor .*{lost[-20:]}"):
        built_model(str(edited(folder, tmp_path / "damaged", weights)))


@pytest.mark.parametrize(("family", "down"), [("gpt_neox", "dense_4h_to_h"), ("gptj", "fc_out")])
def test_awqs_scaled_activations_change_nothing(tmp_path, family, down):
    weights = load_file((plain := checkpoints.write(family, tmp_path / "x")) / "model.safetensors")
    for name in [name for name in weights if name.endswith(f"{down}.weight")]:
        scales = np.linspace(0.5, 2, weights[name].shape[1], dtype="f")
        weights |= {
            name: weights[name] * scales,
            name.replace(f"{down}.weight", "act.scales"): scales,
        }
    scaled = edited(plain, tmp_path / "awq", weights, quantization_config={"quant_method": "awq"})
    ours, expected = (Engine(x).score([PAIR])["logprobs"] for x in (scaled, plain))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_a_gptq_zero_point_of_0_has_borrowed_from_the_next(llama, tmp_path):
    points = [8, 0, 7, 1, 2, 3, 4, 5]
    word = sum(x << 4 * at for at, x in enumerate(points)) - 0x11111111  # As GPTQModel writes it.
    stored = {"x.qzeros": np.int32([[word]]), "x.qweight": np.zeros((1, 8), "i4")}
    stored["x.scales"], how = np.ones((1, 8), "f"), {"quant_method": "gptq"}
    weights = Weights(Checkpoint(edited(llama, tmp_path / "x", stored, quantization_config=how)))
    assert (-weights.get("x.weight", 8, 8).load()[:, 0]).tolist() == points


def test_a_wrappers_quantization_config_is_its_text_models(llama, tmp_path):
    narrow, wide = quantised(llama, tmp_path, None, (32, 20))
    with pytest.raises(ModelError, match="stored as F8_E4M3"):
        built_model(str(narrow))
    wrapped = wrap(narrow, tmp_path / "wrapped", quantization_config=BLOCKS)
    assert Engine(wrapped).score([PAIR])["sum"] == Engine(wide).score([PAIR])["sum"]


def test_a_part_of_stacked_experts_is_read_alone(llama, tmp_path):
    random = np.random.default_rng(0)
    values = random.normal(size=(64, 96, 200)).astype(FP8)
    scales = random.uniform(1, 2, (64, 3, 10)).astype(ml_dtypes.bfloat16)
    stored = {"experts": values, "experts_scale_inv": scales}
    weights = Weights(Checkpoint(edited(llama, tmp_path / "x", stored, quantization_config=BLOCKS)))
    expected = values.astype("f") * np.kron(scales.astype("f"), np.ones((32, 20), "f"))
    for part in (5,), (-1, np.s_[30:70]), (np.s_[2:4], 40, np.s_[15:45]):
        tracemalloc.start()
        found = (weight := weights.get("experts", 64, 96, 200, part=part)).load()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_array_equal(found, expected[part], strict=True)
        assert peak < values.nbytes / 2 and weight.stored == "float32"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq in the layout gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq in the layout marlin"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "experts in fp4"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (BLOCKS | {"weight_block_size": [128, 128]}, r"scale_inv has shape \(2, \d\)"),
    ],
)
def test_other_quantisation_is_refused_by_name(llama, tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        built_model(str(quantised(llama, tmp_path, config, (32, 20))[0]))


def test_a_weight_without_its_scale_is_refused(llama, tmp_path):
    weights = load_file(llama / "model.safetensors")
    weights[f"{QUERY}.weight"] = weights[f"{QUERY}.weight"].astype(FP8)
    with pytest.raises(ModelError, match=r"q_proj\.weight is stored as F8_E4M3"):
        built_model(str(edited(llama, tmp_path / "x", weights, quantization_config=BLOCKS)))
