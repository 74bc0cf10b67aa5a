"""Turns ids into text as they arrive."""

from collections.abc import Iterable, Sequence
from os.path import commonprefix

from tokenizers import Tokenizer

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.turns import Steps, finish
from logitree_nodes.text.names import Names
from logitree_nodes.text.stages import Stage, decoders_of, stages_of

_STEP_IDS = 2048


class IncrementalDetokenizer:
    """The pieces that `push` and then `flush` return join to `tokenizer.decode` of all the ids,
    except that an added token keeps the accents that a byte-level decoder garbles.

    Text comes out as soon as no later id can change it. With a decoder that is not understood,
    that is at the flush. After a `prompt`, what the prompt's own text has is left out.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Iterable[int] = (), *, skip_special_tokens: bool = False
    ) -> None:
        self._name = Names(tokenizer)
        added = tokenizer.get_added_tokens_decoder() if skip_special_tokens else {}
        special = {token.content for token in added.values() if token.special}
        self._skipped = {self._name(at) for at in added if tokenizer.id_to_token(at) in special}
        self._stages = _stages(tokenizer)
        self._ended = False
        self._owed, self._paid = "", 0  # The prompt's text that is still held, and how much came.
        if prompt := list(prompt):
            finish(self._pass_over(prompt, tokenizer))

    def push(self, ids: Iterable[int]) -> str:
        """The text that these ids make certain. An id that the tokenizer lacks has none."""
        return self._advance(self._names(ids), final=False)

    def flush(self) -> str:
        """The text that was held. This ends the stream."""
        return self._advance([], final=True)

    def _pass_over(self, prompt: Sequence[int], tokenizer: Tokenizer) -> Steps[None]:
        twin = IncrementalDetokenizer(tokenizer)
        twin._skipped = self._skipped
        yield from pushed(self, prompt)
        yield from pushed(twin, prompt)
        self._owed = twin.flush()

    def _names(self, ids: Iterable[int]) -> list[str]:
        return [name for name in self._name.of(ids) if name not in self._skipped]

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


def resumed(
    tokenizer: Tokenizer, prompt: Sequence[int], *, skip: bool = False
) -> Steps[IncrementalDetokenizer]:
    """The constructor, in steps."""
    stream = IncrementalDetokenizer(tokenizer, skip_special_tokens=skip)
    if prompt:
        yield from stream._pass_over(prompt, tokenizer)
    return stream


def pushed(stream: IncrementalDetokenizer, ids: Sequence[int] | Ints) -> Steps[str]:
    pieces = []
    for start in range(0, len(ids), _STEP_IDS):
        pieces.append(stream.push(map(int, ids[start : start + _STEP_IDS])))
        yield
    return "".join(pieces)


def _run(stages: list[Stage], tokens: list[str], *, final: bool) -> str:
    for stage in stages:
        tokens = stage.push_all(tokens)
        tokens += stage.flush() if final else []
    return "".join(tokens)


def _stages(tokenizer: Tokenizer) -> list[Stage]:
    stages = stages_of(decoders_of(tokenizer))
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
