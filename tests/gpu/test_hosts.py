"""Both hosts load the CUDA kernels, here in the interpreter."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from logitree import Client
from tests.support import oracle, servers, tokenizers

PREAMBLE = """
import sys
sys.path += [{root!r}, {packages!r}]
from tests.support import interpreter
(interpreted := interpreter.installed()).__enter__()
"""


@pytest.fixture
def repository(llama, tmp_path):
    """Triton's own environment has no compiler of kernels, and so borrows ours."""
    if not (spec := find_spec("triton")):
        pytest.skip("Triton is for Linux")
    servers.logitree("build", llama, "--device=cuda", "--out", tmp_path).check_returncode()
    node, packages = tmp_path / "logits/1/model.py", Path(spec.origin).parents[1]
    preamble = PREAMBLE.format(root=str(servers.ROOT), packages=str(packages))
    node.write_text(preamble + node.read_text())
    return tmp_path


@pytest.mark.parametrize("host", ["embedded", pytest.param("triton", marks=pytest.mark.triton)])
def test_scores_and_generation(repository, llama, host):
    ids = tokenizers.sentencepiece().encode("The capital is").ids
    on_triton = host == "triton"
    start = (
        servers.triton(repository)
        if on_triton
        else servers.embedded("--model-repository", repository)
    )
    with start as server, Client(server.url("grpc")) as client:
        score = client.score(ids, [40, 50], top_k=3)
        greedy = client.generate("The capital is", temperature=0, max_tokens=3).tokens
        drawn = client.generate("The capital is", top_k=2, seed=1, max_tokens=1).tokens[0]
        assert "Compiling and checking kernels" in server.output and "standard" not in server.output
    assert score.sum == pytest.approx(oracle.score_pair(llama, ids, [40, 50])["sum"], abs=1e-4)
    assert [token.id for token in greedy] == oracle.greedy(llama, ids, 3, never=(0, 1))
    assert drawn.logprob in [candidate.logprob for candidate in score.top_logprobs[0]]
