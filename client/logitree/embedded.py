"""A model in the client's own process. Only this file imports the server, and only for that."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from logitree.blocking import check_process
from logitree.core.errors import LogitreeError, UnavailableError, with_remedy
from logitree.core.fields import plain
from logitree.core.host import Host, Tensors
from logitree.core.routes.rerank import Method
from logitree.transport.retries import DeadlineError, Retries

Location = str | os.PathLike[str]


class ModelOptions(TypedDict, total=False):
    """As the flags of `logitree serve`."""

    precision: Literal["float32", "bfloat16", "float16", "int16"]
    device: str
    weights: Location
    base: Location
    chat_template: Location
    context: Annotated[int, Meta(ge=1)]
    cache_mb: Annotated[int, Meta(ge=0)]
    threads: Annotated[int, Meta(ge=0)]
    text_processes: Annotated[int, Meta(ge=0)]
    max_queued_tokens: Annotated[int, Meta(ge=1)]
    model_repository: Location
    rerank_method: Method
    rerank_template: str
    rerank_instruction: str
    rerank_yes_label: str
    rerank_no_label: str


class LoadError(LogitreeError):
    """The model cannot be fetched, built or loaded in this process."""


def checked(options: Mapping[str, object]) -> dict[str, Any]:
    """Less those that are None."""
    kinds = get_type_hints(ModelOptions, include_extras=True)
    if unknown := options.keys() - kinds.keys():
        raise TypeError(f"{min(unknown)} is not an option: a model's are {', '.join(kinds)}")
    return {name: _read(name, x, kinds[name]) for name, x in options.items() if x is not None}


def _read(name: str, value: object, kind: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else plain(name, value)
    try:
        return msgspec.convert(value, str if kind == Location else kind)
    except msgspec.ValidationError as error:
        rule = f"use one of {', '.join(get_args(kind))}" if get_origin(kind) is Literal else error
        raise ValueError(f"{name} cannot be {value!r}: {rule}") from None


class Embedded:
    """Its threads end, and its memory is freed, when it is closed or dropped."""

    def __init__(
        self,
        model: Location | Mapping[str, Location] | None,
        options: dict[str, Any],
        timeout: float | None,
        retries: int,
    ) -> None:
        from logitree_nodes import ModelError
        from logitree_server.host import launch
        from logitree_server.host.in_process import InProcess

        self._timeout, self._retries, self._process = timeout, Retries(retries), os.getpid()
        name = (
            {own: _read("model", x, Location) for own, x in model.items()}
            if isinstance(model, Mapping)
            else None
            if model is None
            else _read("model", model, Location)
        )
        folder = options.get("model_repository")
        try:
            repository = launch.load(options, name, None if folder is None else Path(folder))
        except ModelError as error:
            raise LoadError(str(error)) from None
        self._host: Host | None = InProcess(repository)
        self._close = weakref.finalize(self, repository.close)

    async def infer(
        self, model: str, inputs: Tensors, outputs: Sequence[str], **sequence: int
    ) -> Tensors:
        failures = 0
        while True:
            try:
                async with self._waiting():
                    return await self._open().infer(model, inputs, outputs, **sequence)
            except LogitreeError as error:
                if sequence:
                    raise
                await self._retries.pause_or_raise(error, failures := failures + 1)

    async def stream(self, model: str, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        async with aclosing(self._open().stream(model, inputs)) as responses:
            while True:
                async with self._waiting():
                    if (outputs := await anext(responses, None)) is None:
                        return
                yield outputs

    async def close(self) -> None:
        self._host = None
        self._close()

    def _open(self) -> Host:
        check_process(self._process)
        if not self._host:
            raise RuntimeError("the client is closed")
        return self._host

    @asynccontextmanager
    async def _waiting(self) -> AsyncIterator[None]:
        """Fails as a call to a server does."""
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except TimeoutError:
            raise DeadlineError(
                f"the model did not answer in time (timeout={self._timeout})"
            ) from None
        except asyncio.CancelledError:
            if self._host or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            raise UnavailableError("the client was closed during the call") from None
        except LogitreeError as error:
            if (message := with_remedy(str(error))) == str(error):
                raise
            raise type(error)(message) from None
