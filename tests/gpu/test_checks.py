"""A kernel that is wrong, fails or does not fit gives way to its standard body, and says so."""

import numpy as np
import pytest

from logitree_nodes import ModelError
from logitree_nodes.backends import selection
from logitree_nodes.backends.cuda import driver
from tests.gpu.models import TOLERANCES
from tests.gpu.test_cuda_backend import on_cuda
from tests.gpu.test_overflow import EXPECTED, nulls, with_a_large
from tests.support import checkpoints
from tests.support.engine import Engine, random_pairs, random_spans


@pytest.fixture(autouse=True)
def gpu(cuda):
    """One that has checked nothing yet, and whose verdicts no other test meets."""
    from logitree_nodes.backends.cuda.gpu import gpu_at

    gpu_at.cache_clear()
    yield gpu_at(0)
    gpu_at.cache_clear()


def alter(monkeypatch, name, change):
    """`change` gets the arguments of each launch of that kernel, and gives those to replace."""
    from logitree_nodes.backends.cuda.program import Program

    def altered(program, kernel, *options, **given):
        others = change(given) if kernel.__name__ == name else {}
        launch(program, kernel, *options, **given | others)

    launch = Program.launch
    monkeypatch.setattr(Program, "launch", altered)


def warnings_of(folder, caplog, precision="float32", *, isolating=True):
    """After a start that scores as the CPU does."""
    random = np.random.default_rng(0)
    pairs, spans = random_spans(random, 3, longest=50)
    pairs, spans = (pairs, spans) if isolating else (random_pairs(random, 3, longest=50), ())
    expected = Engine(folder).score(pairs, spans=spans)["logprobs"]
    ours = on_cuda(folder, precision).score(pairs, spans=spans)["logprobs"]
    np.testing.assert_allclose(ours, expected, atol=TOLERANCES[precision])
    return [x.message for x in caplog.records if x.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("family", "kernel", "change", "title"),
    [
        ("gpt2", "move", lambda x: {"bias": None}, "Norm on rows of 36"),
        ("llama", "product", lambda x: {"ACTIVATION": "identity"}, "MatrixProduct on rows of 48"),
        ("mistral", "attend", lambda x: {"window": None}, "SelfAttention"),
        ("qwen3", "place", lambda x: {"key_gain": None}, "SelfAttention"),
        ("llama", "attend", lambda x: {"shifts": None}, "SelfAttention"),
        ("mixtral", "route", lambda x: {"NORMALISED": 0}, "MatrixExperts"),
        ("qwen3_5_text", "recur", lambda x: {"rates": x["decays"]}, "Recurrence"),
        ("gemma2", "look", lambda x: {"CAP": 0.0}, "The head"),
        ("gemma2", "reduce", lambda x: {"CAP": 0.0}, "The head"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_wrong_result(tmp_path, monkeypatch, caplog, family, kernel, change, title):
    alter(monkeypatch, kernel, change)
    folder = checkpoints.write(family, tmp_path)
    said = warnings_of(folder, caplog, isolating=family not in checkpoints.RECURRENT)
    assert said and all(x.startswith(title) and "slower standard body" in x for x in said)
    assert all("differs from numpy" in x or "not that of its logits" in x for x in said)


def test_bits_that_move_with_the_tile(llama, monkeypatch, caplog):
    def other_keys(given):
        return {"BN": given["BN"] // 2} if given["BM"] > 64 else {}

    from logitree_nodes.backends.cuda.gpu import gpu_at

    if not gpu_at(0).tiles.attention[128, 2].long:
        pytest.skip("this generation has a single tile")
    alter(monkeypatch, "attend", other_keys)
    [said] = warnings_of(llama, caplog)
    assert said.endswith("gives a token other bits alone than in a batch")


def test_no_kernel_fits(llama, gpu, caplog):
    """So this is also every standard body, queued by this back end."""
    gpu.shared_bytes = -1
    said = warnings_of(llama, caplog, "bfloat16")
    assert {x.split()[0] for x in said} == {
        "The",
        "Norm",
        "MatrixProduct",
        "SelfAttention",
        "Store",
    }
    assert all("bytes of shared memory" in x for x in said)


def test_an_overflow_stays_put_in_attentions_standard_body(tmp_path, monkeypatch, caplog):
    alter(monkeypatch, "place", lambda _: 1 / 0)
    assert nulls(on_cuda(with_a_large("v", tmp_path, 3e38), "bfloat16")) == EXPECTED
    assert "SelfAttention" in caplog.text and "fails (division by zero)" in caplog.text


@pytest.mark.parametrize("cause", ["triton is not installed", "capability is 7.5", "ISA is onnx"])
def test_where_no_kernel_can_run(llama, monkeypatch, caplog, cause):
    if "triton" in cause:
        monkeypatch.setattr(selection, "find_spec", lambda _: None)
    elif "ISA" in cause:
        monkeypatch.setenv("LOGITREE_ISA", "onnx")
    else:
        monkeypatch.setattr(selection, "Context", lambda _: type("Old", (), {"capability": 75}))
    monkeypatch.setattr(driver, "load", None)
    assert cause in warnings_of(llama, caplog)[-1]


def test_a_kernel_that_loses_the_gpu_stops_the_start(llama, gpu, monkeypatch, caplog):
    alter(
        monkeypatch, "place", lambda _: monkeypatch.setattr(gpu, "is_lost", lambda: True) or 1 / 0
    )
    with pytest.raises(ModelError, match=r"^SelfAttention .* spoilt the GPU .* LOGITREE_ISA=onnx"):
        on_cuda(llama)
    assert "standard body" not in caplog.text


def test_the_launcher_gives_the_drivers_error(llama, monkeypatch, caplog):
    from tests.support import interpreter

    if driver.library() is not interpreter.library:
        pytest.skip("a real driver cannot be made to refuse")
    run = interpreter._run
    monkeypatch.setattr(
        interpreter, "_run", lambda x, *y: run(x, *y) if x.kernel.__name__ != "place" else 1 / 0
    )
    assert "cuLaunchKernel failed with error 1" in warnings_of(llama, caplog)[0]
