"""Small random checkpoints of every family, with unusual settings, against transformers."""

import json

import numpy as np
import pytest

from logitree_nodes.models.families import FAMILIES
from logitree_nodes.runtime.node import InputError
from tests.reference.families import CASES, FIRST_CASES, OLD_SPELLINGS, SIZES
from tests.support import checkpoints, tokenizers
from tests.support.engine import Engine, random_pairs, random_spans
from tests.support.reference import reference_logprobs, scored

pytestmark = pytest.mark.reference

TOLERANCE = 1e-4
OTHER_WAYS = {  # With the error that nine tokens in ten stay within: an expert's choice may flip.
    "onnx": ({}, TOLERANCE),
    "for_gpu": ({"for_gpu": True}, TOLERANCE),
    "int16": ({"precision": "int16"}, 0.01),
    "float16": ({"precision": "float16"}, 0.04),
    "bfloat16": ({"precision": "bfloat16"}, 0.2),
}


def write(transformers, folder, family, settings, *, narrow=False, stacked=False):
    """Every product about keeps the size of its input, and no scale or bias is as it starts."""
    import torch

    torch.manual_seed(0)
    settings = json.loads(json.dumps(SIZES | settings))  # transformers edits what it is given.
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, values in model.state_dict().items():
        if name.endswith("A_log"):  # A recurrent state lasts for some tens of tokens.
            values.normal_(-3, 1)
        elif name.endswith("dt_bias"):
            values.normal_()
        elif values.is_floating_point():
            values += 0.15 * torch.randn_like(values)
    how = {"save_original_format": not stacked} | ({"max_shard_size": "40KB"} if narrow else {})
    (model.bfloat16() if narrow else model).save_pretrained(folder, **how)
    tokenizers.byte_level().save(str(folder / "tokenizer.json"))
    return folder


def load(transformers, folder):
    """Only the eager attention has Gemma 2's cap, and only the eager experts take float64."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float64", **eager)


def requests(config, longest):
    pairs, spans = random_pairs(np.random.default_rng(0), 8, longest=longest), [[]] * 8
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        return pairs, spans
    rope = getattr(config, "rope_parameters", {})
    if rope.get("llama_4_scaling_beta"):  # Further on, a part's queries are not scaled as here.
        longest = min(longest, rope["original_max_position_embeddings"])
    isolating, own = random_spans(np.random.default_rng(0), 6, longest=longest)
    return pairs + isolating, spans + own


def expected(model, pairs, spans):
    each = zip(pairs, spans, strict=True)
    return np.concatenate([reference_logprobs(model, *pair, own)[0] for pair, own in each])


def errors(folder, pairs, spans, right, **options):
    engine = Engine(folder, pass_tokens=100, **options)
    return np.abs(scored(engine, pairs, spans=spans if any(spans) else ()) - right)


def assert_agrees(transformers, folder, caplog):
    model = load(transformers, folder)
    pairs, spans = requests(model.config, 300)
    error = errors(folder, pairs, spans, expected(model, pairs, spans)).max()
    print(f"largest error {error:.1e}")
    assert error < TOLERANCE
    assert "no use for" not in caplog.text


def test_every_family_has_a_case():
    assert FIRST_CASES.keys() == FAMILIES.keys()


@pytest.mark.parametrize("case", range(len(CASES)), ids=lambda case: f"{case}-{CASES[case][0]}")
def test_unusual_settings(transformers, tmp_path, caplog, case):
    """A family's cases are neighbours, so its experts are stored one by one and stacked."""
    write(transformers, tmp_path, *CASES[case], narrow=case % 2, stacked=case % 2)
    assert_agrees(transformers, tmp_path, caplog)


@pytest.mark.parametrize(("family", "settings"), OLD_SPELLINGS)
def test_configs_as_older_releases_wrote_them(transformers, tmp_path, caplog, family, settings):
    """With no setting but the sizes and these, so the rest are each family's defaults."""
    write(transformers, tmp_path, family, settings)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | SIZES | settings))
    assert_agrees(transformers, tmp_path, caplog)


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_the_checkpoints_of_the_other_tests(transformers, tmp_path, caplog, family):
    assert_agrees(transformers, checkpoints.write(family, tmp_path), caplog)


@pytest.mark.parametrize("family", sorted(FIRST_CASES.keys() - checkpoints.FAMILIES.keys()))
def test_the_other_precisions_and_lowerings(transformers, tmp_path, monkeypatch, family):
    """tests/gpu does this for the rest."""
    model = load(transformers, write(transformers, tmp_path, family, FIRST_CASES[family]))
    pairs, spans = requests(model.config, 100)
    right = expected(model, pairs, spans)
    for way, (options, tolerance) in OTHER_WAYS.items():
        monkeypatch.setenv("LOGITREE_ISA", "onnx" * (way == "onnx"))
        found = errors(tmp_path, pairs, spans, right, **options)
        assert np.quantile(found, 1 if tolerance == TOLERANCE else 0.9) < tolerance, way


@pytest.mark.parametrize("way", ["for_gpu", "float16", None])
def test_both_sides_of_longropes_limit(transformers, tmp_path, way):
    """Up to 40 tokens are fed to a short sequence. Each has the same start, and the same part."""
    model = load(transformers, checkpoints.write("phi3", tmp_path))
    ids = np.random.default_rng(0).integers(3, 400, 90).tolist()
    plain = [(ids[:1], ids[1 : fed + 1]) for fed in (39, 40, 41, 89)]
    part, pairs, spans = ids[70:82], list(plain), [[]] * len(plain)
    for before, fed in (3, 40), (3, 41), (9, 30), (9, 70), (50, 70):
        pairs.append((ids[:before] + part + [5], ids[: fed - before - len(part)]))
        spans.append([0] * before + [1] * len(part) + [0])
    options = OTHER_WAYS[way][0] if way else {}
    found = errors(tmp_path, pairs, spans, expected(model, pairs, spans), **options)
    assert found.max() < (0.1 if way == "float16" else TOLERANCE)


def test_a_context_within_longropes_limit(transformers, tmp_path):
    model = load(transformers, checkpoints.write("phi3", tmp_path))
    pairs, spans = [([3], list(range(4, 44)))], [[]]
    right = expected(model, pairs, spans)
    assert errors(tmp_path, pairs, spans, right, context=40).max() < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_recurrent_model_refuses_an_isolated_part(transformers, tmp_path, family):
    engine = Engine(write(transformers, tmp_path, family, FIRST_CASES[family]))
    with pytest.raises(InputError, match="recurrent layers cannot isolate"):
        engine.score([([3, 4, 5], [6])], spans=[[0, 1, 0]])
