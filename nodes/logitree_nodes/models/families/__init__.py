"""The model families, by the `model_type` of their config.json."""

import re
from collections.abc import Callable

from logitree_nodes.models.checkpoint import Checkpoint, Weights
from logitree_nodes.models.checkpoint.quantised import quantisation
from logitree_nodes.models.checkpoint.wrappers import WRAPPERS
from logitree_nodes.models.decoder import Decoder
from logitree_nodes.models.families import (
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    gptj,
    granite,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    olmoe,
    opt,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from logitree_nodes.runtime.node import ModelError

Family = Callable[[Checkpoint, Weights, int], Decoder]
"""Describes a checkpoint that has the given number of state tokens."""

FAMILIES: dict[str, Family] = {
    "gemma2": gemma2.describe,
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gpt2": gpt2.describe,
    "gptj": gptj.describe,
    "gpt_neox": gpt_neox.describe,
    "granite": granite.describe,
    "llama": llama.describe,
    "ministral": mistral.describe,
    "ministral3": ministral3.describe,
    "mistral": mistral.describe,
    "mixtral": mixtral.describe,
    "olmo2": olmo2.describe,
    "olmo3": olmo3.describe,
    "olmoe": olmoe.describe,
    "opt": opt.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_5_moe_text": qwen3_5.describe_sparse,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "smollm3": smollm3.describe,
}


def family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config or checkpoint.read_json("config.json")
    if (name := str(config.get("model_type"))) not in FAMILIES:
        if "text_config" in config and name not in WRAPPERS:
            raise ModelError(
                f"logitree serves the text models of {', '.join(WRAPPERS)}, not of {name!r}: if "
                "that is a plain causal decoder, save it alone with transformers' save_pretrained"
            )
        raise ModelError(
            f"logitree builds the model types {', '.join(FAMILIES)}, not {name!r}: export any "
            "other causal language model to ONNX, and serve that folder"
        )
    quantisation(config)
    if config.get("is_causal") is False:
        raise ModelError("config.json turns is_causal off, and logitree needs a causal model")
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise ModelError("config.json sets use_bidirectional_attention: use a causal model")
    if other := re.search(
        r"\w+(Classification|QuestionAnswering)", str(config.get("architectures"))
    ):
        raise ModelError(f"config.json names the architecture {other[0]}, which predicts no text")
    return FAMILIES[name]
