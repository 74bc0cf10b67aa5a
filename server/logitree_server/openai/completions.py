"""Answers a completions request, as pieces of its choices."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import accumulate, pairwise
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from logitree.core import generation, vocabulary
from logitree.core.errors import InvalidRequestError
from logitree.core.generation import GenerationRequest, Token
from logitree.core.host import Host
from logitree.core.vocabulary import Encoded, ModelInfo
from logitree_server.openai.echo import Echo, echoes
from logitree_server.openai.messages import (
    CompletionChoice,
    CompletionRequest,
    Logprobs,
    Reason,
    Usage,
)

_DEFAULT_TOKENS = 16
_GENERATIONS_AT_ONCE = 32  # Half of those that run together, which leaves room for other callers.


class _Piece(NamedTuple):
    text: str
    tokens: list[Token]
    reason: Reason | None = None


class _Prompt(NamedTuple):
    encoded: Encoded
    text: str
    echo: Echo | None
    is_text: bool


class Completer:
    def __init__(self, host: Host, info: ModelInfo, request: CompletionRequest) -> None:
        self._host, self._info, self._request = host, info, request
        self._most = _DEFAULT_TOKENS if request.max_tokens is None else request.max_tokens
        self.usage = Usage()

    async def pieces(self, max_streams: int) -> AsyncGenerator[CompletionChoice, None]:
        """Of all the choices, as they come. Every prompt is checked before the first."""
        prompts, count = await self._prompts(), self._request.n or 1
        self._count(prompt_tokens=sum(len(prompt.encoded.ids) for prompt in prompts))
        waiting = iter(range(len(prompts) * count))
        ready = asyncio.Queue[CompletionChoice | asyncio.Task[None]]()

        async def work() -> None:
            for index in waiting:
                offset = 0
                async with aclosing(self._choice(prompts[index // count], index % count)) as own:
                    async for text, tokens, reason in own:
                        logprobs = self._logprobs(tokens, offset)
                        ready.put_nowait(CompletionChoice(index, text, logprobs, reason))
                        offset += len(text)
                await asyncio.sleep(0)  # An echo alone waits for nothing, and would hold the loop.

        workers = min(len(prompts) * count, _GENERATIONS_AT_ONCE, max_streams)
        tasks = {asyncio.create_task(work()) for _ in range(workers)}
        for task in tasks:
            task.add_done_callback(ready.put_nowait)
        try:
            while tasks:
                if isinstance(item := await ready.get(), CompletionChoice):
                    yield item
                else:
                    item.result()
                    tasks.remove(item)
        finally:
            for task in tasks:
                task.cancel()

    async def _prompts(self) -> list[_Prompt]:
        request, infer, prompts = self._request, self._host.infer, []
        for at, given in enumerate(request.prompts()):
            try:
                prompts.append(await self._prompt(given))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"prompt {at}: {error.cause}") from None
        if not request.echo or request.logprobs is None:
            return prompts
        ids = [prompt.encoded.ids for prompt in prompts]
        scored = await echoes(infer, ids, request.logprobs, request.cache_salt or "")
        return [prompt._replace(echo=echo) for prompt, echo in zip(prompts, scored, strict=True)]

    async def _prompt(self, given: str | list[int]) -> _Prompt:
        infer, context = self._host.infer, self._info.context
        if isinstance(given, str):
            ends = self._info.format_version >= 4  # Older repositories lack that output.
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
        sampling = self._sampling(prompt.encoded.ids, number)
        async with aclosing(generation.pieces(self._host, sampling)) as pieces:
            async for piece in pieces:
                self._count(completion_tokens=len(piece.tokens))
                reason: Reason = "length" if piece.finish_reason == "length" else "stop"
                yield _Piece(piece.text, piece.tokens, piece.finish_reason and reason)

    def _known_token(self, prompt: _Prompt) -> Token | None:
        """Harnesses ask for one greedy token after each echo, and its pass has found that."""
        request, best = self._request, prompt.echo and prompt.echo.best
        greedy = request.temperature == 0 and not (request.logit_bias or request.stop)
        ends = best and best.id in (self._info.eos_id, *self._info.end_ids)
        return best if self._most == 1 and greedy and not ends else None

    def _sampling(self, ids: list[int], number: int) -> GenerationRequest:
        request, names = self._request, ("temperature", "top_p", "top_k", "stop", "logit_bias")
        options = {name: getattr(request, name) for name in (*names, "cache_salt")}
        if (seed := request.seed) not in (None, -1):  # Each choice has one that no other seed has.
            options["seed"] = Random(f"{seed} {number}").getrandbits(63) if number else seed
        options |= {"max_tokens": self._most, "add_bos": False, "top_logprobs": request.logprobs}
        return GenerationRequest.parse(options | {"prompt": [{"ids": ids}]})

    def _count(self, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
        self.usage.prompt_tokens += prompt_tokens
        self.usage.completion_tokens += completion_tokens
        self.usage.total_tokens += prompt_tokens + completion_tokens

    def _logprobs(self, tokens: list[Token], offset: int) -> Logprobs | None:
        if self._request.logprobs is None:
            return None
        texts = [token.text for token in tokens]
        return Logprobs(
            texts,
            [token.logprob for token in tokens],
            [_by_text(token) for token in tokens],
            list(accumulate(map(len, texts), initial=offset))[:-1],
        )


def _echoed(prompt: _Prompt) -> tuple[str, list[Token]]:
    """Its text, and tokens whose texts join to it."""
    (_, start_added, ends), text, echo, is_text = prompt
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


def _by_text(token: Token) -> dict[str, float | None] | None:
    """The alternatives, and the token itself. One whose text is taken goes by its id."""
    if token.logprob is None and not token.top_logprobs:
        return None
    # An end token has no share of the text, and one that starts a stop string not all of its own.
    own = token.label if token.label and token.label.startswith(token.text) else token.text
    found: dict[str, float | None] = {}
    for other in token.top_logprobs or ():
        text = own if other.id == token.id else other.token
        if not text or (other.id != token.id and (text in found or text == own)):
            text = f"token_id:{other.id}"
        found[text] = other.logprob
    return found | {own or f"token_id:{token.id}": token.logprob}
