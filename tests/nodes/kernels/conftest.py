import os
from pathlib import Path

import pytest

from logitree_nodes.backends.onnx import session
from logitree_nodes.kernels import loader


@pytest.fixture(autouse=True)
def sanitised(monkeypatch):
    """tests/native runs this folder again, on a library that it has compiled with sanitizers."""
    if path := os.environ.get("SANITISED_KERNELS"):

        def without_arena(*arguments, usual=session._options):
            """In an arena, a read past one tensor would only find the next."""
            options = usual(*arguments)
            options.enable_cpu_mem_arena = False
            return options

        monkeypatch.setattr(loader, "_path", lambda: Path(path))
        monkeypatch.setattr(session, "_options", without_arena)
        assert loader.library().path == Path(path)
