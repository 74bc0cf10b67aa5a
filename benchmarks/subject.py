"""The model that is measured."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer

from benchmarks.arithmetic import Arithmetic
from logitree_nodes import ModelError
from logitree_nodes.builds.plan import download
from logitree_nodes.builds.recipe import Recipe
from tests.support import checkpoints

CACHE_MB = 1024

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_ITS_SIZES = {
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
_WIDE_SIZES = _ITS_SIZES | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


class Subject:
    """Where the Hub cannot be reached, random weights of the same shapes take as long."""

    def __init__(self, device: str, out: Path, *, wide: bool) -> None:
        try:
            real, _ = download(_MODEL, Recipe())
        except ModelError:
            real = None
        self.device = device
        self.scratch = out.resolve() / ("wide" if wide else "small" if real else "small-random")
        self.scratch.mkdir(parents=True, exist_ok=True)
        if wide:
            self.name = f"A random Llama with a hidden size of {_WIDE_SIZES['hidden_size']:,}"
            self.folder = _random(self.scratch / "model", _WIDE_SIZES, real)
        elif real:
            self.name, self.folder = _MODEL, real
        else:
            self.name = f"Random weights in the shapes of {_MODEL}"
            self.folder = _random(self.scratch / "model", _ITS_SIZES, None)
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        config = json.loads((self.folder / "config.json").read_text())
        self.end_id, self.arithmetic = config["eos_token_id"], Arithmetic.of_llama(config)
        self.context = config["max_position_embeddings"]
        self.checkpoint_bytes = (self.folder / "model.safetensors").stat().st_size
        hidden = config["hidden_size"]
        kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        self.cache_bytes_per_token = 4 * (2 * kv * config["num_hidden_layers"] + hidden)


def _random(folder: Path, sizes: dict[str, int], tokenizer_from: Path | None) -> Path:
    if not (folder / "tokenizer_config.json").exists():  # It is written last.
        named = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
        checkpoints.write_llama(folder, edit=_as_published, **named, **sizes)
        for path in tokenizer_from.glob("tokenizer*.json") if tokenizer_from else ():
            shutil.copyfile(path, folder / path.name)
    return folder


def _as_published(weights: dict[str, np.ndarray]) -> None:
    """Tied, in bfloat16, and with a spread at which a product keeps the scale of its input."""
    del weights["lm_head.weight"]
    for name, array in weights.items():
        if array.ndim == 2:
            array /= array.std() * array.shape[1] ** 0.5
        weights[name] = array.astype(ml_dtypes.bfloat16)
