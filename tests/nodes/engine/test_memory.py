"""What a call may take of the host's memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from logitree_nodes import InputError
from tests.support import checkpoints
from tests.support.engine import Engine


def peak_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def growth_for_2_gb_of_logits(folder):
    engine, random = Engine(folder, cache_mb=1), np.random.default_rng(0)
    engine.score([([1], [2])])
    before = peak_bytes()
    outputs = engine.score([([1], ids) for ids in random.integers(0, 64_000, (8, 1000)).tolist()])
    assert np.isfinite(outputs["logprobs"]).all()
    return peak_bytes() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_logits_are_never_held_all_at_once(tmp_path):
    """In a new process, and by the kernel's count, since Python cannot see ONNX Runtime's arena."""
    sizes = {"vocab_size": 64_000, "max_position_embeddings": 1000, "num_hidden_layers": 1}
    folder = checkpoints.write_llama(tmp_path, **sizes)
    command = [sys.executable, "-m", "tests.nodes.engine.test_memory", folder]
    growth = subprocess.check_output(command, cwd=Path(__file__).parents[3])
    assert int(growth) < 128 << 20


def test_padding_that_would_exhaust_memory_is_refused(llama):
    with pytest.raises(InputError, match="fewer or shorter rows"):
        Engine(llama).score([([1], [2] * 300)] * 300, top_k=1024)


if __name__ == "__main__":
    print(growth_for_2_gb_of_logits(sys.argv[1]))
