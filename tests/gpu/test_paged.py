"""A model in 16 bits against the oracle: fused on a GPU, and through standard bodies on a CPU."""

import logging

import numpy as np
import pytest

from logitree_nodes.backends.memory import Memory
from logitree_nodes.backends.plan import PLANS
from logitree_nodes.backends.session import Call
from tests.gpu.models import MODELS, TOLERANCES
from tests.support import oracle
from tests.support.checkpoints import CONTEXT, VOCABULARY
from tests.support.engine import Engine, bits, random_pairs, random_spans


def check(engine, folder, pairs, spans=(), precision="float16"):
    outputs = engine.score(pairs, spans=spans)
    for row, pair in enumerate(pairs):
        expected = oracle.score_pair(folder, *pair, *spans[row : row + 1])["logprobs"]
        ours = outputs["logprobs"][row, : len(expected)]
        np.testing.assert_allclose(ours, expected, atol=TOLERANCES[precision])
    return outputs["tokens_computed"].sum()


def distinct(pairs):
    fed = [(*prompt, *continuation[:-1]) for prompt, continuation in pairs]
    return len({ids[: end + 1] for ids in fed for end in range(len(ids))})


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_cold_warm_and_with_prefixes_shared_inside_a_pass(device, models, model, precision):
    folder, random = models[model], np.random.default_rng(0)
    engine = Engine(folder, device=device, precision=precision)
    pairs = random_pairs(random, 14, longest=CONTEXT + 1)
    first = check(engine, folder, pairs[:7], precision=precision)
    assert first == distinct(pairs[:7])
    assert check(engine, folder, pairs, precision=precision) == distinct(pairs) - first
    assert check(engine, folder, pairs, precision=precision) == 0


@pytest.mark.parametrize("model", ["rotary", "learned"])
@pytest.mark.parametrize("cache_mb", [0, 1])
def test_isolated_parts(device, models, model, cache_mb):
    folder, random = models[model], np.random.default_rng(3)
    engine = Engine(folder, device=device, precision="float16", cache_mb=cache_mb)
    for _ in range(3):
        check(engine, folder, *random_spans(random, 8))


def test_a_part_that_also_starts_its_prompt_or_another(device, models):
    engine, part = Engine(models["rotary"], device=device, precision="float16"), [7, 8, 9]
    pairs = [([*part, 5, *part, 6], [4, 3]), ([20] * 30 + [*part, 5, 6], [4, 3])]
    check(engine, models["rotary"], pairs, [[0, 0, 0, 0, 1, 1, 1, 0], [0] * 30 + [1] * 4 + [0]])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.thorough) for x in range(1, 4))]
)
def test_a_cpus_bits_depend_on_nothing_else(models, model, seed):
    random = np.random.default_rng(seed)
    alone = Engine(models[model], precision="bfloat16", cache_mb=0)
    busy = Engine(models[model], precision="bfloat16", cache_mb=1, pass_tokens=97)
    for _ in range(4):
        outputs = busy.score(pairs := random_pairs(random, 12))
        for row, pair in enumerate(pairs):
            assert bits(outputs, row, pair) == bits(alone.score([pair]), 0, pair)


def test_a_pass_waits_once_and_copies_seven_small_tensors(device, models, monkeypatch):
    """They are a checksum for each token, and for each row its mean and its summary's five."""
    monkeypatch.setitem(PLANS, device, PLANS[device]._replace(logits_bytes=1 << 22))
    engine, events, sizes = Engine(models["rotary"], device=device, precision="bfloat16"), [], []

    def watch(owner, name, describe):
        def watched(*arguments, **options):
            result = original(*arguments, **options)
            events.extend(describe(result, **options))
            return result

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    engine.score([([1], [2])])
    watch(Call, "upload", lambda _: ["upload"])
    watch(Call, "start", lambda _, wait=False: ["wait" if wait else "start"])
    watch(Call, "fetch", lambda arrays: [sizes.append(x.size) or "copy" for x in arrays])
    assert engine.score([([3], list(range(3, 203)))])["forward_passes"].item() == 1
    calls = 4  # The trunk, the move from pages to slots, the head and the reducer.
    assert events == ["upload"] * calls + ["start"] * calls + ["wait"] + ["copy"] * 7
    assert sum(sizes) < 200 * VOCABULARY / 20


def test_a_pass_that_fails_spoils_no_later_one(device, models, monkeypatch):
    folder, random = models["rotary"], np.random.default_rng(5)
    engine, pairs = Engine(folder, device=device, precision="float16"), random_pairs(random, 8)
    check(engine, folder, pairs[:3])
    for owner, name in (Call, "start"), (Memory, "wait"):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_, **__: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                engine.score(pairs)
    check(engine, folder, pairs)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.gpu
def test_cuda_passes_every_trial(models, model, precision, caplog):
    caplog.set_level(logging.INFO, "logitree_nodes")
    Engine(models[model], device="cuda", precision=precision, cache_mb=1)
    assert "standard body" not in caplog.text
