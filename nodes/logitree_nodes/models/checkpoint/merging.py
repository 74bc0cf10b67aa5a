"""A base's tensors with a LoRA in them. Each is merged only as it is read."""

import logging
import re
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np

from logitree_nodes.models.checkpoint.adapter import Adapter, Change, LoraConfig
from logitree_nodes.models.checkpoint.tensors import FLOATS, Part, Tensor, stored_name
from logitree_nodes.models.checkpoint.wrappers import outermost, text_name
from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.runtime.node import ModelError

_log = logging.getLogger(__name__)

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|embed_in)\.weight$")
_HEAD, _NEOX_HEAD = "lm_head.weight", "embed_out.weight"
_EMBEDDINGS = dict.fromkeys(["gpt2", "gptj"], "transformer.wte")
_EMBEDDINGS |= {"gpt_neox": "gpt_neox.embed_in", "opt": "model.decoder.embed_tokens"}
_SLAB = 4096  # Rows that are multiplied at once, which bounds the copy in float64.
_OTHER_BASE = "pass the model that it was trained on as --base"


def resized(adapter: Adapter, state_tokens: int) -> dict[str, int]:
    """What changes in config.json if the LoRA has its own embedding, as for added tokens."""
    sizes = {}
    for name, change in adapter.changes.items():
        if not ((own := change.replacement) and own.shape):
            continue
        if name.endswith((_HEAD, _NEOX_HEAD)):
            sizes["vocab_size"] = own.shape[0]
        elif _EMBEDDING.search(name):
            sizes["vocab_size"] = own.shape[0] - state_tokens
        elif name.endswith(".embed_tokens_per_layer.weight"):
            sizes["vocab_size_per_layer_input"] = own.shape[0]
    return sizes


def merged(
    base: dict[str, Tensor], adapter: Adapter, config: dict[str, Any], towers: Collection[str]
) -> dict[str, Tensor]:
    embedding = next(filter(_EMBEDDING.search, base), "")
    head = _NEOX_HEAD if "embed_in" in embedding else _HEAD
    # transformers renames Mixtral's experts and router as it loads them.
    mlp = ".block_sparse_moe." if any(".block_sparse_moe." in name for name in base) else ".mlp."
    changes = {
        stored_name(text_name(name).replace(_HEAD, head).replace(".mlp.", mlp), base): change
        for name, change in adapter.changes.items()
        if outermost(name) not in towers
    }
    result, ends = dict(base), [embedding, head]
    if embedding and changes.keys() & ends:
        if _is_tied(base[embedding], base.get(head), config):
            result |= dict.fromkeys(ends, _untie(changes, embedding, head) or base[embedding])
        _check_sizes(result, changes, ends)
    for name, change in changes.items():
        if name not in result and (zeros := _missing_bias(name, change, result)):
            result[name] = zeros
        if name not in result:
            raise ModelError(f"the LoRA changes {name}, which its base lacks: {_OTHER_BASE}")
        # PEFT too goes by the kind of layer, and not by fan_in_fan_out.
        inputs_first = name == embedding or (config["model_type"] == "gpt2" and name != head)
        if (tensor := change.replacement or result[name]).dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {tensor.dtype}: use an unquantised --base")
        result[name] = _changed(tensor, change, adapter.settings, inputs_first)
    return result


def _missing_bias(name: str, change: Change, base: dict[str, Tensor]) -> Tensor | None:
    """`lora_bias` gives one to a layer that has none."""
    offset, module = change.tensors.get("offset"), name.removesuffix(".bias")
    if not offset or f"{module}.weight" not in base:
        return None
    shape = base[f"{module}.weight"].shape[:1]
    return Tensor("F32", shape, lambda at: np.zeros(shape, np.float32)[at])


