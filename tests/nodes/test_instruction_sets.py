"""Which kernels run a model, what the log says of that, and that no score shows it."""

import logging
import math

import numpy as np
import pytest

from logitree_nodes import ModelError
from logitree_nodes.kernels import loader
from logitree_nodes.kernels.loader import library
from logitree_nodes.scoring import portable_math
from tests.support import checkpoints, oracle
from tests.support.engine import Engine, random_spans

PAIR = ([1, 30, 40], [50, 60])
SCORES = "logprobs", "argmax", "sum", "top_ids", "top_logprobs"


def scores(folder, precision, isolating=True, **settings):
    pairs, spans = random_spans(np.random.default_rng(0), 5, longest=90)
    spans = spans if isolating else ()
    outputs = Engine(folder, precision=precision, **settings).score(pairs, spans=spans, top_k=3)
    return [outputs[name].tobytes() for name in SCORES]


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_every_set_gives_the_same_bits(tmp_path, monkeypatch, caplog, family, precision):
    caplog.set_level(logging.INFO)
    model = checkpoints.write(family, tmp_path), precision, family not in checkpoints.RECURRENT
    expected = scores(*model)
    assert f"logitree's {library().sets[0]} kernels" in caplog.text
    for at, isa in enumerate(library().sets[1:]):
        monkeypatch.setenv("LOGITREE_ISA", isa.upper())
        assert scores(*model, threads=2 + at % 2, pass_tokens=13 + 40 * at) == expected
        assert f"logitree's {isa} kernels" in caplog.text


@pytest.fixture(params=["missing", "damaged"])
def unloadable(request, tmp_path, monkeypatch):
    path = tmp_path / "kernels.so"
    if request.param == "damaged":
        path.write_bytes(bytes(100))
    monkeypatch.setattr(loader, "_path", lambda: path)
    library.cache_clear()
    return "has not been compiled" if request.param == "missing" else "invalid ELF header"


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("int16", 3e-3)])
def test_without_the_library_the_bodies_run(llama, unloadable, caplog, precision, tolerance):
    ours = Engine(llama, precision=precision).score([PAIR])["logprobs"][0]
    np.testing.assert_allclose(ours, oracle.score_pair(llama, *PAIR)["logprobs"], atol=tolerance)
    assert "Using ONNX Runtime's operators" in caplog.text and unloadable in caplog.text


def test_a_set_that_is_asked_for_is_had_or_refused(llama, unloadable, monkeypatch):
    monkeypatch.setenv("LOGITREE_ISA", "plain")
    with pytest.raises(ModelError, match=f"cannot follow LOGITREE_ISA, since .*{unloadable}"):
        Engine(llama)


def test_a_set_is_refused_for_a_build_that_has_no_kernels(llama, monkeypatch):
    monkeypatch.setenv("LOGITREE_ISA", "plain")
    with pytest.raises(ModelError, match="LOGITREE_ISA, since the model was built for a GPU"):
        Engine(llama, precision="float16")


def test_a_set_that_this_processor_lacks_is_refused(llama, monkeypatch):
    monkeypatch.setenv("LOGITREE_ISA", "avx2" if "neon" in library().sets else "neon")
    with pytest.raises(ModelError, match=r"LOGITREE_ISA must be .*plain or onnx, not '"):
        Engine(llama)


def test_our_logarithm_is_within_two_last_digits():
    random = np.random.default_rng(0)
    values = np.exp(random.normal(size=9000) * random.choice([1e-9, 0.3, 10, 150], 9000))
    exact = np.array([math.log(value) for value in values.tolist()])
    assert (np.abs(portable_math.log(values) - exact) <= 2 * np.spacing(np.abs(exact))).all()
    odd = np.array([1, 0, -1, np.nan])
    np.testing.assert_array_equal(portable_math.log(odd), [0, np.nan, np.nan, np.nan])
