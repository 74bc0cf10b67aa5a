"""The client for blocking callers."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from logitree.async_client import AsyncClient, holds_ids
from logitree.blocking import Blocking, LoopThread
from logitree.core.generation import Generation, GenerationOptions
from logitree.core.ranking import Document, Ranking, RerankOptions
from logitree.core.results import Stats
from logitree.core.routes.choose import Choice, ChoiceOptions, Choices
from logitree.core.routes.divergence import Divergence, DivergenceOptions, Divergences
from logitree.core.routes.perplexity import Perplexities, Perplexity, PerplexityOptions
from logitree.core.routes.score import Score, ScoreOptions, Scores
from logitree.detokenization import Detokenizer
from logitree.embedded import Location, ModelOptions
from logitree.lazy.handles import Handle, results
from logitree.lazy.prompts import Prompt, Snapshot
from logitree.transport.retries import RETRIES


class Client(Blocking):
    """As AsyncClient, but blocking. Threads may share one, and it works inside a notebook."""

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
        self._client = AsyncClient(
            url,
            model=model,
            timeout=timeout,
            retries=retries,
            api_key=api_key,
            ca_cert=ca_cert,
            **options,
        )
        self._loop = LoopThread(self._client._host.close)
        self._client._start = self._loop.start

    def score(
        self,
        prompt: Prompt | Sequence[int],
        continuation: str | Sequence[int] | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Score:
        """Score one continuation after one prompt, both as text or both as ids.

        Of a chat with no continuation, the assistant's turns are scored.
        """
        return self._loop.wait(
            self._client.score(_here(prompt, continuation), continuation, **options)
        )

    def score_batch(self, requests: Iterable[Mapping[str, Any]]) -> Scores:
        """Score any number of requests, each as /score or /score/text takes it."""
        return self._loop.wait(self._client.score_batch(requests))

    def choose(
        self, prompt: Prompt, choices: Sequence[str], **options: Unpack[ChoiceOptions]
    ) -> Choice:
        """Pick the likeliest of the choices as the prompt's continuation."""
        return self._loop.wait(self._client.choose(_here(prompt), choices, **options))

    def choose_batch(self, requests: Iterable[Mapping[str, Any]]) -> Choices:
        """Choose for any number of requests, each as /choose takes it."""
        return self._loop.wait(self._client.choose_batch(requests))

    def perplexity(self, text: str, **options: Unpack[PerplexityOptions]) -> Perplexity:
        """Score a text of any length, in rolling windows."""
        return self._loop.wait(self._client.perplexity(text, **options))

    def perplexity_batch(self, requests: Iterable[Mapping[str, Any]]) -> Perplexities:
        """The same for any number of requests, each as /perplexity takes it."""
        return self._loop.wait(self._client.perplexity_batch(requests))

    def divergence(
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
        work = self._client.divergence(_here(prompt), continuation, against=against, **options)
        return self._loop.wait(work)

    def divergence_batch(
        self, requests: Iterable[Mapping[str, Any]], *, against: str
    ) -> Divergences:
        """The same for any number of requests, each as /divergence takes it."""
        return self._loop.wait(self._client.divergence_batch(requests, against=against))

    def rerank(
        self, query: str, documents: Sequence[Document], **options: Unpack[RerankOptions]
    ) -> Ranking:
        """The documents that answer the query best come first."""
        return self._loop.wait(self._client.rerank(query, documents, **options))

    def complete(self, texts: Sequence[str]) -> list[str]:
        """Each text with one more token. Unlike the other calls, this cuts a long text."""
        return self._loop.wait(self._client.complete(texts))

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
        """Continue the prompt."""
        return self._loop.wait(self._client.generate(_here(prompt), **options))

    def generate_stream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Generator[Generation, None, None]:
        """As `generate`, a token at a time. Leaving early ends the server's work."""
        return self._loop.iterate(self._client.generate_stream(_here(prompt), **options))

    def lazy_generate(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> Handle[Generation]:
        """As `generate`, but nothing runs until the value is needed."""
        return self._client.lazy_generate(prompt, **options)

    def lazy_choose(
        self, prompt: Prompt, choices: Sequence[str], **options: Unpack[ChoiceOptions]
    ) -> Handle[Choice]:
        """As `choose`, but nothing runs until the value is needed."""
        return self._client.lazy_choose(prompt, choices, **options)

    def gather(self, *handles: Handle[Any]) -> list[Any]:
        """The values of several handles, which run at the same time."""
        return results(handles)

    def preload(self, prompts: Iterable[Prompt], *, cache_salt: str = "") -> Stats:
        """Put prompts, and so their isolated parts, into the server's cache ahead of use."""
        prompts = [prompts] if isinstance(prompts, str) else list(map(_here, prompts))
        return self._loop.wait(self._client.preload(prompts, cache_salt=cache_salt))

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text of any length, after the start token that a prompt would get."""
        return self._loop.wait(self._client.tokenize(text, add_special_tokens=add_special_tokens))

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of these ids, with the names of special tokens."""
        return self._loop.wait(self._client.detokenize(ids))

    def detokenizer(
        self, prompt_ids: Sequence[int] = (), *, skip_special_tokens: bool = False
    ) -> Detokenizer:
        """Turns ids into text on the server, as they come."""
        inner = self._client.detokenizer(prompt_ids, skip_special_tokens=skip_special_tokens)
        return Detokenizer(inner, self._loop)


def _here(prompt: Any, continuation: object = "") -> Any:
    """Calls `parts()` on the caller's thread, where it may wait for the client."""
    is_text = isinstance(continuation, str | None) and not holds_ids(prompt)
    return Snapshot(prompt) if is_text else prompt
