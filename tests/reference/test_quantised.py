"""Checkpoints that llama.cpp and compressed-tensors quantise, against transformers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from logitree import Client
from tests.reference.test_sources import assert_agrees, saved, tiny
from tests.reference.test_transformers import PROSE, SMOL, TEXTS, reported
from tests.support import oracle, pages
from tests.support.llama_gguf import write_gguf
from tests.support.reference import reference_logits
from tests.support.servers import ROOT

pytestmark = [pytest.mark.reference, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    assert shutil.which("llama-quantize"), "llama.cpp is missing: .ci/run installs it"
    from safetensors.torch import load_file

    folder = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"]))
    weights = {k: v.float().numpy() for k, v in load_file(folder / "model.safetensors").items()}
    return write_gguf(folder, weights, tmp_path_factory.mktemp("smol") / "x.gguf", "BF16", "smollm")


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
def test_smollm2_and_its_divergence(transformers, smol, tmp_path, quant):
    (tmp_path / "model.gguf").symlink_to(smol)
    (tmp_path / "sample.txt").write_text(PROSE)
    [recipe] = (x for _, x, _ in pages.blocks(ROOT / "docs/divergence.md") if "llama-quantize" in x)
    said = pages.run(recipe.replace("Q4_K_M", quant), tmp_path)
    assert "Tokens compared: 4" in said
    path = tmp_path / f"model-{quant}.gguf"
    load, text = (
        transformers.AutoModelForCausalLM.from_pretrained,
        PROSE + "".join(map("".join, TEXTS[:-1])),
    )
    ids = transformers.AutoTokenizer.from_pretrained(SMOL).encode(f"<|endoftext|>{text}")
    models = (
        load(SMOL, dtype="float64"),
        load(tmp_path, gguf_file=path.name, dtype="float32").double(),
    )
    expected = oracle.divergence(*(reference_logits(x, ids[:-1]) for x in models), ids[1:], 1)
    with Client(model=path, threads=2) as client:
        assert client.tokenize(text) == ids[1:]
        alone = client.score(ids[:1], ids[1:])
    with Client(model={"whole": SMOL, "quantised": path}, threads=2) as client:
        found = client.divergence(text, against="quantised")
    assert alone.logprobs == found.against_logprobs and found.mean_kl > 1e-4
    for name, values in expected.items():
        errors = np.abs(np.array(getattr(found, name), float) - values)
        assert reported(errors, f"{name} with {quant}").max() < 1e-4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {"group_size": 16}),
        ("W4A16_ASYM", {"group_size": 16}),
        ("W8A16", {"strategy": "channel", "group_size": None}),
        ("W8A8", {}),
        ("FP8", {}),
        ("NVFP4A16", {}),
        ("MXFP4A16", {}),
    ],
)
def test_compressed_tensors(transformers, tmp_path, caplog, preset, changes):
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny(transformers, tmp_path / "base", hidden_size=64)
    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    how = scheme.weights = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    q.apply_quantization_config(
        model, q.QuantizationConfig(config_groups={"x": scheme}, ignore=["lm_head"])
    )
    rounded = tiny(transformers, tmp_path / "rounded", hidden_size=64)
    rounded.load_state_dict(model.state_dict(), strict=False)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            weight, overall = layer.weight.data, None
            if hasattr(layer, "weight_global_scale"):
                overall = layer.weight_global_scale.data = generate_gparam(*weight.aminmax())
            groups = weight.reshape(*layer.weight_scale.shape, -1)
            scale, zero = calculate_qparams(*groups.aminmax(dim=-1), how, overall)
            layer.weight_scale.data, layer.weight_zero_point.data = scale.float(), zero
            own = q.fake_quantize(weight, scale.float(), zero, how, global_scale=overall)
            assert not torch.equal(own, weight)
            rounded.get_submodule(name).weight.data = own
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    compressor.update_config(folder := saved(model, tmp_path / "packed"))
    assert (folder / "model.safetensors").stat().st_size < 0.8 * (
        tmp_path / "base/model.safetensors"
    ).stat().st_size
    assert_agrees(rounded, folder)
    assert "no use for" not in caplog.text
