"""What a GPU runs without our kernels: on the CPU in `make test`, and in `make test-gpu`."""

from functools import partial

import numpy as np
import onnxruntime as ort
import pytest

from logitree import Client
from logitree_nodes.backends.onnx.reducer import make_reducer
from logitree_nodes.backends.onnx.session import Session
from logitree_nodes.backends.selection import choose_device
from logitree_nodes.scoring.summary import Entries, Extras
from tests.gpu.models import MODELS, TOLERANCES
from tests.support import checkpoints, exports, oracle, servers, tokenizers
from tests.support.checkpoints import CONTEXT, VOCABULARY
from tests.support.engine import Engine, bits, random_pairs, random_spans
from tests.support.positions import check_positions

INF, NAN = np.inf, np.nan
CRAFTED = [
    [0, 0, 0, 0, 0, 0],
    [-0.0, 0, 1e-45, -1e-45, 1e-45, 0],
    [1, 7, 7, 7.0000005, 7, -7],
    [-3, -3, -2.9999998, -3, -3.0000002, -3],
    [3e38, -3e38, 3e38, 0, 1, 3.4e38],
    [-INF, -3.4e38, -INF, 2, 2, -INF],
    [3.4e38, INF, 0, INF, 1, 2],
    [1, NAN, 5, -INF, 5, NAN],
    [-INF] * 6,
]


