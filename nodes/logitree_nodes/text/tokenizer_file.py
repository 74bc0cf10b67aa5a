"""Reading a tokenizer.json."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import BPE

from logitree_nodes.runtime.card import TOKENIZER_FILE
from logitree_nodes.runtime.node import ModelError, Setup


def tokenizer_path(setup: Setup) -> Path:
    """A node's own tokenizer, or else the built model's."""
    if setup.parameters.get("model_path"):
        return setup.path("model_path")
    return setup.path("model_dir") / TOKENIZER_FILE


def load_tokenizer(path: Path) -> Tokenizer:
    """The tokenizer, without the training settings that would cut, pad or randomise a text."""
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"cannot read the tokenizer {path}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, BPE):
        tokenizer.model.dropout = None
    return tokenizer


def lowest_ids(path: Path, names: Sequence[str]) -> tuple[int, ...]:
    """For each name that some id holds, the first such id. `token_to_id` may give a later one."""
    stored = json.loads(path.read_bytes())
    vocab = stored["model"]["vocab"]
    # Unigram stores a list of names with their scores, and the other models a map.
    held = (
        list(vocab.items())
        if isinstance(vocab, dict)
        else [(name, token) for token, (name, _) in enumerate(vocab)]
    )
    held += [(added["content"], added["id"]) for added in stored.get("added_tokens", [])]
    holders = [[token for name, token in held if name == wanted] for wanted in names]
    return tuple(sorted(min(tokens) for tokens in holders if tokens))


def automatic_bos(tokenizer: Tokenizer) -> int | None:
    """The id that the tokenizer puts before every text, if it does."""
    encoding = tokenizer.encode(tokenizer.id_to_token(0) or "a")
    return encoding.ids[0] if len(encoding) > 1 and encoding.sequence_ids[0] is None else None
