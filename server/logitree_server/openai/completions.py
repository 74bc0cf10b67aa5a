"""Answers a completions request, as pieces of its choices."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from logitree.core import vocabulary
from logitree.core.errors import InvalidRequestError
from logitree.core.generation import Token
from logitree.core.host import Host
from logitree.core.offload import offload, while_awaited
from logitree.core.vocabulary import Encoded, ModelInfo
from logitree_server.openai.answer import Answer, finish_reason
from logitree_server.openai.echo import Echo, echoes, prompt_logprobs
from logitree_server.openai.messages import (
    Completion,
    CompletionChoice,
    CompletionRequest,
    Logprobs,
    PromptLogprobs,
    Reason,
    Usage,
)

_DEFAULT_TOKENS = 16


class _Piece(NamedTuple):
    text: str
    tokens: list[Token]
    reason: Reason | None = None


class _Prompt(NamedTuple):
    encoded: Encoded
    text: str
    echo: Echo | None
    is_text: bool
    ranked: PromptLogprobs | None = None


class CompletionAnswer(Answer[CompletionRequest, CompletionChoice]):
    id_prefix = "cmpl"

    def __init__(self, host: Host, info: ModelInfo, request: CompletionRequest) -> None:
        super().__init__(host, info, request)
        self._most = _DEFAULT_TOKENS if request.max_tokens is None else request.max_tokens
        self._prompts: list[_Prompt] = []

    async def _prepare(self) -> None:
        self._prompts = await self._scored(await self._read_prompts())
        self._count(prompt_tokens=sum(len(prompt.encoded.ids) for prompt in self._prompts))

    async def _pieces(self, index: int) -> AsyncGenerator[CompletionChoice, None]:
        (at, number), offset = divmod(index, self._request.n or 1), 0
        async with aclosing(self._choice(prompt := self._prompts[at], number)) as pieces:
            async for text, tokens, reason in pieces:
                size = len(tokens) * (1 + (self._request.logprobs or 0))
                logprobs = await offload(size, partial(self._logprobs, tokens, offset))
                yield CompletionChoice(index, text, logprobs, reason, prompt.ranked)
                offset += len(text)

    def _reply(self, choices: list[list[CompletionChoice]]) -> Completion:
        return self._chunk(list(map(_joined, choices)), self._usage)

    def _chunk(self, pieces: Sequence[CompletionChoice], usage: Usage | None = None) -> Completion:
        return Completion(**self._head, choices=list(pieces), usage=usage)

    async def _read_prompts(self) -> list[_Prompt]:
        prompts = []
        for at, given in enumerate(self._request.prompts()):
            try:
                prompts.append(await self._prompt(given))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"prompt {at}: {error.cause}") from None
        return prompts

    async def _scored(self, prompts: list[_Prompt]) -> list[_Prompt]:
        request, ranked = self._request, self._request.prompt_logprobs
        if ranked is None and (not request.echo or request.logprobs is None):
            return prompts
        ids, top = [x.encoded.ids for x in prompts], max(request.logprobs or 0, ranked or 0)
        salt, scored = request.cache_salt or "", []
        temperature = (request.logprobs_mode == "processed_logprobs" and request.temperature) or 1.0
        found = await echoes(
            self._host.infer, ids, top, salt, ranks=ranked is not None, temperature=temperature
        )
        for prompt, echo in zip(prompts, found, strict=True):
            if ranked is not None:
                work = partial(prompt_logprobs, echo, ranked)
                prompt = prompt._replace(ranked=await offload(len(echo.ranks) * (ranked + 1), work))
            scored.append(prompt._replace(echo=echo))
        return scored

    async def _prompt(self, given: str | list[int]) -> _Prompt:
        infer, context = self._host.infer, self._info.context
        if isinstance(given, str):
            ends = self._info.has_token_ends
            encoded = await vocabulary.tokenize(infer, given.encode(), add_start=True, ends=ends)
        else:
            encoded = Encoded(given, start_added=False)
        if len(encoded.ids) > context:
            raise InvalidRequestError(
                f"it has {len(encoded.ids)} tokens, and the model takes {context}"
            )
        text = given if isinstance(given, str) else await vocabulary.detokenize(infer, given)
        return _Prompt(encoded, text, None, is_text=isinstance(given, str))

    async def _choice(self, prompt: _Prompt, number: int) -> AsyncGenerator[_Piece, None]:
        request = self._request
        if request.echo or not self._most:
            text, tokens = _echoed(prompt) if request.echo else ("", [])
            yield _Piece(text, tokens, None if self._most else "length")
        if not self._most:
            return
        if token := self._known_token(prompt):
            self._count(completion_tokens=1)
            yield _Piece(token.text, [token], "length")
            return
        pieces = self._generate(
            number,
            prompt=[{"ids": prompt.encoded.ids}],
            max_tokens=self._most,
            top_logprobs=request.logprobs,
        )
        async with aclosing(pieces):
            async for piece in pieces:
                yield _Piece(piece.text, piece.tokens, finish_reason(piece))

    def _known_token(self, prompt: _Prompt) -> Token | None:
        """Harnesses ask for one greedy token after each echo, and its pass has found that."""
        request, best = self._request, prompt.echo and prompt.echo.best
        greedy = request.temperature == 0 and not (request.logit_bias or request.stop)
        ends = best and best.id in (self._info.eos_id, *self._info.end_ids)
        return best if self._most == 1 and greedy and not ends else None

    def _logprobs(self, tokens: list[Token], offset: int) -> Logprobs | None:
        if (top := self._request.logprobs) is None:
            return None
        texts = [token.text for token in tokens]
        return Logprobs(
            texts,
            [token.logprob for token in tokens],
            [_by_text(token, top) for token in while_awaited(tokens)],
            list(accumulate(map(len, texts), initial=offset))[:-1],
        )


def _joined(pieces: list[CompletionChoice]) -> CompletionChoice:
    whole, text = pieces[0], "".join(piece.text for piece in pieces)
    for name in Logprobs.__struct_fields__ if whole.logprobs else ():
        for piece in pieces[1:]:
            getattr(whole.logprobs, name).extend(getattr(piece.logprobs, name))
    return replace(whole, text=text, finish_reason=pieces[-1].finish_reason)


def _echoed(prompt: _Prompt) -> tuple[str, list[Token]]:
    """Its text, and tokens whose texts join to it."""
    (_, start_added, ends), text, echo, is_text, _ = prompt
    if not echo:
        return text, []
    texts = [token.text for token in echo.tokens[start_added:]]
    if not is_text:
        text = "".join(texts)
    elif ends:
        texts = [text[start:end] for start, end in pairwise([0, *ends[start_added:]])]
    elif "".join(texts) == f" {text}":  # A dummy space.
        texts[0] = texts[0][1:]
    tokens = zip(echo.tokens[start_added:], texts, strict=True)
    return text, [token if token.text == own else replace(token, text=own) for token, own in tokens]


def _by_text(token: Token, top: int) -> dict[str, float | None] | None:
    """The alternatives, and the token itself. One whose text is taken goes by its id."""
    if token.logprob is None and not token.top_logprobs:
        return None
    # An end token has no share of the text, and one that starts a stop string not all of its own.
    own = token.label if token.label and token.label.startswith(token.text) else token.text
    found: dict[str, float | None] = {}
    for other in (token.top_logprobs or [])[:top]:
        text = own if other.id == token.id else other.token
        if not text or (other.id != token.id and (text in found or text == own)):
            text = f"token_id:{other.id}"
        found[text] = other.logprob
    return found | {own or f"token_id:{token.id}": token.logprob}
