"""Which of a folder's GGUF files a model is. Its name is a file's, or `:` and a quantisation's."""

import re
from collections.abc import Collection

from logitree_nodes.runtime.node import ModelError

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


def is_gguf(weights: str) -> bool:
    return weights.startswith(":") or weights.endswith(".gguf")


def shards(name: str) -> list[str]:
    """All of the model that this file is a part of."""
    if not (found := _SHARD.search(name)):
        return [name]
    return [_SHARD.sub(f"-{at:05}-of-{found[2]}", name) for at in range(1, int(found[2]) + 1)]


def pick_gguf(names: Collection[str], wanted: str = ":") -> str:
    """The first shard of the one that is meant. A vision tower has a file of its own."""
    files = sorted({shards(x)[0] for x in names if x.endswith(".gguf") and "mmproj" not in x})
    tag = re.compile(rf"(^|[-./]){re.escape(wanted[1:])}\.gguf$" if wanted[1:] else "", re.I)
    found = [x for x in files if tag.search(_SHARD.sub("", x))]
    if not wanted.startswith(":"):
        found = [x for x in files if x == shards(wanted)[0]]
    found = [x for x in found if "UD-" not in x] or found  # Beside the plain one, it has its tag.
    if len(found) == 1 and (wanted != ":" or len(files) == 1):
        return found[0]
    if not files:
        raise ModelError(f"the model has no GGUF file, so it has no {wanted.lstrip(':')}")
    raise ModelError(
        f"name one of the model's GGUF files, as OWNER/REPOSITORY:QUANT or by its path: it has "
        f"{', '.join(files)}"
    )
