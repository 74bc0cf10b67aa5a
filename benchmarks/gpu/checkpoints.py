"""Random checkpoints in the shapes of real models, written as fast as the disk takes them."""

import json
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.gpu.document import CheckError

_POOL = 4_194_319  # A prime, so no two rows of a matrix start at the same place in it.
_SHARDS = 8
_LOGIT_SPREAD = 2.5
_SCORE_SPREAD = 2.0  # Of attention. Near 1 it averages, and every position comes to look alike.


@dataclass(frozen=True)
class Shape:
    title: str
    config: dict[str, Any]
    copies: int  # Of a workload, in one call.
    is_large: bool = False  # Then the disk has room for one build of it.


_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": True,
}
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
}
_SMOLLM2 = _LLAMA | {
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "rope_scaling": None,
    "tie_word_embeddings": True,
}
_TINY = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
SHAPES = {
    "qwen3-0.6b": Shape("Qwen3-0.6B", _QWEN3, copies=4),
    "llama-3.1-8b": Shape("Llama-3.1-8B", _LLAMA, copies=2, is_large=True),
    "smollm2-135m": Shape("SmolLM2-135M", _SMOLLM2, copies=4),
    "tiny": Shape("a tiny Qwen3", _QWEN3 | _TINY, copies=2),
    "tiny-llama": Shape("a tiny Llama 3.1", _LLAMA | _TINY, copies=1, is_large=True),
}


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    mean: float
    spread: float


def tokenizer() -> Tokenizer:
    """Bytes, and the words of one and two letters. The rest of a model's ids have no text."""
    merges = [("Ġ", letter) for letter in ascii_lowercase]
    merges += [(f"Ġ{first}", second) for first, second in product(ascii_lowercase, repeat=2)]
    names = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    made = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, merges))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(names[:1])
    return made


def write(config: dict[str, Any], folder: Path) -> None:
    """Drawing billions of numbers takes minutes, so every tensor is cut from one pool of them."""
    tensors = _tensors(config)
    normal = np.random.default_rng(0).standard_normal(_POOL, np.float32)
    pools = {
        (mean, spread): (mean + spread * normal).astype(ml_dtypes.bfloat16).view(np.uint16)
        for mean, spread in {tensor[1:] for tensor in tensors.values()}
    }
    files = {name: f"model-{at % _SHARDS}.safetensors" for at, name in enumerate(tensors)}
    shards = {
        folder / file: {name: tensors[name] for name in tensors if files[name] == file}
        for file in set(files.values())
    }
    folder.mkdir(parents=True)
    size = 2 * sum(prod(tensor.shape) for tensor in tensors.values())
    if shutil.disk_usage(folder).free < 2.2 * size:  # A full disk would end the other sections too.
        raise CheckError(
            f"{folder} has no room for {size / 1e9:.1f} GB of weights and their build: "
            "set TMPDIR to a larger disk, or choose other --shapes"
        )
    with ThreadPoolExecutor(_SHARDS) as threads:
        list(threads.map(partial(_write_shard, pools), shards, shards.values()))
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    settings = {"bos_token_id": 0, "eos_token_id": 0, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | settings))
    tokenizer().save(str(folder / "tokenizer.json"))


def _tensors(config: dict[str, Any]) -> dict[str, _Tensor]:
    hidden, size = config["hidden_size"], config["head_dim"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]

    def matrix(outputs: int, inputs: int, gain: float = 1) -> _Tensor:
        """Its product has `gain` times the spread of its input."""
        return _Tensor((outputs, inputs), 0, gain / inputs**0.5)

    def norm(width: int, gain: float = 1) -> _Tensor:
        return _Tensor((width,), gain, gain / 10)

    # All the layers together add about as much to the residual stream, however many they are.
    share = config["num_hidden_layers"] ** -0.5
    layer = {
        "input_layernorm": norm(hidden),
        "self_attn.q_proj": matrix(queries, hidden, _SCORE_SPREAD),
        "self_attn.k_proj": matrix(keys, hidden),
        "self_attn.v_proj": matrix(keys, hidden),
        "self_attn.o_proj": matrix(hidden, queries, share),
        "post_attention_layernorm": norm(hidden),
    }
    experts = config.get("num_experts", 0)
    for mlp in [f"mlp.experts.{at}" for at in range(experts)] or ["mlp"]:
        layer |= {f"{mlp}.{part}_proj": matrix(inner, hidden) for part in ("gate", "up")}
        layer[f"{mlp}.down_proj"] = matrix(hidden, inner, 4 * share)
    if config["model_type"] != "llama":
        layer |= {"self_attn.q_norm": norm(size, _SCORE_SPREAD), "self_attn.k_norm": norm(size)}
    table = matrix(config["vocab_size"], hidden, _LOGIT_SPREAD)
    tensors = {"model.embed_tokens": table, "model.norm": norm(hidden)}
    if not config["tie_word_embeddings"]:
        tensors["lm_head"] = table
    if experts:  # Tokens stay unlike each other, and spread evenly, which is the slowest case.
        layer["mlp.gate"] = matrix(experts, hidden)
        tensors["model.embed_tokens"] = table._replace(spread=10)
    if "layer_types" in config:
        layer["self_attn.q_proj"] = matrix(2 * queries, hidden)
    for index in range(config["num_hidden_layers"]):
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    named = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    for index, kind in enumerate(config.get("layer_types", [])):
        if kind == "linear_attention":
            start = f"model.layers.{index}"
            named = {x: own for x, own in named.items() if not x.startswith(f"{start}.self_attn")}
            named |= {f"{start}.linear_attn.{x}": own for x, own in _recurrent(config).items()}
    return named


def _recurrent(config: dict[str, Any]) -> dict[str, _Tensor]:
    """With as many heads for keys as for values, of the usual size."""
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    width = 128 * heads
    shapes = {"A_log": (heads,), "dt_bias": (heads,), "norm.weight": (128,)}
    shapes |= {"conv1d.weight": (3 * width, 1, 4), "out_proj.weight": (hidden, width)}
    for part, outputs in ("qkv", 3 * width), ("z", width), ("a", heads), ("b", heads):
        shapes[f"in_proj_{part}.weight"] = outputs, hidden
    return {name: _Tensor(shape, 0, shape[-1] ** -0.5) for name, shape in shapes.items()}


def _write_shard(
    pools: dict[tuple[float, float], np.ndarray], path: Path, tensors: dict[str, _Tensor]
) -> None:
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, (shape, mean, spread) in tensors.items():
            at, left = zlib.crc32(name.encode()) % _POOL, prod(shape)
            while left:
                file.write(piece := pools[mean, spread][at : at + left])
                at, left = 0, left - len(piece)
