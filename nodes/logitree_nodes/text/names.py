"""From ids to the names that a tokenizer's decoder reads."""

from collections.abc import Iterable

from tokenizers import Tokenizer

from logitree_nodes.text.byte_tokens import byte_level_name
from logitree_nodes.text.stages import decoders_of


class Names:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.decoders = {config["type"] for config in decoders_of(tokenizer) or ()}
        # An added token is stored as plain text, whose ö a ByteLevel decoder would take for a byte.
        # A lone letter is that byte too, since it has taken the byte's id.
        added = tokenizer.get_added_tokens_decoder() if "ByteLevel" in self.decoders else {}
        self._plain = {token for token, entry in added.items() if len(entry.content) > 1}

    def __call__(self, token: int) -> str | None:
        """Logits may be wider than the vocabulary, so an id may have no name."""
        name: str | None = self._tokenizer.id_to_token(token) if 0 <= token < 1 << 32 else None
        return byte_level_name(name) if name and token in self._plain else name

    def of(self, ids: Iterable[int]) -> list[str]:
        return [name for name in map(self, ids) if name is not None]

    def decode(self, ids: Iterable[int]) -> str:
        names, decoder = self.of(ids), self._tokenizer.decoder
        return str(decoder.decode(names)) if decoder and names else " ".join(names)
