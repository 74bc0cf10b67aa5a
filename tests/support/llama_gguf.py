"""A Llama as a GGUF file that llama.cpp runs. The benchmarks' peers have this one's imports too."""

import json

import gguf
from gguf import TokenType


def write_gguf(folder, weights, path, stored="F32", splitting=None, **options):
    """`splitting` is llama.cpp's name for the tokenizer's, without which the file has none."""
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama", **options)
    if splitting:
        add_tokenizer(writer, folder, config, splitting)
    else:
        writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in weights.items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves.
            rows = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        else:
            rows = array
        kind = gguf.GGMLQuantizationType[stored if rows.ndim == 2 else "F32"]
        own = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(own, gguf.quantize(rows, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_tokenizer(writer, folder, config, splitting):
    """As llama.cpp's converter does. "default" is SentencePiece, whose pieces rank by id."""
    own = json.loads((folder / "tokenizer.json").read_text())
    tokens = [(f"[PAD{at}]", TokenType.UNUSED) for at in range(config["vocab_size"])]
    for name, at in own["model"]["vocab"].items():
        tokens[at] = name, TokenType.BYTE if name.startswith("<0x") else TokenType.NORMAL
    for added in own["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("llama" if splitting == "default" else "gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([name for name, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    merges = splitting != "default"
    if not merges:
        writer.add_token_scores([-float(at) for at in range(len(tokens))])
        writer.add_unk_token_id(0)
    gguf.SpecialVocab(folder, load_merges=merges).add_to_gguf(writer, quiet=True)
