"""The CUDA back end behind the engine: through the interpreter, and on a real GPU."""

import json
import subprocess
import sys

import numpy as np
import pytest

from logitree_nodes import ModelError
from logitree_nodes.backends.cuda import driver
from tests.gpu.models import TOLERANCES
from tests.support import checkpoints, interpreter, oracle, servers
from tests.support.checkpoints import VOCABULARY
from tests.support.engine import Engine, bits, random_pairs, random_spans

# Each family meets one precision in `make test`, and the others in `make test-thorough`.
CASES = [
    pytest.param(family, precision, marks=[pytest.mark.thorough] * ((at + step) % 3 > 0))
    for at, family in enumerate(checkpoints.FAMILIES)
    for step, precision in enumerate(TOLERANCES)
]


def on_cuda(folder, precision="float16", **options):
    return Engine(
        folder, device="cuda", precision=precision, for_gpu=True, **{"cache_mb": 1} | options
    )


def all_bits(outputs, pairs):
    return [bits(outputs, row, pair, 3) for row, pair in enumerate(pairs)]


@pytest.mark.parametrize(("family", "precision"), CASES)
def test_a_family_agrees_with_the_cpu_and_keeps_its_bits(tmp_path, cuda, caplog, family, precision):
    """tests/reference holds the CPU's scores against transformers."""
    folder, random = checkpoints.write(family, tmp_path), np.random.default_rng(1)
    pairs, spans = random_pairs(random, 5, longest=140), ()
    if family not in checkpoints.RECURRENT:
        isolating, spans = random_spans(random, 2, longest=60)
        pairs, spans = pairs + isolating, [[0]] * len(pairs) + spans
    engine = on_cuda(folder, precision, cache_mb=0)  # So each call evicts the one before it.
    batch = engine.score(pairs, spans=spans, top_k=3)
    expected = Engine(folder).score(pairs, spans=spans)["logprobs"]
    errors = np.abs(batch["logprobs"] - expected)[~np.isnan(expected)]
    share = 0.95 if family in checkpoints.CHOOSING and precision != "float32" else 1
    assert np.quantile(errors, share) <= TOLERANCES[precision]
    assert "standard body" not in caplog.text and "not logitree's kernels" not in caplog.text

    alone = engine.score(pairs[1:2], top_k=3)
    assert all_bits(alone, pairs[1:2]) == all_bits(batch, pairs)[1:2]
    assert alone["tokens_computed"] == alone["tokens_requested"]
    cached = on_cuda(folder, precision, pass_tokens=97)
    cached.score([(prompt[: len(prompt) // 2 + 1], [5]) for prompt, _ in pairs[:5]])
    warm = cached.score(pairs, spans=spans, top_k=3)
    assert all_bits(warm, pairs) == all_bits(batch, pairs)


def test_one_token_at_a_time_has_the_bits_of_a_long_text(cuda, models):
    """The text takes the large tiles of the products, and attention's long one."""
    from logitree_nodes.backends.cuda.gpu import gpu_at

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_at(0), "tiles", gpu_at(0).tiles._replace(long_stretch=100))
        engine = on_cuda(models["rotary"])
    ids = np.random.default_rng(0).integers(3, 400, 200).tolist()
    whole = engine.score([(ids[:1], ids[1:])], cache_salt=b"whole")["logprobs"][0]
    for end in 190, 191, 192, 193:
        step = engine.score([(ids[:end], [ids[end]])])
        assert step["logprobs"][0, 0] == whole[end - 1]
    assert step["tokens_computed"].item() == 1


def test_a_temperature_needs_no_trunk_and_whole_rows_come_back(cuda, llama):
    engine, pair = on_cuda(llama, "float32"), ([1, 30], [40, 50, 60])
    engine.score([pair])
    hot = engine.score([pair], temperature=0.6)
    assert not hot["tokens_computed"].any()
    expected = oracle.score_pair(llama, *pair, temperature=0.6)["logprobs"]
    assert hot["logprobs"][0] == pytest.approx(expected, abs=1e-4)
    ids = list(range(3, 90))  # More rows than the head has room for.
    logits = engine.whole_rows([ids])["logits"][0]
    np.testing.assert_allclose(logits, oracle.forward(llama, ids), atol=1e-4)


def test_a_pass_waits_once_and_copies_only_summaries(cuda, models, monkeypatch):
    from logitree_nodes.backends.cuda import staging

    engine, calls, sizes, call = on_cuda(models["rotary"]), [], [], driver._call
    monkeypatch.setattr(driver, "_call", lambda name, *x: calls.append(name) or call(name, *x))
    receive = staging.Staging.receive
    monkeypatch.setattr(
        staging.Staging, "receive", lambda *x: sizes.append((y := receive(*x)).size) or y
    )
    assert engine.score([([3], list(range(3, 203)))])["forward_passes"].item() == 1
    started = calls[calls.index("cuMemcpyHtoDAsync_v2") :]
    waits = [
        x for x in started if "Async" not in x and x not in ("cuLaunchKernel", "cuCtxSetCurrent")
    ]
    assert waits == ["cuEventRecord", "cuEventSynchronize"]
    assert sum(sizes) < 200 * VOCABULARY / 20


def test_a_layer_is_seven_nodes_and_the_stream_is_never_copied(cuda, llama, monkeypatch):
    import onnx

    from logitree_nodes.backends.cuda import lowering

    graphs, runner = [], lowering.Runner
    monkeypatch.setattr(lowering, "Runner", lambda x, *y: graphs.append(x.graph) or runner(x, *y))
    engine = on_cuda(llama)
    trunk, head = ([x.op_type for x in onnx.load_from_string(y).graph.node] for y in graphs)
    layer = ["Launch"] * 3 + ["Update"] + ["Launch"] * 2 + ["Update"]
    assert trunk == ["Gather", "Cast", *layer * 2, *["Launch"] * 4]
    assert head == ["Gather", *layer, "Launch"]
    interpreter.copies.clear()
    engine.score([([1], [2])])
    assert not interpreter.copies


def test_staging_grows_amid_a_pass(cuda, llama, monkeypatch):
    monkeypatch.setattr("logitree_nodes.backends.cuda.staging._FIRST_BYTES", 300)
    pair = [1], list(range(40, 140))
    ours = on_cuda(llama, "float32").score([pair])["logprobs"][0]
    assert ours == pytest.approx(oracle.score_pair(llama, *pair)["logprobs"], abs=1e-4)


@pytest.mark.parametrize("failing", ["launch", "queue_download"])
def test_a_pass_that_fails_spoils_no_later_one(cuda, models, monkeypatch, failing):
    engine, pairs = on_cuda(models["rotary"]), random_pairs(np.random.default_rng(5), 4, longest=40)
    expected = all_bits(engine.score(pairs, top_k=3, cache_salt=b"first"), pairs)
    with monkeypatch.context() as patch:
        patch.setattr(driver, failing, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.score(pairs)
    assert all_bits(engine.score(pairs, top_k=3), pairs) == expected


def test_a_pool_that_cannot_fit_is_refused_at_the_start(cuda, llama):
    with pytest.raises(ModelError, match="lower --cache-mb or --context"):
        on_cuda(llama, cache_mb=1 << 33)


def test_so_are_weights(cuda, llama, monkeypatch):
    def refuse(*_):
        raise driver.OutOfMemory

    monkeypatch.setattr(driver.Buffer, "of", refuse)
    with pytest.raises(ModelError, match="no room for the model's weights"):
        on_cuda(llama)


def test_a_model_that_is_dropped_gives_its_memory_back(cuda, llama):
    import gc

    def taken():
        gc.collect()
        is_real = driver.library() is not interpreter.library
        return -driver.Context(0).free_bytes() if is_real else len(interpreter.memory.blocks)

    on_cuda(llama).score([([1], [2])])
    before, engine = taken(), on_cuda(llama, cache_mb=64)
    assert taken() > before
    del engine
    assert taken() <= before


def test_the_command_scores_through_the_interpreter(llama):
    row = {"prompt_ids": [1, 30], "continuation_ids": [40, 50]}
    command = [sys.executable, "-m", interpreter.__name__, "score", "-", f"--model={llama}"]
    ended = subprocess.run(
        [*command, "--device=cuda"],
        input=json.dumps(row),
        text=True,
        capture_output=True,
        cwd=servers.ROOT,
    )
    assert "Compiling and checking kernels" in ended.stderr and "standard" not in ended.stderr
    expected = oracle.score_pair(llama, *row.values())["sum"]
    assert json.loads(ended.stdout)["sum"] == pytest.approx(expected, abs=1e-4)
