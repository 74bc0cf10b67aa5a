import pytest

from logitree_nodes.backends.plan import PLANS
from tests.gpu.models import MODELS

_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
_WEBGPU = pytest.param("webgpu", marks=pytest.mark.webgpu)


def _cut_down(kind, monkeypatch):
    """A CPU follows CUDA's plan. The sizes are cut so that tests pass them."""
    plan = PLANS["cuda"]._replace(page_tokens=16) if kind == "cpu" else PLANS[kind]
    small = plan._replace(group_bytes=60_000, logits_bytes=100_000, pass_tokens=300)
    monkeypatch.setitem(PLANS, kind, small)
    return kind


@pytest.fixture(params=["cpu", _CUDA])
def device(request, monkeypatch):
    return _cut_down(request.param, monkeypatch)


@pytest.fixture(params=["cpu", _CUDA, _WEBGPU])
def any_device(request, monkeypatch):
    return _cut_down(request.param, monkeypatch)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name)) for name, write in MODELS.items()}
