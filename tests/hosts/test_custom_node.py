"""The examples of docs/custom-nodes.md, on both hosts. One has an export, to try that too."""

import shutil

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import exports, oracle, servers, tokenizers
from tests.support.kserve import connect, strings

EXAMPLE = servers.ROOT / "examples/calibrated"
CONTRAST = EXAMPLE.with_name("contrast")
TOKENIZER = tokenizers.byte_level()


@pytest.fixture(
    scope="module", params=["embedded", pytest.param("triton", marks=pytest.mark.triton)]
)
def kserve(request, gpt2, tmp_path_factory):
    export = exports.write(gpt2, tmp_path_factory.mktemp("export"), past=True, external=True)
    folder = tmp_path_factory.mktemp("custom")
    assert servers.logitree("build", export, "--out", folder).returncode == 0
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    on_triton = request.param == "triton"
    host = servers.triton(folder) if on_triton else servers.embedded("--model-repository", folder)
    with host as server, connect(server) as kserve:
        yield kserve


def classify(kserve, prompts, blanks, labels):
    texts = {"prompt": [[p] for p in prompts], "blank_prompt": [[b] for b in blanks]}
    texts["labels"] = labels
    return kserve.infer("classify", {name: np.array(rows, object) for name, rows in texts.items()})


def test_the_calibrated_classifier(kserve, gpt2):
    def probability(prompt, label):
        ids = TOKENIZER.encode(prompt).ids, TOKENIZER.encode(label).ids
        return np.exp(oracle.score_pair(gpt2, *ids)["sum"])

    prompts, blanks = ["I like basketball is", "The capital is"], ["N/A is", "Hi is"]
    labels = [[" yes", " B", " something new"], [" Paris", " yes", ""]]
    outputs = classify(kserve, prompts, blanks, labels)
    for row, (prompt, blank) in enumerate(zip(prompts, blanks, strict=True)):
        odds = [probability(prompt, x) / probability(blank, x) for x in labels[row] if x]
        assert strings(outputs["label"])[row] == labels[row][np.argmax(odds)]
        ours = outputs["probabilities"][row, : len(odds)]
        np.testing.assert_allclose(ours, np.divide(odds, sum(odds)), atol=1e-4)


def test_its_refusal_reaches_the_caller(kserve):
    with pytest.raises(InferenceServerException, match="too long for the model") as refusal:
        classify(kserve, ["Hi" * 400], ["Hi"], [[" yes", " B"]])
    assert refusal.value.status() == kserve.invalid


def test_the_guide_shows_the_code_that_is_tested():
    guide = (servers.ROOT / "docs/custom-nodes.md").read_text()
    for name in "calibrator/1/model.py", "calibrator/config.pbtxt":
        assert (EXAMPLE / name).read_text() in guide
    assert (CONTRAST / "1/model.py").read_text() in guide


@pytest.mark.parametrize("on_triton", [False, pytest.param(True, marks=pytest.mark.triton)])
def test_a_node_asks_two_models(llama, gpt2, tmp_path, on_triton):
    servers.logitree(
        "build", f"base={gpt2}", f"tuned={llama}", "--out", tmp_path
    ).check_returncode()
    needed = "logits", "scorer", "score_ids", "perplexity"
    for model in tmp_path.iterdir():  # On Triton, each is a process.
        if model.name.rpartition(".")[2] not in needed:
            shutil.rmtree(model)
    shutil.copytree(CONTRAST, tmp_path / "contrast")
    host = (
        servers.triton(tmp_path) if on_triton else servers.embedded("--model-repository", tmp_path)
    )
    with host as server, connect(server) as kserve:
        found = kserve.infer("contrast", {"text": np.array([[text := "The capital is"]], object)})
    start, ids = TOKENIZER.token_to_id("<|endoftext|>"), TOKENIZER.encode(text).ids
    gain = oracle.score_pair(llama, [1], tokenizers.sentencepiece().encode(text).ids[1:])["sum"]
    gain -= oracle.score_pair(gpt2, [start], ids)["sum"]
    assert found["bits_saved"].item() == pytest.approx(gain / np.log(2) / len(text), abs=1e-4)
