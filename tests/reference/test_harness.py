"""lm-evaluation-harness, on local tasks of each kind, through three back ends."""

import json
import random

import pytest

from tests.support import servers, tokenizers

pytestmark = [pytest.mark.reference, pytest.mark.timeout(900)]

TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"},
    "write": {"output_type": "generate_until", "doc_to_target": "text"},
}
TASKS["pick"] |= {"num_fewshot": 2, "fewshot_split": "test"}
TASKS["write"]["generation_kwargs"] = {"until": ["e"], "max_gen_toks": 4, "do_sample": False}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    draw = random.Random(0)

    def text(words):
        return "".join(draw.choices(tokenizers.WORDS, k=words)).strip()

    rows = [
        {
            "text": text(5),
            "choices": [text(2) for _ in range(3)],
            "gold": n % 3,
            "long": text(n * 9),
        }
        for n in range(1, 25)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    data = {
        "data_files": {"test": str(tmp_path / "rows.json")},
        "cache_dir": str(tmp_path / "cache"),
    }
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(
            json.dumps({"task": name, "doc_to_text": "text"} | source | task)
        )
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")  # Or it reports each load to its makers.
    return tmp_path


def test_three_back_ends_agree(transformers, gpt2, tasks):
    import lm_eval
    from lm_eval.tasks import TaskManager

    import logitree.lm_eval  # noqa: F401

    manager = TaskManager(include_path=str(tasks), include_defaults=False)

    def evaluate(model, **arguments):
        found = lm_eval.simple_evaluate(
            model, arguments, list(TASKS), task_manager=manager, device="cpu", bootstrap_iters=0
        )
        answers = {name: [x["filtered_resps"] for x in found["samples"][name]] for name in TASKS}
        sums = [total for row in answers["pick"] for total, _ in row]
        return (
            found["results"]["pick"]["acc,none"],
            sums,
            answers["write"],
            [x for [x] in answers["roll"]],
        )

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.byte_level(), eos_token="<|endoftext|>"
    )
    accuracy, sums, texts, rolled = evaluate(
        "hf", pretrained=str(gpt2), tokenizer=tokenizer, max_length=200
    )
    with servers.embedded(gpt2) as server:
        # That client keeps two positions to spare.
        stock = evaluate(
            "local-completions", base_url=f"{server.url()}/v1/completions", max_length=202
        )
        native = evaluate("logitree", url=server.url("grpc"), max_length=200)
    assert 0 < accuracy < 1
    for ours in stock, native:
        assert ours[:3] == (accuracy, pytest.approx(sums, abs=1e-3), texts)
    assert native[3] == pytest.approx(rolled, rel=1e-5)

    flags = (
        "--model",
        "logitree",
        "--model_args",
        f"pretrained={gpt2},device=cpu",
        "--tasks",
        tasks / "pick.yaml",
    )
    ended = servers.logitree("eval", *flags)
    assert f"{accuracy:.4f}" in ended.stdout and "Traceback" not in ended.stderr, ended.stderr
