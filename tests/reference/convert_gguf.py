"""Writes tests/formats/gguf.zip: a tiny model of each architecture, as llama.cpp converts it.

    PYTHONPATH=FOLDER python -m tests.reference.convert_gguf

The folder holds llama.cpp's `conversion` and `gguf-py/gguf`.
Beside each file are the logprobs that transformers gives the checkpoint that it was made from.
"""

import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from tests.reference import families as f
from tests.reference.test_families import load, write
from tests.support.reference import reference_logprobs
from tests.support.servers import ROOT

SMALL = {"hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 12, "vocab_size": 80}
SMALL |= {"num_hidden_layers": 2, "tie_word_embeddings": True}
FEW = {"moe_intermediate_size": 6, "num_experts": 3, "num_experts_per_tok": 2}
GEMMA = f.GEMMA | {"head_dim": 8, "query_pre_attn_scalar": 8}
RECURRENT = f.QWEN3_5 | {"rope_parameters": f.MROPE, "linear_value_head_dim": 6}
LONG = {"rope_type": "longrope", "short_factor": [1, 1.3], "long_factor": [2, 5]}
CASES = {  # With the settings of their published models, since a GGUF file has no place for some.
    "gemma2": GEMMA | f.CAPS,
    "gemma3_text": GEMMA | {"num_hidden_layers": 6} | f._ropes(f.LINEAR, f._theta(1e4)),
    "gpt2": {"n_ctx": 512},
    "gpt_neox": {"rotary_pct": 0.5, "use_parallel_residual": False, "tie_word_embeddings": False},
    "granite": f.GQA | f.GRANITE | f.BIASES,
    "llama": f.GQA | {"head_dim": 12, "rope_parameters": f.LLAMA3 | {"rope_theta": 500.0}},
    "ministral3": f.MINISTRAL3 | {"rope_parameters": f.GROWING | {"mscale_all_dim": 1.0}},
    "mistral": f.GQA | {"sliding_window": None, "tie_word_embeddings": False},
    "mixtral": f.GQA | {"num_local_experts": 3},
    "olmo2": {"rope_parameters": f._theta(5e5)},
    "olmo3": {"sliding_window": 20, "layer_types": f.MIXED[:2]} | f._ropes(f.YARN, f._theta(5e5)),
    "olmoe": FEW,
    "phi3": f.GQA | f.ORIGINAL | {"rope_parameters": LONG, "sliding_window": 30},
    "qwen2": f.GQA | {"rope_parameters": f.YARN},
    "qwen3": f.GQA | {"head_dim": 8},
    "qwen3_5_moe_text": RECURRENT | FEW | {"shared_expert_intermediate_size": 10},
    "qwen3_5_text": RECURRENT,
    "qwen3_moe": f.GQA | FEW | {"head_dim": 8, "norm_topk_prob": True},
    "smollm3": f.GQA | {"num_hidden_layers": 4},
}
IDS = np.random.default_rng(0).integers(80, size=90).tolist()


def any_vocabulary(self):
    self.gguf_writer.add_tokenizer_model("gpt2")
    self.gguf_writer.add_tokenizer_pre("gpt-2")
    self.gguf_writer.add_token_list([chr(33 + at) for at in range(80)])


def convert(folder, path):
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    settings = ModelBase.load_hparams(folder, False)
    if settings["model_type"] == "gpt_neox":  # It knows only the older name.
        settings["rotary_pct"] = settings["rope_parameters"]["partial_rotary_factor"]
    name = get_model_architecture(settings, ModelType.TEXT)
    (kind := get_model_class(name)).set_vocab = any_vocabulary
    kind.no_mtp = True
    kind(folder, gguf.LlamaFileType.MOSTLY_BF16, path, eager=True, hparams=settings).write()


if __name__ == "__main__":
    import transformers

    with zipfile.ZipFile(ROOT / "tests/formats/gguf.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for family, settings in CASES.items():
            with tempfile.TemporaryDirectory() as scratch:
                folder = write(transformers, Path(scratch), family, SMALL | settings, narrow=True)
                logprobs, _ = reference_logprobs(load(transformers, folder), IDS[:1], IDS[1:])
                convert(folder, path := folder / f"{family}.gguf")
                archive.write(path, path.name)
                archive.writestr(f"{family}.json", json.dumps([IDS, logprobs.round(6).tolist()]))
