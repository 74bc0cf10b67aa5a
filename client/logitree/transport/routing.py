"""The key by which a proxy sends prompts with one prefix to one replica, and so to one cache."""

from hashlib import blake2b

from logitree.core.host import Tensors

HEADER = "x-prefix-key"

_PROMPTS = "prompt_ids", "prompt", "text_input", "parts", "messages", "text", "query"
_IDS, _BYTES = 64, 256


def prefix_key(inputs: Tensors) -> str | None:
    """Of the start of the call's first prompt. It is never a number, as a sequence's key is."""
    for array in (inputs[name] for name in _PROMPTS if name in inputs and inputs[name].size):
        if array.dtype != object:
            length = inputs["prompt_lengths"][0, 0] if "prompt_lengths" in inputs else _IDS
            start = array[0, : min(length, _IDS)].tobytes()
        else:
            start = array.flat[0][:_BYTES]
        if start:
            return "p" + blake2b(start, digest_size=8).hexdigest()
    return None
