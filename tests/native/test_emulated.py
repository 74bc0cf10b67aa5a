"""Other processors than this one, under qemu-user."""

import os
import pickle
import platform
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.kernels.compiler import compile_library
from logitree_nodes.kernels.loader import library
from tests.support import checkpoints
from tests.support.engine import id_tensors, random_spans
from tests.support.servers import ROOT

pytestmark = [
    pytest.mark.native,
    pytest.mark.timeout(900),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="compares x86-64 with the others"),
]

SCORE = """
import pickle, sys
from pathlib import Path
from logitree_nodes import Request, Setup
from logitree_nodes.kernels import loader
from logitree_nodes.logits import Logits
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import Reply, offer
from logitree_nodes.scorer import Scorer

loader._path = lambda: Path(sys.argv[1])
folders, every_input = pickle.load(sys.stdin.buffer)
results = []
for folder in folders:
    setup = Setup(folder, {"device": "cpu", "threads": "2", "cache_mb": "1"})
    inputs = every_input
    if Card.read(folder).recurrent:
        inputs = {name: x for name, x in every_input.items() if name != "prompt_spans"}
    offer(logits := Logits(setup), Request(inputs), reply := Reply())
    while logits.step():
        pass
    scores = Scorer(setup).infer(Request(inputs | reply.result()))
    names = "logprobs", "top_ids", "top_logprobs", "token_entropy", "token_ranks"
    results.append([scores[name].tobytes() for name in names])
pickle.dump((loader.choose_isa(), results), sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Every family, in both precisions, and with weights of each type."""
    folders = []
    for at, family in enumerate(checkpoints.FAMILIES):
        folder = checkpoints.write(family, tmp_path_factory.mktemp(family))
        dtype = [np.float32, ml_dtypes.bfloat16, np.float16][at % 3]
        for path in folder.glob("*.safetensors"):
            save_file({name: x.astype(dtype) for name, x in load_file(path).items()}, path)
        folders += [built_model(str(folder), Recipe(kind)) for kind in ("float32", "int16")]
    pairs, spans = random_spans(np.random.default_rng(0), 4, longest=90)
    options = {"top_k": 3, "temperature": [1, 1, 0.6, 2], "entropy": True, "ranks": True}
    return pickle.dumps((folders, id_tensors(pairs, spans, **options)))


def score(python, kernels, work, **env):
    command = [*python, "-c", SCORE, kernels]
    return pickle.loads(subprocess.check_output(command, input=work, env=os.environ | env))


def arm_system(root):
    """What qemu shows in place of this machine's files. ONNX Runtime crashes on x86's cpuinfo."""
    (root / "proc").mkdir(parents=True)
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    core = "Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    core += "CPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 3\n"
    cores = (f"processor\t: {at}\n{core}\n" for at in range(os.cpu_count()))
    (root / "proc/cpuinfo").write_text("".join(cores))
    return root


def test_arm_gives_the_bits_of_x86(tmp_path, work):
    """With an ARM Python, numpy and ONNX Runtime, on the same built models."""
    root, packages, kernels = tmp_path / "arm", tmp_path / "packages", tmp_path / "kernels.so"
    conda = ["micromamba", "create", "-qy", "-c", "conda-forge", "--platform", "linux-aarch64"]
    subprocess.run([*conda, "-p", root, "python=3.11", "libstdcxx"], check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-deps"]
    pip += ["--only-binary=:all:", "--python-version=3.11", "-c", ROOT / "constraints.txt"]
    pip += [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_28")]
    pip += ["--target", packages, "ml-dtypes", "msgspec", "numpy", "onnxruntime"]
    pip += ["tokenizers", "xxhash"]
    subprocess.run(pip, check=True)
    compile_library(kernels, "aarch64-linux-gnu.2.17", ["-Werror"])

    _, expected = score([sys.executable], library().path, work)
    python = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", arm_system(tmp_path / "system")]
    python.append(root / "bin/python3.11")
    env = {"PYTHONPATH": f"{packages}:{ROOT / 'nodes'}", "LD_LIBRARY_PATH": str(root / "lib")}
    assert score(python, kernels, work, **env) == ("neon", expected)
    assert score(python, kernels, work, **env, LOGITREE_ISA="plain") == ("plain", expected)


@pytest.mark.parametrize(
    ("processor", "expected"),
    [("Haswell", "avx2"), ("SandyBridge", "this processor has neither AVX2 nor NEON")],
)
def test_an_older_processor_gets_a_set_that_it_has(processor, expected):
    program = "from logitree_nodes.kernels.loader import choose_isa; exit(choose_isa())"
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", program]
    assert (
        expected in subprocess.run(command, text=True, capture_output=True).stderr.splitlines()[-1]
    )
