"""logitree as a model of lm-evaluation-harness. Importing this registers it as `logitree`."""

import asyncio
import hashlib
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence, Sized
from concurrent.futures import Future
from itertools import chain
from typing import Any, ClassVar, Self, TypeVar

import lm_eval.models  # noqa: F401  The harness lists its own models only while it knows none.
import numpy as np
from jinja2 import TemplateError
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string
from numpy.typing import ArrayLike, NDArray
from tqdm import tqdm

from logitree.async_client import DEFAULT_URL, AsyncClient
from logitree.blocking import LoopThread
from logitree.core import vocabulary
from logitree.core.call import read_stats, to_tensors
from logitree.core.errors import InvalidRequestError
from logitree.core.fields import declared
from logitree.core.fingerprints import of_one_model
from logitree.core.generation import GenerationOptions, Token
from logitree.core.host import Host
from logitree.core.named import Named
from logitree.core.results import Stats
from logitree.core.routes.score import IdsRequest
from logitree.integrations.harness_arguments import (
    OF_THE_HARNESS,
    USUAL_FOR_GENERATION,
    USUAL_FOR_MODEL,
    Arguments,
    less_the_usual,
)
from logitree.lazy.prompts import Span
from logitree.transport.remote import Transport

T = TypeVar("T")
R = TypeVar("R")
P = TypeVar("P", bound=tuple[Sized, Sized])
_Pair = tuple[str, str]
_Ids = tuple[NDArray[np.int64], NDArray[np.int64]]

_log = logging.getLogger(__name__)

_SIZE_OF_CALL = 1 << 20  # In characters, or in ids.
_ROWS_PER_CALL, _CALLS_AT_ONCE, _GENERATIONS_AT_ONCE = 512, 3, 64


