"""Against transformers in float64. Run with -s to see the errors."""

from functools import cache

import numpy as np
import pytest

from logitree import Client
from tests.support import checkpoints, oracle, servers
from tests.support.engine import Engine
from tests.support.reference import reference_logits, reference_logprobs, scored

pytestmark = [pytest.mark.reference, pytest.mark.timeout(900)]

GPT2, SMOL, PYTHIA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"
TOLERANCE = 1e-3
PROSE = (
    "The ferry left at six, when the harbour was still grey and the gulls had not yet found the "
    "fishing boats. Nobody on board had slept. The cook counted 48 eggs, then counted them again."
)
TEXTS = [
    ("The capital of France is", " Paris"),
    ("The capital of France is", " a city that I have never seen."),
    ("I like basket", "ball"),
    ("It is some", "thing new"),
    ("Answer: ", "B"),
    ("def mean(xs):\n    return", " sum(xs) / len(xs)\n"),
    ("a fox", " 🦊 да гледам ќе идев 日本語"),
    ("The", "".join(f" {n}. {' '.join(PROSE.split()[n:])}" for n in range(34))),
]


@cache
def exact_scores(name, transformers, end):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pairs = [(ids[:1], ids[1:end]) for ids in tokenizer([a + b for a, b in TEXTS]).input_ids]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float64")
    return pairs, np.concatenate([reference_logprobs(model, *pair)[0] for pair in pairs])


def errors_in(precision, name, transformers, end=None, **options):
    pairs, exact = exact_scores(name, transformers, end)
    ours = scored(Engine(name, precision=precision, threads=2, **options), pairs)
    return reported(np.abs(ours - exact), f"{name} in {precision}")


def reported(errors, what):
    print(f"\n{what}: mean {errors.mean():.1e}, largest {errors.max():.1e}, {len(errors)} tokens")
    return errors


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_real_model_through_the_server(transformers, name):
    requests = [{"prompt": prompt, "continuation": continuation} for prompt, continuation in TEXTS]
    with servers.embedded(name) as server, Client(server.url("grpc")) as client:
        scores = client.score_batch(requests).results
        for request, score in zip(requests, scores, strict=True):
            alone = client.score_batch([request | {"cache": False}]).results[0]
            assert alone.logprobs == score.logprobs
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float64")
    errors = []
    for (prompt, continuation), score in zip(TEXTS, scores, strict=True):
        ids, join = tokenizer(prompt + continuation).input_ids, score.prompt_tokens
        assert tokenizer.decode(ids[:join]) + score.prompt_overlap == prompt
        assert score.continuation_ids == ids[join:]
        assert "".join(score.tokens) == score.prompt_overlap + continuation
        expected, rows = reference_logprobs(model, ids[:join], ids[join:])
        errors += np.abs(expected - score.logprobs).tolist()
        assert rows[np.arange(len(rows)), score.argmax].min() > -TOLERANCE
    assert reported(np.array(errors), name).max() < 1e-4


def test_perplexity_in_rolling_windows(transformers):
    name, text, window, stride = GPT2, TEXTS[-1][1], 256, 200
    with servers.embedded(name) as server, Client(server.url()) as client:
        ours = client.perplexity(text, window=window, stride=stride)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float64")
    ids = transformers.AutoTokenizer.from_pretrained(name)(f"<|endoftext|>{text}").input_ids
    ends = [*range(window + 1, len(ids), stride), len(ids)]
    logprobs = [
        reference_logprobs(model, ids[end - window - 1 : start], ids[start:end])[0]
        for start, end in zip([1, *ends], ends, strict=False)
    ]
    assert len(ends) > 2 and ours.token_count == len(ids) - 1
    assert ours.perplexity == pytest.approx(np.exp(-np.concatenate(logprobs).mean()), rel=1e-4)


def test_pythia_is_no_worse_than_twice_transformers_in_float32(transformers):
    """Its logits are near 1,000, so float32 itself is off by more than the usual tolerance."""
    pairs, exact = exact_scores(PYTHIA, transformers, None)
    model = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype="float32")
    theirs = np.concatenate([reference_logprobs(model, *pair)[0] for pair in pairs])
    theirs = reported(np.abs(theirs - exact), f"{PYTHIA} in transformers")
    ours = errors_in("float32", PYTHIA, transformers)
    assert ours.mean() <= 2 * theirs.mean() and ours.max() <= 2 * theirs.max()


@pytest.mark.parametrize("name", [GPT2, SMOL, PYTHIA])
def test_int16_is_near_float64(transformers, name):
    errors = errors_in("int16", name, transformers)
    assert errors.mean() < 2e-3 and errors.max() < 3e-2


@pytest.mark.parametrize(("name", "tolerance"), [(GPT2, 0.03), (SMOL, 0.1), (PYTHIA, 2)])
def test_float16_gives_finite_scores_near_float64(transformers, name, tolerance):
    assert errors_in("float16", name, transformers, 300).max() < tolerance


@pytest.mark.parametrize("name", [GPT2, SMOL, PYTHIA])
def test_bfloat16_is_no_worse_than_it_is_in_transformers(transformers, name):
    pairs, exact = exact_scores(name, transformers, 300)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
    theirs = np.concatenate([reference_logprobs(model, *pair)[0] for pair in pairs])
    theirs = reported(np.abs(theirs - exact), f"{name} in transformers' bfloat16")
    assert errors_in("bfloat16", name, transformers, 300).mean() <= theirs.mean()


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "qwen2", "qwen3"])
def test_the_oracle_of_the_other_tests(transformers, tmp_path, family):
    folder, ids = checkpoints.write(family, tmp_path), list(range(100, 400))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float64")
    np.testing.assert_allclose(oracle.forward(folder, ids), reference_logits(model, ids), atol=1e-4)
