import pytest

from logitree_nodes.backends.plan import PLANS


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A GPU, or a CPU that follows the GPU's plan. The sizes are cut so that tests pass them."""
    plan = PLANS["cuda"]._replace(group_bytes=60_000, logits_bytes=100_000, pass_tokens=300)
    monkeypatch.setitem(PLANS, request.param, plan)
    return request.param
