"""The recipe of docs/training.md, with TRL's own trainer."""

import json
import math

import pytest

from logitree_cli.options import DEFAULT_MODEL
from tests.support import pages
from tests.support.servers import ROOT

pytestmark = [pytest.mark.reference, pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore")]

BLOCKS = {kind: text for kind, text, _ in reversed(pages.blocks(ROOT / "docs/training.md"))}
POLICY = "HuggingFaceTB/SmolLM2-135M"  # From the reference itself, any first loss would be log 2.
SIDES = {"chosen": "It is Paris.", "rejected": "Lyon, I think, or else Nice."}
ASKED = [{"role": "user", "content": "What is the capital of France?"}]
REPLIES = {name: [{"role": "assistant", "content": x}] for name, x in SIDES.items()}
ROWS = {
    "texts": None,  # The page's own.
    "whole texts": {name: f"The capital of France? {x}" for name, x in SIDES.items()},
    "chats": {"prompt": ASKED} | REPLIES,
    "whole chats": {name: ASKED + x for name, x in REPLIES.items()},
}


def first_loss(trainer):
    import torch

    with torch.no_grad():
        batch = trainer.data_collator(list(trainer.train_dataset))
        return trainer.compute_loss(trainer.model.eval(), batch).item()


@pytest.mark.parametrize("form", ROWS)
def test_the_first_loss_is_that_of_trls_own_reference(transformers, tmp_path, monkeypatch, form):
    import datasets
    import trl

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    recipe = BLOCKS["sh"]
    if row := ROWS[form]:
        (tmp_path / "pairs.jsonl").write_text(json.dumps(row))
        recipe = recipe.splitlines()[-1]
    pages.run(recipe, tmp_path)

    def load(name):
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    tokenizer, policy = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL), load(POLICY)
    program = BLOCKS["python trl"].replace("DPOConfig(", "DPOConfig(use_cpu=True, bf16=False, ")
    program = program.replace(f'"{DEFAULT_MODEL}"', "policy, processing_class=tokenizer")
    exec(program, names := {"policy": policy, "tokenizer": tokenizer})
    assert names["trainer"].ref_model is None

    rows = datasets.load_dataset("json", data_files="pairs.jsonl", split="train")
    settings = trl.DPOConfig(max_length=None, use_cpu=True, bf16=False)
    own = trl.DPOTrainer(
        policy, load(DEFAULT_MODEL), settings, train_dataset=rows, processing_class=tokenizer
    )
    ours, theirs = first_loss(names["trainer"]), first_loss(own)
    print(f"\n{form}: {ours:.6f} against {theirs:.6f}")
    assert ours == pytest.approx(theirs, abs=1e-3) and abs(theirs - math.log(2)) > 0.005
