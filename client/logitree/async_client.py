"""The client."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from copy import deepcopy
from functools import partial
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, Self, Unpack, cast
from weakref import WeakSet

from logitree import embedded
from logitree.core import generation, vocabulary
from logitree.core.answers import answer
from logitree.core.call import to_column
from logitree.core.errors import InvalidRequestError
from logitree.core.fields import FLAG, IDS, TEXT, TEXTS, declared
from logitree.core.generation import Generation, GenerationOptions, GenerationRequest
from logitree.core.host import Host
from logitree.core.named import Named
from logitree.core.ranking import Document, Ranking, RerankOptions, RerankRequest, rank
from logitree.core.requests import Request
from logitree.core.results import Stats
from logitree.core.routes import divergence
from logitree.core.routes.choose import Choice, ChoiceOptions, ChoiceRequest, Choices
from logitree.core.routes.divergence import (
    Divergence,
    DivergenceOptions,
    DivergenceRequest,
    Divergences,
)
from logitree.core.routes.perplexity import (
    Perplexities,
    Perplexity,
    PerplexityOptions,
    PerplexityRequest,
)
from logitree.core.routes.score import Score, ScoreOptions, Scores, parse_either
from logitree.detokenization import AsyncDetokenizer
from logitree.embedded import Embedded, Location, ModelOptions
from logitree.lazy.handles import Handle, Start, T, finish
from logitree.lazy.prompts import Prompt, Snapshot
from logitree.transport.remote import Transport
from logitree.transport.retries import RETRIES

DEFAULT_URL = "http://127.0.0.1:8000"

_TEXTS_PER_CALL = 128  # A row of logits for each must fit in one tensor.
_HANDLES_AT_ONCE = 128  # Enough to fill the passes, and within what a server lets one caller open.


class AsyncClient:
    """`url` starts with http://, https://, grpc:// or grpcs://.

    `timeout` is in seconds, for each call, or for each piece of a stream. `retries` is how
    often a call is sent again to a server that is busy, or has gone away. `api_key` is
    by default `$LOGITREE_API_KEY`, and `ca_cert` is a PEM file to trust in place of the system's.

    With `url`, `model` names one of the server's models. Alone, it is a Hugging Face id or a
    folder, and there is no server: the model is loaded here and now, with the options of
    `logitree serve`, and runs in this process until the client is closed. So are several, given
    by name as a mapping, of which the others are for `divergence` to compare the first with.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        model: Location | Mapping[str, Location] | None = None,
        timeout: float | None = None,
        retries: int = RETRIES,
        api_key: str | None = None,
        ca_cert: str | Path | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        own = embedded.checked(options)
        name = model if url is not None and isinstance(model, str) else None
        if "model_repository" in own or (model is not None and name is None):
            if (url, api_key, ca_cert) != (None, None, None):
                raise TypeError("a model in this process has no url, api_key or ca_cert")
            self._open(Embedded(model, own, timeout, retries))
        elif own:
            raise TypeError(f"{min(own)} needs model, and no url: a server has its own")
        else:
            url = DEFAULT_URL if url is None else url
            server = Transport(url, timeout, retries, api_key=api_key, ca_cert=ca_cert)
            self._open(server if name is None else Named(server, name))

    @classmethod
    def over(cls, host: Host) -> Self:
        """Internal: a client of a host in this process."""
        (client := cls.__new__(cls))._open(host)
        return client

    def _open(self, host: Host) -> None:
        self._host, self._infer = host, host.infer
        self._turns = asyncio.Semaphore(_HANDLES_AT_ONCE)
        self._handles = WeakSet[Handle[Any]]()
        self._start: Start | None = None

    async def score(
        self,
        prompt: Prompt | Sequence[int],
        continuation: str | Sequence[int] | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Score:
        """Score one continuation after one prompt, both as text or both as ids.

        Of a chat with no continuation, the assistant's turns are scored.
        """
        of_ids = not isinstance(continuation, str | None)
        if isinstance(prompt, str) if of_ids else holds_ids(prompt):
            raise TypeError("prompt and continuation must both be text, or both be ids")
        if of_ids:
            request = {"prompt_ids": prompt, "continuation_ids": continuation, **options}
        else:
            fields = await _finished(Snapshot.of(cast(Prompt, prompt)))
            given = {} if continuation is None else {"continuation": continuation}
            request = {**fields, **given, **options}
        if unknown := {"key", *parse_either(request).extra} & request.keys():
            raise _not_options(unknown)
        return (await self.score_batch([request])).results[0]

    async def score_batch(self, requests: Iterable[Mapping[str, Any]]) -> Scores:
        """Score any number of requests, each as /score or /score/text takes it."""
        return await answer(self._infer, _listed(requests), parse_either, Scores)

    async def choose(
        self, prompt: Prompt, choices: Sequence[str], **options: Unpack[ChoiceOptions]
    ) -> Choice:
        """Pick the likeliest of the choices as the prompt's continuation."""
        return await self._choose(Snapshot.of(prompt), choices, options)

    async def choose_batch(self, requests: Iterable[Mapping[str, Any]]) -> Choices:
        """Choose for any number of requests, each as /choose takes it."""
        return await answer(self._infer, _listed(requests), ChoiceRequest.parse, Choices)

    async def perplexity(self, text: str, **options: Unpack[PerplexityOptions]) -> Perplexity:
        """Score a text of any length, in rolling windows."""
        _check_options(options, PerplexityRequest)
        return (await self.perplexity_batch([{"text": text, **options}])).results[0]

    async def perplexity_batch(self, requests: Iterable[Mapping[str, Any]]) -> Perplexities:
        """The same for any number of requests, each as /perplexity takes it."""
        parse = PerplexityRequest.parse
        return await answer(self._infer, _listed(requests), parse, Perplexities)

    async def divergence(
        self,
        prompt: Prompt,
        continuation: str | None = None,
        *,
        against: str,
        **options: Unpack[DivergenceOptions],
    ) -> Divergence:
        """Compare this model with the server's model of that name, token by token.

        A text with no continuation is compared whole, and of a chat the assistant's turns are.
        """
        _check_options(options, DivergenceRequest)
        fields = await _finished(Snapshot.of(prompt))
        if continuation is None and isinstance(fields.get("prompt"), str):
            fields = {"text": fields["prompt"]}
        request = {**fields, "continuation": continuation, **options}
        return (await self.divergence_batch([request], against=against)).results[0]

    async def divergence_batch(
        self, requests: Iterable[Mapping[str, Any]], *, against: str
    ) -> Divergences:
        """The same for any number of requests, each as /divergence takes it."""
        infer = divergence.against(self._infer, TEXT.read("against", against))
        return await answer(infer, _listed(requests), DivergenceRequest.parse, Divergences)

    async def rerank(
        self, query: str, documents: Sequence[Document], **options: Unpack[RerankOptions]
    ) -> Ranking:
        """The documents that answer the query best come first."""
        _check_options(options, RerankRequest)
        return await rank(self._infer, RerankRequest.parse({"query": query, **options}), documents)

    async def complete(self, texts: Sequence[str]) -> list[str]:
        """Each text with one more token. Unlike the other calls, this cuts a long text."""
        encoded, completions = [text.encode() for text in TEXTS.read("texts", texts)], []
        for start in range(0, len(encoded), _TEXTS_PER_CALL):
            inputs = {"texts": to_column(encoded[start : start + _TEXTS_PER_CALL], object)}
            try:
                outputs = await self._host.infer("complete", inputs, ["completions"])
            except InvalidRequestError as error:
                if error.index is None:
                    raise
                raise InvalidRequestError.about(start + error.index, error.cause) from None
            completions += [text.decode() for text in outputs["completions"].flat]
        return completions

    async def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
        """Continue the prompt."""
        _check_options(options, GenerationRequest)
        return await self._generate(Snapshot.of(prompt), options)

    async def generate_stream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> AsyncGenerator[Generation, None]:
        """As `generate`, a token at a time. Leaving early ends the server's work."""
        _check_options(options, GenerationRequest)
        request = GenerationRequest.parse({**await _finished(Snapshot.of(prompt)), **options})
        async with aclosing(generation.pieces(self._host, request)) as pieces:
            async for piece in pieces:
                yield piece

    def lazy_generate(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Handle[Generation]:
        """As `generate`, but nothing runs until the value is needed."""
        _check_options(options, GenerationRequest)
        snapshot = Snapshot.of(prompt)
        return self._handle(snapshot, partial(self._generate, snapshot, deepcopy(options)))

    def lazy_choose(
        self, prompt: Prompt, choices: Sequence[str], **options: Unpack[ChoiceOptions]
    ) -> Handle[Choice]:
        """As `choose`, but nothing runs until the value is needed."""
        _check_options(options, ChoiceRequest)
        snapshot = Snapshot.of(prompt)
        return self._handle(
            snapshot, partial(self._choose, snapshot, *deepcopy((choices, options)))
        )

    async def gather(self, *handles: Handle[Any]) -> list[Any]:
        """The values of several handles, which run at the same time."""
        return await asyncio.gather(*handles)

    async def preload(self, prompts: Iterable[Prompt], *, cache_salt: str = "") -> Stats:
        """Put prompts, and so their isolated parts, into the server's cache ahead of use."""
        snapshots = [
            Snapshot.of(prompt) for prompt in ([prompts] if isinstance(prompts, str) else prompts)
        ]
        await finish([handle for snapshot in snapshots for handle in snapshot.handles])
        rest = {"continuation": ".", "boundary": "separate", "cache_salt": cache_salt}
        scores = await self.score_batch(snapshot.fields() | rest for snapshot in snapshots)
        if too_long := [score.i for score in scores if score.over_ctx]:
            raise InvalidRequestError.about(too_long[0], "it is too long for the model")
        return scores.stats

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text of any length, after the start token that a prompt would get."""
        raw, add_start = (
            TEXT.read("text", text),
            FLAG.read("add_special_tokens", add_special_tokens),
        )
        return (await vocabulary.tokenize(self._infer, raw.encode(), add_start=add_start)).ids

    async def detokenize(self, ids: Sequence[int]) -> str:
        """The text of these ids, with the names of special tokens."""
        return await vocabulary.detokenize(self._infer, IDS.read("ids", ids))

    def detokenizer(
        self, prompt_ids: Sequence[int] = (), *, skip_special_tokens: bool = False
    ) -> AsyncDetokenizer:
        """Turns ids into text on the server, as they come."""
        return AsyncDetokenizer(self._host, prompt_ids, skip_special_tokens)

    async def close(self) -> None:
        for handle in list(self._handles):
            handle.cancel()
        await self._host.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _choose(
        self, snapshot: Snapshot, choices: Sequence[str], options: ChoiceOptions
    ) -> Choice:
        _check_options(options, ChoiceRequest)
        request = {**await _finished(snapshot), "choices": choices, **options}
        return (await self.choose_batch([request])).results[0]

    async def _generate(self, snapshot: Snapshot, options: GenerationOptions) -> Generation:
        request = GenerationRequest.parse({**await _finished(snapshot), **options})
        return await generation.whole(self._host, request)

    def _handle(self, snapshot: Snapshot, work: Callable[[], Awaitable[T]]) -> Handle[T]:
        async def in_turn() -> T:
            async with self._turns:
                return await work()

        self._handles.add(handle := Handle(snapshot.handles, in_turn, self._start))
        return handle


async def _finished(snapshot: Snapshot) -> dict[str, Any]:
    await finish(snapshot.handles)
    return snapshot.fields()


def holds_ids(prompt: object) -> bool:
    listed = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Integral)
    return bool(listed) or (hasattr(prompt, "dtype") and not isinstance(prompt, str))


def _check_options(options: Mapping[str, Any], kind: type[Request]) -> None:
    known = declared(kind).keys() - {"key", *chain(*kind.required())}
    if unknown := options.keys() - known:
        raise _not_options(unknown)


def _not_options(names: Iterable[str]) -> TypeError:
    return TypeError(f"not an option here: {', '.join(sorted(names))}")


def _listed(requests: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    if isinstance(requests, Mapping):
        raise TypeError("a batch is a list of requests")
    return list(requests)
