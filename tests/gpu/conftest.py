import pytest

from logitree_nodes.backends.device import PROFILES
from tests.gpu.models import MODELS
from tests.support import interpreter

_REAL = pytest.param("cuda", marks=pytest.mark.gpu)
_WEBGPU = pytest.param("webgpu", marks=pytest.mark.webgpu)


def _cut_down(kind, monkeypatch):
    """A CPU follows CUDA's profile. The sizes are cut so that tests pass them."""
    profile = PROFILES["webgpu" if kind == "webgpu" else "cuda"]
    small = profile._replace(group_bytes=60_000, logits_bytes=100_000, pass_tokens=300)
    monkeypatch.setitem(PROFILES, kind, small)
    return kind


def _taken(name, monkeypatch):
    if name == "interpreter":
        with interpreter.installed():
            yield _cut_down("cuda", monkeypatch)
    else:
        yield _cut_down(name, monkeypatch)


@pytest.fixture(params=["interpreter", _REAL])
def cuda(request, monkeypatch):
    """With our kernels."""
    yield from _taken(request.param, monkeypatch)


@pytest.fixture(params=["cpu", _REAL])
def device(request, monkeypatch):
    """With the standard bodies."""
    if request.param == "cuda":
        monkeypatch.setenv("LOGITREE_ISA", "onnx")
    return _cut_down(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "interpreter", _REAL, _WEBGPU])
def any_device(request, monkeypatch):
    yield from _taken(request.param, monkeypatch)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name)) for name, write in MODELS.items()}
