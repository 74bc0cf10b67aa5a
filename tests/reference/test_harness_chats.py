"""lm-evaluation-harness with a chat template, sample by sample against its `hf`."""

import json
import re
import shlex
import sys
from functools import partialmethod
from types import SimpleNamespace

import pytest

from logitree_cli.main import main
from tests.support import chats, checkpoints, servers, tokenizers

pytestmark = [pytest.mark.reference, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Peru": "Lima", "Norway": "Oslo"}
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": list(CAPITALS.values())},
    "write": {
        "output_type": "generate_until",
        "gen_prefix": "It is",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4, "do_sample": False},
    },
}


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Runs `logitree eval`, and gives each sample's prompts and answers."""
    from logitree.lm_eval import LogitreeLM

    rows = [{"text": f"The capital of {x}?", "city": city} for x, city in CAPITALS.items()]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(tmp_path / "cache")},
        **dict.fromkeys(["test_split", "fewshot_split"], "test"),
        "doc_to_text": "text",
        "doc_to_target": "city",
    }
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")  # Or it reports each load to its makers.
    monkeypatch.setattr(sys, "argv", sys.argv)  # The command sets these two.
    monkeypatch.setattr(LogitreeLM, "load", None)
    monkeypatch.setattr("lm_eval.tasks.TaskManager.__init__", _without_the_stock_tasks())

    def run(words):
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        own = ["--tasks", *(str(tmp_path / f"{name}.yaml") for name in TASKS), "--num_fewshot=1"]
        own += ["--system_instruction=Be brief.", "--log_samples", f"--output_path={out}"]
        assert main(["eval", *words, *own, "--limit=2", "--device=cpu"]) == 0
        picked, written = (
            list(map(json.loads, next(out.rglob(f"samples_{name}*")).read_text().splitlines()))
            for name in TASKS
        )
        sums = [float(total) for row in picked for total, _ in row["filtered_resps"]]
        prompts = [row["prompt_hash"] for row in picked + written]
        return prompts, sums, [row["filtered_resps"] for row in written]

    return run


def _without_the_stock_tasks():
    """Listing those takes seconds."""
    from lm_eval.tasks import TaskManager

    return partialmethod(TaskManager.__init__, include_defaults=False)


def test_the_documented_commands_give_the_numbers_of_hf(evaluate):
    page = (servers.ROOT / "docs/clients.md").read_text().replace("\\\n", "")
    commands = re.findall(r"(?m)^(?:lm_eval|logitree eval) (.*--apply_chat_template.*)$", page)
    hf = ["--model=hf", f"--model_args=pretrained={MODEL},dtype=float32", "--apply_chat_template"]
    prompts, sums, texts = evaluate([*hf, "--fewshot_as_multiturn"])
    assert len(commands) == 3 and all(text for [text] in texts)
    with servers.embedded(MODEL) as server:
        for command in commands:
            command = re.sub(r"--tasks \S+", "", command).replace("127.0.0.1:8000", server.http)
            assert evaluate(shlex.split(command)) == (prompts, pytest.approx(sums, abs=1e-3), texts)


def test_variables_special_tokens_and_thoughts_are_as_for_hf(transformers, tmp_path):
    from lm_eval.models.huggingface import HFLM

    from logitree.lm_eval import LogitreeLM

    folder = checkpoints.write_llama(tmp_path)
    refusal = "{{ raise_exception('No system') if messages[0].role == 'system' else '' }}"
    template = refusal + chats.FOR_STRINGS + "{{ mood }}"
    (folder / "chat_template.jinja").write_text(template)
    (pieces := tokenizers.sentencepiece()).add_special_tokens(["<mark>"])
    pieces.save(str(folder / "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    arguments = {"enable_thinking": False, "chat_template_args": {"mood": "calm"}}
    hf = HFLM(str(folder), tokenizer=tokenizer, device="cpu", **arguments)
    chat = [{"role": "system", "content": "Hi"}, chats.ASKED]
    with servers.embedded(folder) as server:
        ours = LogitreeLM(server.url(), **arguments)
        assert ours.apply_chat_template(chat) == hf.apply_chat_template(chat)
        assert ours.tokenizer_name != LogitreeLM(server.url()).tokenizer_name

        def write(name, **arguments):
            options = {"max_gen_toks": 3, "logit_bias": {pieces.token_to_id(name): 100}}
            request = SimpleNamespace(args=("Hi", options))
            return LogitreeLM(server.url(), **arguments).generate_until([request])

        assert write("<mark>") == [""]
        assert write("▁yes", think_end_token="s y") == ["es"]
        assert write("▁yes", think_end_token=pieces.token_to_id("▁yes")) == [""]
        assert write("▁yes", think_end_token=2) == ["yes yes yes"]
