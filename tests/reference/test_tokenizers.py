import json
import random

import pytest
from huggingface_hub import snapshot_download

from tests.support.random_tokenizers import KINDS, Nodes, text, write

pytestmark = pytest.mark.reference


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_those_of_transformers(transformers, tmp_path, kind, seed):
    draw = random.Random(f"{kind} {seed}")
    folder = write(kind, draw, tmp_path / "source")
    theirs, ours = (
        transformers.AutoTokenizer.from_pretrained(folder),
        Nodes(folder, tmp_path / "to"),
    )
    for _ in range(50):
        whole = text(draw)
        assert ours.whole(whole)[0] == theirs.encode(whole, add_special_tokens=False), whole
        assert ours.whole(f"a{whole}", add_start=True)[0] == theirs.encode(f"a{whole}"), whole


@pytest.mark.parametrize("bos", [False, True])
def test_a_folder_with_a_vocabulary_and_merges(transformers, tmp_path, bos):
    names = ["config.json", "vocab.json", "merges.txt"]
    folder = tmp_path / "source"
    snapshot_download("openai-community/gpt2", allow_patterns=names, local_dir=folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": bos}))
    theirs, ours = (
        transformers.AutoTokenizer.from_pretrained(folder),
        Nodes(folder, tmp_path / "to"),
    )
    whole = "It's größer<|endoftext|> 🦊\n\n 1234"
    assert ours.whole(whole, add_start=True)[0] == theirs.encode(whole)