@register_model("logitree")
class LogitreeLM(TemplateLM):  # type: ignore[misc]
    """Gives the results of the harness's `hf`, but scores a token that spans the join."""

    load: ClassVar[Callable[..., Host] | None] = None
    """Runs a model in this process. The client has no such code, so `logitree eval` lends it."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        max_new_tokens: int | None = None,
        add_bos_token: bool | None = None,
        chat_template_args: Arguments | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        batch_size: object = None,  # The server makes its own batches.
        max_batch_size: object = None,
        **model: Any,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, such as </think>")
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._variables, self._think_end = (chat_template_args or {}) | thinking, think_end_token
        name = model.pop("model", None)  # As the harness's API models call it.
        dtype = str(model.pop("dtype", "auto")).removeprefix("torch.")
        if "pretrained" in model:
            if not LogitreeLM.load:
                raise ValueError("pretrained needs `logitree eval`: or serve it, and pass url")
            model |= {} if dtype == "auto" else {"precision": dtype}
            if (revision := model.pop("revision", "main")) != "main":
                model["pretrained"] = f"{model['pretrained']}@{revision}"
            if lora := model.pop("peft", None):  # As the harness's `hf` names the two.
                model |= {"pretrained": lora, "base": model["pretrained"]}
        model = less_the_usual(model, USUAL_FOR_MODEL | USUAL_FOR_GENERATION)
        if model and "pretrained" not in model:
            raise ValueError(f"{min(model)} is not a model argument with url: leave it out")
        if model and name is not None:
            raise ValueError("model names one of a server's: leave it out with pretrained")
        host = LogitreeLM.load(**model) if model and LogitreeLM.load else Transport(url)
        self._host = host if name is None else Named(host, str(name))
        self._client, self._loop = AsyncClient.over(self._host), LoopThread(self._host.close)
        self._info = self._loop.wait(vocabulary.model_info(self._host.infer))
        self.max_length = min(max_length or self._info.context, self._info.context)
        self.max_gen_toks, self._add_bos = max_new_tokens or max_gen_toks, add_bos_token
        if dtype not in ("auto", self._info.precision):
            raise ValueError(f"dtype is {dtype}, but the server has {self._info.precision}")
        if add_bos_token and self._info.bos_id is None:
            raise ValueError("add_bos_token is set, but this model has no BOS token")

    @classmethod
    def create_from_arg_obj(cls, arg_dict: Arguments, additional_config: Any = None) -> Self:
        """The harness's own `--device` is cuda:0 by default, whether or not there is one."""
        device = (additional_config or {}).get("device")
        is_chosen = "pretrained" in arg_dict and device not in (None, "cuda:0")
        return cls(**({"device": device} | arg_dict if is_chosen else arg_dict))

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def eot_token_id(self) -> int | None:
        return self._info.eos_id

    @property
    def prefix_token_id(self) -> int | None:
        return self._info.eos_id if self._info.bos_id is None else self._info.bos_id

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of prompts, so it covers all that goes into one."""
        parts = self._info.chat_template, self._info.special_tokens, self._variables
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ValueError("logitree applies the default chat template: leave out its name")
        if chat_template and not self._info.chat_template:
            raise ValueError("this model has no chat template: leave out --apply_chat_template")
        return self._info.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The harness needs the text, which no node gives, so `hf`'s own renderer makes it."""
        from transformers.utils.chat_template_utils import render_jinja_template  # Slow to import.

        try:
            [text], _ = render_jinja_template(
                [chat_history],
                chat_template=self.chat_template(True),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._info.special_tokens | self._variables,
            )
        except TemplateError as error:
            if (others := [x for x in chat_history if x["role"] != "system"]) == chat_history:
                raise ValueError(f"the chat template refuses these messages: {error}") from None
            _log.warning("Leaving out the system message, as hf does: %s", error)
            return self.apply_chat_template(others, add_generation_prompt)
        return str(text)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        add_bos = False if add_special_tokens is False else self._add_bos
        return self._loop.wait(self._ids(string, add_bos))

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._variables.get("enable_thinking"):
            raise ValueError("enable_thinking is for generative tasks: leave it out to score")
        pairs = [_moving_spaces(*request.args) for request in requests]
        distinct = [pair for pair in dict.fromkeys(pairs) if pair[1]]
        split = self._each(self._split, distinct, "Tokenizing inputs", disable_tqdm)
        ids = dict(zip(distinct, split, strict=True))
        rows = [(r.args, *ids.get(pair, ([], []))) for r, pair in zip(requests, pairs, strict=True)]
        return self._loglikelihood_tokens(rows, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, ArrayLike, ArrayLike]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        answers = [(0.0, True)] * len(requests)  # Of an empty continuation.
        rows = {at: self._fitted(*ids) for at, (_, *ids) in enumerate(requests) if np.size(ids[1])}
        order = sorted(rows, key=lambda at: rows[at][0].tobytes())  # So prefixes meet in one call.
        found = self._each(self._score, [rows[at] for at in order], "loglikelihood", disable_tqdm)
        for at, answer in zip(order, found, strict=True):
            answers[at] = answer
            if requests[at][0] is not None:
                self.cache_hook.add_partial("loglikelihood", requests[at][0], answer)
        return answers

    def _each(
        self,
        call: Callable[[Sequence[P]], Coroutine[Any, Any, list[R]]],
        items: Sequence[P],
        name: str,
        quiet: bool,
    ) -> Iterator[R]:
        """The answers in order, with the next calls under way so that the device never waits."""
        running, batches = deque[Future[list[R]]](), _batches(items, _ROWS_PER_CALL, name, quiet)
        try:
            for batch in chain.from_iterable(map(_halved, batches)):
                running.append(self._loop.start(call(batch)))
                if len(running) == _CALLS_AT_ONCE:
                    yield from running[0].result()
                    running.popleft()
            for future in running:
                yield from future.result()
        finally:
            for future in running:
                future.cancel()

    async def _score(self, pairs: Sequence[_Ids]) -> list[tuple[float, bool]]:
        inputs = {"top_k": np.ones((len(pairs), 1), np.int64)}
        for side, rows in zip(("prompt", "continuation"), zip(*pairs, strict=True), strict=True):
            inputs |= to_tensors(declared(IdsRequest)[f"{side}_ids"], rows)
        names = ["sum", "top_ids", *Stats.__struct_fields__]
        outputs = await self._host.infer("score_ids", inputs, names)
        self._check_model(read_stats(outputs))
        best = outputs["top_ids"][:, :, 0]  # Not `argmax`, which leaves out a few special ids.
        right = (best == inputs["continuation_ids"]).cumprod(axis=1).sum(axis=1)
        greedy = right >= inputs["continuation_lengths"][:, 0]
        return list(zip(outputs["sum"][:, 0].tolist(), greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in tqdm(requests, "loglikelihood_rolling", disable=disable_tqdm):
            ids = self.tok_encode(text) if (text := request.args[0]) else []
            start = self.prefix_token_id
            cut = map(
                make_disjoint_window, get_rolling_token_windows(ids, start, self.max_length, 1)
            )
            scores = self._loglikelihood_tokens([(None, a, b) for a, b in cut], disable_tqdm=True)
            totals.append(sum(total for total, _ in scores))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        async def generate(batch: Sequence[Any]) -> list[str]:
            return await asyncio.gather(*(self._generate(*request.args) for request in batch))

        texts = []
        for batch in _batches(requests, _GENERATIONS_AT_ONCE, "generate_until", disable_tqdm):
            texts += self._loop.wait(generate(batch))
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts

    async def _generate(self, prompt: str, settings: dict[str, Any]) -> str:
        options = dict(normalize_gen_kwargs(settings, self.max_gen_toks))
        options = less_the_usual(options, USUAL_FOR_GENERATION)
        if options.get("top_k") == -1:  # vLLM's word for all.
            del options["top_k"]
        if unknown := options.keys() - {*GenerationOptions.__annotations__, *OF_THE_HARNESS}:
            raise ValueError(f"logitree cannot honour the generation argument {min(unknown)}")
        most, stops = options.pop("max_gen_toks"), options.pop("until")
        temperature = options.pop("temperature", 1.0)
        if most >= self.max_length:
            raise ValueError(
                f"max_gen_toks is {most}, and the model takes {self.max_length} in all"
            )
        ids = await self._ids(prompt, self._add_bos if prompt else None)
        generation = await self._client.generate(
            Span(ids=ids[most - self.max_length :]),
            add_bos=False,
            max_tokens=most,
            stop=[stop for stop in stops if stop],
            temperature=temperature if options.pop("do_sample", False) else 0,
            **options,
        )
        self._check_model(generation.stats or Stats())
        return _answer(generation.tokens, self._think_end)

    def _check_model(self, stats: Stats) -> None:
        if stats.model_fingerprint:
            of_one_model([Stats(model_fingerprint=self._info.fingerprint), stats])

    async def _split(self, pairs: Sequence[_Pair]) -> list[_Ids]:
        try:
            return await vocabulary.split_pairs(self._host.infer, pairs, add_bos=self._add_bos)
        except InvalidRequestError as error:
            if error.index is None:
                raise
            context, continuation = pairs[error.index]
            shown = f"{continuation[:80]!r} after {context[-80:]!r}"
            raise InvalidRequestError(f"cannot score {shown}: {error.cause}") from None

    async def _ids(self, text: str, add_bos: bool | None) -> list[int]:
        automatic = add_bos is None
        found = await vocabulary.tokenize(self._host.infer, text.encode(), add_start=automatic)
        start = [self._info.bos_id] if add_bos and self._info.bos_id is not None else []
        return found.ids if found.ids[:1] == start else start + found.ids

    def _fitted(self, *ids: ArrayLike) -> _Ids:
        prompt, continuation = (np.asarray(x, np.int64) for x in ids)
        if (room := self.max_length + 1 - len(continuation)) < 1:
            raise ValueError(f"a continuation has {len(continuation)} tokens, which do not fit")
        if len(prompt) > room:
            _log.warning("Cutting a prompt of %d tokens to its last %d", len(prompt), room)
        return prompt[-room:], continuation


def _answer(tokens: list[Token], think_end: str | int | None) -> str:
    """As `hf` gives it: without special tokens, and after any thoughts. Digits are an id."""
    is_id = str(think_end).isdigit()
    ends = [at + 1 for at, token in enumerate(tokens) if is_id and str(token.id) == str(think_end)]
    text = "".join(token.text for token in tokens[max(ends, default=0) :] if not token.special)
    if think_end is None:
        return text
    return (text if is_id else text.rpartition(str(think_end))[2]).lstrip()


def _moving_spaces(context: str, continuation: str) -> _Pair:
    """The harness scores the white space that ends a context."""
    return context.rstrip(), context[len(context.rstrip()) :] + continuation


def _batches(items: Sequence[T], size: int, name: str, quiet: bool) -> Iterator[Sequence[T]]:
    with tqdm(desc=name, total=len(items), disable=quiet) as progress:
        for start in range(0, len(items), size):
            yield (batch := items[start : start + size])
            progress.update(len(batch))


def _halved(pairs: Sequence[P]) -> list[Sequence[P]]:
    """Until each part, once padded, fits in a call."""
    width, half = sum(max(map(len, side)) for side in zip(*pairs, strict=True)), len(pairs) // 2
    if not half or len(pairs) * width <= _SIZE_OF_CALL:
        return [pairs]
    return _halved(pairs[:half]) + _halved(pairs[half:])
