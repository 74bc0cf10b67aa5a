"""lm-evaluation-harness, on local tasks of each kind, through three back ends."""

import json
import random
import re
from types import SimpleNamespace

import pytest

from tests.support import checkpoints, oracle, servers, tokenizers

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


def test_a_lora_and_its_base_are_named_as_for_hf(monkeypatch):
    from logitree.lm_eval import LogitreeLM

    def load(**arguments):
        raise LookupError(arguments)

    monkeypatch.setattr(LogitreeLM, "load", load)
    for text in "pretrained=org/base,revision=v2,peft=tuned", "pretrained=tuned,base=org/base@v2":
        with pytest.raises(LookupError) as raised:
            LogitreeLM.create_from_arg_string(text)
        assert raised.value.args == ({"pretrained": "tuned", "base": "org/base@v2"},)


def _native(url, **arguments):
    from logitree.lm_eval import LogitreeLM

    return LogitreeLM(url, **arguments)


def _requests(*arguments):
    return [SimpleNamespace(args=own) for own in arguments]


def test_a_token_that_spans_the_join_is_scored(transformers, tmp_path):
    tokenizer, end = tokenizers.byte_level(), tokenizers.byte_level().token_to_id("<|endoftext|>")
    ids, pair = tokenizer.encode("I like basketball").ids, ("I like basket", "ball")
    gpt2 = checkpoints.write_gpt2(tmp_path, bos_token_id=end)
    with servers.embedded(gpt2) as server:
        for start, arguments in ([], {}), ([end], {"add_bos_token": True}):
            [(total, _)] = _native(server.url(), **arguments).loglikelihood(_requests(pair))
            expected = oracle.score_pair(gpt2, start + ids[:-1], ids[-1:])["sum"]
            assert total == pytest.approx(expected, abs=1e-4)


def test_only_an_argument_that_cannot_be_honoured_is_refused(transformers, server, llama):
    model = _native(server.url(), max_new_tokens=3, trust_remote_code=False, add_bos_token=False)
    tokenizer = tokenizers.sentencepiece()
    ids = tokenizer.encode("I like", add_special_tokens=False).ids
    after = oracle.greedy(llama, ids, 3, never=(0, 1))
    usual = {"num_beams": 1, "repetition_penalty": 1.0, "do_sample": False}
    [text] = model.generate_until(_requests(("I like", usual)))
    assert f"I like{text}" == tokenizer.decode(ids + after)
    with pytest.raises(ValueError, match="cannot honour num_beams=4"):
        model.generate_until(_requests(("I like", {"num_beams": 4})))


def test_the_documented_stock_client_sends_bos(transformers, tasks, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    folder = checkpoints.write_llama(tmp_path / "llama")
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    manager = TaskManager(include_path=str(tasks), include_defaults=False)

    def sums(model, arguments):
        found = lm_eval.simple_evaluate(
            model, arguments, ["pick"], task_manager=manager, device="cpu", bootstrap_iters=0
        )
        return [total for row in found["samples"]["pick"] for total, _ in row["filtered_resps"]]

    page = (servers.ROOT / "docs/clients.md").read_text()
    documented = re.search(r"--model_args (\S*base_url=\S+)", page)[1]
    with servers.embedded(folder) as server:
        documented = documented.replace("127.0.0.1:8000", server.http).replace(
            "$MODEL", str(folder)
        )
        ours = sums("local-completions", documented)
    assert ours == pytest.approx(sums("hf", f"pretrained={folder}"), abs=1e-3)
