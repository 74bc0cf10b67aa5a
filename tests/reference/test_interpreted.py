"""Real models on the CUDA kernels, through the interpreter. It takes ten minutes, so CI leaves it
out: `make test-interpreted ARGS=-s` shows the errors."""

import pytest

from tests.reference.test_transformers import GPT2, PYTHIA, SMOL, errors_in
from tests.support import interpreter

pytestmark = [pytest.mark.interpreted, pytest.mark.timeout(1800)]

BOUNDS = {  # On the largest error. Pythia's in float32 is twice that of transformers itself.
    "float32": {GPT2: 1e-4, SMOL: 1e-4, PYTHIA: 0.016},
    "float16": {GPT2: 0.03, SMOL: 0.1, PYTHIA: 2},
    "bfloat16": {GPT2: 0.3, SMOL: 0.5, PYTHIA: 10},
}


@pytest.mark.parametrize("name", [GPT2, SMOL, PYTHIA])
@pytest.mark.parametrize("precision", BOUNDS)
def test_the_error_against_float64(transformers, monkeypatch, caplog, name, precision):
    monkeypatch.setattr(interpreter, "CUTS", True)
    with interpreter.installed():
        # The interpreter's time goes with the number of programs, and a row's bits do not.
        monkeypatch.setattr("logitree_nodes.backends.cuda.rows._ROW_NUMBERS", 1 << 17)
        errors = errors_in(precision, name, transformers, 300, device="cuda", for_gpu=True)
    assert errors.max() < BOUNDS[precision][name] and "standard body" not in caplog.text
