import json
import random

import pytest
from huggingface_hub import snapshot_download
from tokenizers import pre_tokenizers

from tests.support.chats import write_files
from tests.support.random_tokenizers import KINDS, Nodes, text, write

pytestmark = pytest.mark.reference


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_those_of_transformers(transformers, tmp_path, kind, seed):
    draw = random.Random(f"{kind} {seed}")
    folder = write(kind, draw, tmp_path / "source")
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"split_special_tokens": seed % 8 == 7}))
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


def differing(transformers, folder, texts):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = Nodes(folder, folder / "to")
    return [x for x in texts if ours.whole(f"a{x}", add_start=True)[0] != theirs.encode(f"a{x}")]


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(
    "family", ["granite", "ministral3", "mistral3", "mixtral", "olmo2", "olmo3", "phi3"]
)
def test_families_whose_files_name_a_class_that_is_not_used(transformers, tmp_path, kind, family):
    draw = random.Random(family)
    folder = write(kind, draw, tmp_path / "source")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    name = "GPT2Tokenizer" if kind == "byte_level" else "LlamaTokenizer"
    settings |= {"tokenizer_class": name, "add_prefix_space": True, "legacy": False}
    write_files(folder, {"config.json": {"model_type": family}, "tokenizer_config.json": settings})
    assert not differing(transformers, folder, [text(draw) for _ in range(50)])


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gemma3_text"])
def test_gemma_saved_by_its_class(transformers, tmp_path, family):
    names = [*"▁abc12", "▁▁", "▁a", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    vocab, merges = {x: at for at, x in enumerate(names)}, [("▁", "▁"), ("▁", "a"), ("a", "b")]
    transformers.GemmaTokenizer(vocab, merges, add_bos_token=True).save_pretrained(tmp_path)
    write_files(tmp_path, {"config.json": {"model_type": family}})
    draw = random.Random(family)
    assert not differing(transformers, tmp_path, ["<mask> a", *(text(draw) for _ in range(50))])


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
def test_a_mark_within_a_word_after_qwen2s_class_has_saved_it(transformers, tmp_path, family):
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "aà"]  # The first byte of a vowel sign.
    vocab = {name: at for at, name in enumerate(names)}
    transformers.Qwen2Tokenizer(vocab, [("a", "à")]).save_pretrained(tmp_path)
    write_files(tmp_path, {"config.json": {"model_type": family}})
    assert not differing(transformers, tmp_path, ["\u093e b", "e\u0301  12\n"])


def test_opt_has_other_special_tokens_than_its_class(transformers, tmp_path):
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>", "<|endoftext|>", "ab"]
    settings = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "</s>")
    files = {"vocab.json": {name: at for at, name in enumerate(names)}, "merges.txt": "a b\n"}
    files |= {"config.json": {"model_type": "opt"}}
    write_files(tmp_path, files | {"tokenizer_config.json": settings | {"add_bos_token": True}})
    assert not differing(transformers, tmp_path, ["b<|endoftext|></s> ab"])
