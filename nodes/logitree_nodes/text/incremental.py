"""Turns ids into text as they arrive."""

import json
from collections.abc import Iterable
from os.path import commonprefix

from tokenizers import Tokenizer

from logitree_nodes.text.stages import Stage, stages_of
from logitree_nodes.text.tokenizer_file import name_of


class IncrementalDetokenizer:
    """The pieces that `push` and then `flush` return join to `tokenizer.decode` of all the ids.

    Text comes out as soon as no later id can change it. With a decoder that is not understood,
    that is at the flush. After a `prompt`, what the prompt's own text has is left out.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Iterable[int] = (), *, skip_special_tokens: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values() if skip_special_tokens else ()
        self._skipped = {token.content for token in added if token.special}
        self._stages = _stages(tokenizer)
        self._ended = False
        self._owed, self._paid = "", 0  # The prompt's text that is still held, and how much came.
        if prompt := list(prompt):
            sent = self.push(prompt)
            names = self._names(prompt)
            self._owed = _run(_stages(tokenizer), names, final=True)[len(sent) :]

    def push(self, ids: Iterable[int]) -> str:
        """The text that these ids make certain. An id that the tokenizer lacks has none."""
        return self._advance(self._names(ids), final=False)

    def flush(self) -> str:
        """The text that was held. This ends the stream."""
        return self._advance([], final=True)

    def _names(self, ids: Iterable[int]) -> list[str]:
        names = (name_of(self._tokenizer, token) for token in ids)
        return [name for name in names if name is not None and name not in self._skipped]

    def _advance(self, names: list[str], *, final: bool) -> str:
        if self._ended:
            raise ValueError("this detokenizer has been flushed")
        self._ended = final
        text = _run(self._stages, names, final=final)
        if self._owed:
            same = len(commonprefix([text, self._owed[self._paid : self._paid + len(text)]]))
            text, self._paid = text[same:], self._paid + same
            self._owed = "" if text else self._owed
        return text


def _run(stages: list[Stage], tokens: list[str], *, final: bool) -> str:
    for stage in stages:
        tokens = [out for token in tokens for out in stage.push(token)]
        tokens += stage.flush() if final else []
    return "".join(tokens)


def _stages(tokenizer: Tokenizer) -> list[Stage]:
    decoder = tokenizer.decoder
    try:
        config = decoder and json.loads(decoder.__getstate__())
    except Exception:  # One that is written in Python. The library raises nothing more specific.
        config = {"type": "custom"}
    stages = stages_of(config)
    return [_Whole(tokenizer)] if stages is None else stages


class _Whole(Stage):
    """Holds everything, which is never wrong."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decoder = tokenizer.decoder
        self._tokens: list[str] = []

    def push(self, token: str) -> list[str]:
        self._tokens.append(token)
        return []

    def flush(self) -> list[str]:
        return [self._decoder.decode(self._tokens)]