def with_embedding(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """safetensors stores one name of a tied pair, and it may be the head's."""
    head = next(filter(tensors.__contains__, [_HEAD, _NEOX_HEAD]), None)
    is_untied = config.get("tie_word_embeddings") is False
    if not head or is_untied or any(map(_EMBEDDING.search, tensors)):
        return tensors
    name = _EMBEDDINGS.get(str(config.get("model_type")), "model.embed_tokens")
    return {f"{name}.weight" if own == head else own: x for own, x in tensors.items()}


def _is_tied(embedding: Tensor, head: Tensor | None, config: dict[str, Any]) -> bool:
    """Some files hold both, which transformers ties if they are equal."""
    tied = config.get("tie_word_embeddings", head is None)
    return bool(tied) and (head is None or np.array_equal(embedding.whole(), head.whole()))


def _untie(changes: dict[str, Change], embedding: str, head: str) -> Tensor | None:
    """In training, each end has only its own changes. Gives the LoRA's copy of what they share."""
    first, last = (changes.setdefault(name, Change(name)) for name in (embedding, head))
    if "rows" in first.tensors and not last.tensors.keys() & {"rows", "trained"}:
        last.module, last.tensors["rows"] = first.module, first.tensors["rows"]
    if "A" in first.tensors | last.tensors and "trained" not in first.tensors | last.tensors:
        _log.warning(
            "This LoRA changes a tied embedding or head. It is served untied, as PEFT trains and "
            "runs it, and not as merge_and_unload leaves it, with every change in both"
        )
    return first.tensors.get("frozen") or last.tensors.get("frozen")


def _check_sizes(base: dict[str, Tensor], changes: dict[str, Change], ends: list[str]) -> None:
    own = {name: changes[name].replacement for name in ends if name in changes}
    growth = {
        name: (own.get(name) or base[name]).shape[:1] != base[name].shape[:1]
        for name in ends
        if name in base
    }
    if len(set(growth.values())) > 1:
        raise ModelError(
            f"the LoRA has a vocabulary of its own, but no {min(growth, key=growth.__getitem__)} "
            "for it: train it with both the embedding and the head in modules_to_save"
        )


def _changed(tensor: Tensor, change: Change, settings: LoraConfig, inputs_first: bool) -> Tensor:
    own, module = change.tensors, change.module

    def checked(role: str, *shape: int) -> Tensor:
        if role not in own:
            raise ModelError(f"the LoRA has no {role} for {module}: save it again")
        if own[role].shape != shape:
            raise ModelError(
                f"the LoRA's {role} for {module} has shape {own[role].shape}, but its config and "
                f"its base imply {shape}: {_OTHER_BASE}"
            )
        return own[role]

    if own.keys() - {"trained", "frozen", "offset"} and len(tensor.shape) != 2:
        raise ModelError(f"the LoRA adapts {module}, which is not a matrix in its base")
    if "offset" in own:
        tensor = _with_offset(tensor, checked("offset", *tensor.shape), settings.scale(module))
    if own.keys() & {"A", "B", "magnitude"}:
        outputs, inputs = tensor.shape[::-1] if inputs_first else tensor.shape
        rank = settings.rank(module)
        a, b = checked("A", rank, inputs), checked("B", outputs, rank)
        tensor = _with_product(tensor, a, b, settings.scale(module), inputs_first)
        if settings.use_dora or "magnitude" in own:
            tensor = _with_lengths(tensor, checked("magnitude", outputs), inputs_first)
    if "rows" in own:
        ids = settings.tokens(module)
        if not all(0 <= at < tensor.shape[0] for at in ids):
            raise ModelError(f"trainable_token_indices reach past {module}: {_OTHER_BASE}")
        tensor = _with_rows(tensor, checked("rows", len(ids), tensor.shape[1]), ids)
    return tensor


def _with_offset(base: Tensor, offset: Tensor, scale: float) -> Tensor:
    return Tensor("F32", base.shape, lambda at: base.read(at) + offset.read(at) * np.float32(scale))


def _with_product(base: Tensor, a: Tensor, b: Tensor, scale: float, inputs_first: bool) -> Tensor:
    """In float64, so that the order of a library's sums hardly ever shows in float32."""

    def read(part: Part) -> Floats:
        down, up = a.whole().astype(np.float64) * scale, b.whole().astype(np.float64)
        left, right = (down.T, up.T) if inputs_first else (up, down)
        values, left, right = base.read(part), left[part[0]], right[:, part[1]]
        for start in range(0, len(values), _SLAB):
            values[start : start + _SLAB] += left[start : start + _SLAB] @ right
        return values

    return Tensor("F32", base.shape, read)


def _with_lengths(base: Tensor, lengths: Tensor, inputs_first: bool) -> Tensor:
    """DoRA: the weights of each output keep their direction, and take a learned length."""

    @cache
    def factors() -> Floats:
        values = base.whole().T if inputs_first else base.whole()
        found = np.sqrt(np.einsum("oi,oi->o", values, values, dtype=np.float64))
        return np.asarray(lengths.whole() / found, np.float32)

    def read(part: Part) -> Floats:
        return base.read(part) * (factors()[part[1]] if inputs_first else factors()[part[0], None])

    return Tensor("F32", base.shape, read)


def _with_rows(base: Tensor, rows: Tensor, ids: list[int]) -> Tensor:
    def read(part: Part) -> Floats:
        sources = np.full(base.shape[0], -1)
        sources[ids] = range(len(ids))
        values, sources = base.read(part), sources[part[0]]
        values[sources >= 0] = rows.whole()[sources[sources >= 0], part[1]]
        return values

    return Tensor(base.dtype if base.dtype == rows.dtype else "F32", base.shape, read)
