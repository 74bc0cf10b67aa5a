"""The choosers, which speak the API and count what it costs."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec

from logitree.blocking import Blocking, LoopThread
from logitree.core.errors import ServerError, UnavailableError, from_status
from logitree.integrations.logit_bias.narrowing import Narrowing
from logitree.integrations.logit_bias.options import Options, plain

_FORCING_BIAS = 100  # The most that OpenAI takes.


class ApiChoice(msgspec.Struct, frozen=True, kw_only=True):
    index: int
    choice: str
    calls: int
    prompt_tokens: int | None  # Over all the calls, or None if the API does not report it.
    completion_tokens: int | None
    guessed: bool  # The model wrote no valid character at some point, so the first option stood in.


class _Message(msgspec.Struct):
    content: str | None = None


class _Completion(msgspec.Struct):
    text: str | None = None
    message: _Message | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Reply(msgspec.Struct):
    choices: list[_Completion]
    usage: _Usage | None = None


class AsyncApiChooser:
    """`url` is the API's base, which mostly ends in /v1. `tokenizer` must be its model's own."""

    def __init__(
        self,
        url: str,
        model: str,
        tokenizer: Any,
        *,
        api_key: str | None = None,
        chat: bool = False,
        max_bias: int = 300,
        timeout: float | None = 120,
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"the URL must start with http:// or https://, not {url!r}")
        if max_bias < 2:
            raise ValueError(f"max_bias must be at least 2, not {max_bias}")
        self._url = url.rstrip("/") + ("/chat/completions" if chat else "/completions")
        self._model, self._tokenizer, self._chat = model, plain(tokenizer), chat
        self._max_bias, self._timeout = max_bias, timeout
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def choose(self, prompt: str, choices: Sequence[str]) -> ApiChoice:
        """The option that the model writes, greedily, when it may write nothing else."""
        import aiohttp  # It takes a while, and gRPC users never need it.

        listed = hasattr(choices, "__getitem__") and not isinstance(choices, str)
        if not (listed and len(choices) and all(choices)):
            raise ValueError("choices must be a list of texts, none of them empty")
        options = Options(self._tokenizer, "" if self._chat else prompt, choices)
        usages: list[_Usage] = []

        async def ask(so_far: str, allowed: set[int], max_tokens: int) -> str:
            body = self._body(prompt.removesuffix(options.overlap), so_far, allowed, max_tokens)
            async with session.post(self._url, json=body, allow_redirects=False) as response:
                text, usage = _read(response.status, await response.read())
            usages.append(usage)
            return text

        narrowing, timeout = Narrowing(options, ask, self._max_bias), self._timeout
        try:
            async with aiohttp.ClientSession(
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(timeout),
                proxy=_proxy(self._url),
            ) as session:
                index = await narrowing.run()
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "it did not answer in time"
            raise UnavailableError(f"cannot reach {self._url}: {cause}") from None
        return ApiChoice(
            index=index,
            choice=choices[index],
            calls=len(usages),
            prompt_tokens=_total([usage.prompt_tokens for usage in usages]),
            completion_tokens=_total([usage.completion_tokens for usage in usages]),
            guessed=narrowing.guessed,
        )

    def _body(self, prompt: str, so_far: str, allowed: set[int], max_tokens: int) -> dict[str, Any]:
        bias = {str(token): _FORCING_BIAS for token in sorted(allowed)}
        body = {
            "model": self._model,
            "max_tokens": max_tokens,
            "temperature": 0,
            "logit_bias": bias,
        }
        if not self._chat:
            return body | {"prompt": prompt + so_far}
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": so_far}]
        return body | {"messages": messages if so_far else messages[:1]}


class ApiChooser(Blocking):
    """As AsyncApiChooser, with the same arguments, but blocking."""

    def __init__(self, url: str, model: str, tokenizer: Any, **options: Any) -> None:
        self._chooser = AsyncApiChooser(url, model, tokenizer, **options)
        self._loop = LoopThread()

    def choose(self, prompt: str, choices: Sequence[str]) -> ApiChoice:
        return self._loop.wait(self._chooser.choose(prompt, choices))


def _proxy(url: str) -> str | None:
    """From the environment. aiohttp's `trust_env` would also send the logins of ~/.netrc."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    return None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)


def _read(status: int, body: bytes) -> tuple[str, _Usage]:
    shown = body[:500].decode(errors="replace")
    if status != 200:
        raise from_status(str(status), f"the API answered {status}: {shown}")
    try:
        reply = msgspec.json.decode(body.decode(errors="replace"), type=_Reply)
        first = reply.choices[0]
    except (msgspec.DecodeError, IndexError):
        raise ServerError(f"the API's reply is not a completion: {shown}") from None
    return (first.message.content if first.message else first.text) or "", reply.usage or _Usage()


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
