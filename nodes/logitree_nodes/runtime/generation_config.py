"""What of a model's generation_config.json decides its tokens, with transformers' meanings."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Self

import msgspec
from msgspec import Meta

_Count = Annotated[int, Meta(ge=0)]
_Ids = Annotated[tuple[_Count, ...], Meta(min_length=1)]
Penalty = Annotated[float, Meta(ge=1e-6, le=1e6)]


class GenerationConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    repetition_penalty: Penalty = 1.0
    no_repeat_ngram_size: _Count = 0
    min_length: _Count = 0  # With the prompt.
    min_new_tokens: _Count = 0
    suppress_tokens: tuple[_Count, ...] = ()
    begin_suppress_tokens: tuple[_Count, ...] = ()
    bad_words_ids: tuple[_Ids, ...] = ()
    sequence_bias: tuple[tuple[_Ids, float], ...] = ()

    @classmethod
    def among(cls, settings: Mapping[str, object]) -> Self:
        """Those that it has and can read. The others are named as a model starts."""
        readable = {}
        for name in settings.keys() & cls.__struct_fields__:
            with suppress(msgspec.ValidationError):
                readable[name] = getattr(msgspec.convert({name: settings[name]}, cls), name)
        return cls(**readable)

    def applies(self, name: str) -> bool:
        return name in msgspec.to_builtins(self)