def largest_error(engine, folder, pairs, **options):
    ours = engine.score(pairs, **options)["logprobs"]
    return max(
        np.abs(row[: len(pair[1])] - oracle.score_pair(folder, *pair, **options)["logprobs"]).max()
        for row, pair in zip(ours, pairs, strict=True)
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scores_hold_cold_and_from_the_cache(request, device, family):
    folder = request.getfixturevalue(family)
    engine, random = Engine(folder, device=device), np.random.default_rng(0)
    short, long = random_pairs(random, 3, longest=9), random_pairs(random, 12, longest=CONTEXT + 1)
    assert largest_error(engine, folder, short) < 2e-4
    assert largest_error(engine, folder, long) < 2e-4
    assert largest_error(engine, folder, short + long[:4], temperature=0.6) < 4e-4
    assert not engine.score(short + long, top_k=9)["tokens_computed"].any()


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_every_family_in_every_precision_agrees_with_the_cpu(tmp_path, device, family):
    """tests/reference holds the CPU's scores against transformers."""
    folder, pairs = checkpoints.write(family, tmp_path), random_pairs(np.random.default_rng(1), 8)
    expected = Engine(folder).score(pairs)["logprobs"]
    for precision, tolerance in (TOLERANCES | {"int16": 0.01}).items():
        ours = Engine(folder, device=device, precision=precision).score(pairs)["logprobs"]
        share = 0.95 if family in checkpoints.CHOOSING and precision != "float32" else 1
        errors = np.abs(ours - expected)[~np.isnan(expected)]
        assert np.quantile(errors, share) <= tolerance, precision
    ours = Engine(folder, device=device, for_gpu=True).score(pairs)["logprobs"]
    np.testing.assert_allclose(ours, expected, atol=2e-4)


@pytest.mark.parametrize("model", ["rotary", "learned"])
def test_isolated_parts(device, models, model):
    pairs, spans = random_spans(np.random.default_rng(3), 8)
    ours = Engine(models[model], device=device, precision="float16").score(pairs, spans=spans)
    for row, pair, own in zip(ours["logprobs"], pairs, spans, strict=True):
        expected = oracle.score_pair(models[model], *pair, own)["logprobs"]
        np.testing.assert_allclose(row[: len(expected)], expected, atol=TOLERANCES["float16"])


@pytest.mark.parametrize("model", MODELS)
def test_a_cpus_bits_in_16_bits_depend_on_nothing_else(models, model):
    alone = Engine(models[model], precision="bfloat16", cache_mb=0)
    busy, random = (
        Engine(models[model], precision="bfloat16", cache_mb=1, pass_tokens=97),
        np.random.default_rng(0),
    )
    for _ in range(4):
        outputs = busy.score(pairs := random_pairs(random, 12))
        for row, pair in enumerate(pairs):
            assert bits(outputs, row, pair) == bits(alone.score([pair]), 0, pair)


def test_only_a_build_for_a_cpu_gets_a_warning(llama, device, caplog):
    Engine(llama, device=device, for_gpu=True)
    assert "built for a CPU" not in caplog.text
    Engine(llama, device=device)
    assert "built for a CPU" in caplog.text


def test_an_export(tmp_path, device, gpt2):
    engine = Engine(exports.write(gpt2, tmp_path, past=True), device=device)
    assert largest_error(engine, gpt2, random_pairs(np.random.default_rng(2), 8)) < 2e-4


@pytest.mark.parametrize("top", [1, 4, 9])
def test_the_reducer_on_crafted_logits(device, top):
    chosen, logits = choose_device(device), np.array(CRAFTED, np.float32)
    tensor = ort.OrtValue.ortvalue_from_numpy(logits, chosen.kind)
    check_crafted(logits, top, partial(make_reducer(chosen, "float32").summarise, tensor))


def check_crafted(logits, top, summarise):
    rows, targets = np.divmod(np.random.default_rng(0).permutation(logits.size), logits.shape[1])
    temperatures, marks = np.where(targets % 2, 1, 0.6), np.float32([0, 1, 1, 0, 0, 1])
    tops, extras = np.full(len(rows), top), Extras(True, True, marks)
    summary = summarise(Entries(rows, targets, temperatures, tops, extras))
    with np.errstate(all="ignore"):
        shifted = summary.target_logits.astype(float) - summary.row_max
        logprobs = shifted / temperatures - np.log(summary.row_exp_sum)
    for at, row in enumerate(logits[rows]):
        expected = oracle.score([row], [targets[at]], temperature=temperatures[at])["sum"]
        np.testing.assert_allclose(logprobs[at], expected, rtol=5e-7, atol=5e-7)
        [entropy], [rank] = oracle.positions([row], [targets[at]], temperatures[at])
        (moment, our_rank, marked), total = summary.row_extras[at], summary.row_exp_sum[at]
        odds = np.exp(oracle.score([row] * 6, range(6), temperature=temperatures[at])["logprobs"])
        ours = np.log(total) - moment / total, our_rank, marked / total
        np.testing.assert_allclose(ours, (entropy, rank, odds @ marks), atol=1e-6)
        best = sorted(range(6), key=lambda token: INF if np.isnan(row[token]) else -row[token])
        assert summary.top_ids[at].tolist() == [*best, -1, -1, -1][:top]
        np.testing.assert_array_equal(summary.top_logits[at, :6], row[best[:top]])


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_entropy_ranks_and_corrected_words(any_device, llama, precision):
    engine = Engine(llama, device=any_device, precision=precision, for_gpu=True)
    check_positions(engine, llama, 1e-4 if precision == "float32" else TOLERANCES[precision])


def test_a_sum_of_many_small_terms_loses_none(device):
    """Added one by one in float32, each would be less than half a step of the total."""
    chosen, logits = choose_device(device), np.full((1, 260_000), -17, np.float32)
    logits[0, 0] = 0
    summary = make_reducer(chosen, "float32").summarise(
        ort.OrtValue.ortvalue_from_numpy(logits, chosen.kind),
        Entries(*map(np.array, ([0], [5], [1.0], [1]))),
    )
    assert summary.row_exp_sum[0] == pytest.approx(1 + 259_999 * np.exp(-17), rel=2e-6)


def test_ties_among_many_ids_go_to_the_lowest(device):
    chosen = choose_device(device)
    logits = np.random.default_rng(0).integers(-3, 1, (1, 260_000)).astype(np.float32) * 1.9999999
    summary = make_reducer(chosen, "float32").summarise(
        ort.OrtValue.ortvalue_from_numpy(logits, chosen.kind),
        Entries(*map(np.array, ([0], [5], [1.0], [1024]))),
    )
    assert summary.top_ids[0].tolist() == np.flatnonzero(logits[0] == 0)[:1024].tolist()


def test_only_ids_go_in_and_only_summaries_come_back(device, llama, monkeypatch):
    engine, run, sent, fetched = Engine(llama, device=device), Session.run, [], []

    def watched(session, inputs, *names, **options):
        sent.extend(
            x for key, x in inputs.items() if isinstance(x, np.ndarray) and key != "temperatures"
        )
        assert {x.device_name() for x in inputs.values() if isinstance(x, ort.OrtValue)} == {device}
        fetched.extend(results := run(session, inputs, *names, **options))
        return results

    monkeypatch.setattr(Session, "run", watched)
    engine.score([([1], list(range(3, 203)))])
    assert np.float32 not in {array.dtype.type for array in sent if array.size > 1}
    assert 0 < sum(array.size for array in fetched) < 200 * VOCABULARY / 20


def test_whole_rows(device, llama):
    ids = [1, 30, 40, 50]
    logits = Engine(llama, device=device).whole_rows([ids])["logits"][0]
    np.testing.assert_allclose(logits, oracle.forward(llama, ids), atol=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["auto", "cuda:0"])
def test_a_server_on_the_gpu(llama, flag):
    prompt = tokenizers.sentencepiece().encode("Hi").ids
    with servers.embedded(llama, "--device", flag) as server, Client(server.url()) as client:
        assert "Running on cuda:0" in server.output
        tokens = client.generate("Hi", temperature=0, max_tokens=8).tokens
    assert [token.id for token in tokens] == oracle.greedy(llama, prompt, 8, never=(0, 1))


@pytest.mark.gpu
def test_a_gpu_that_is_not_there(llama):
    ended = servers.logitree("serve", llama, "--device=cuda:99", "--http-port=0", "--grpc-port=0")
    assert ended.returncode == 1 and "cannot run on cuda:99" in ended.stderr
