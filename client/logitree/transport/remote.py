"""The infer interface over tritonclient, by gRPC or HTTP."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from logitree.blocking import check_process
from logitree.core.errors import (
    InvalidRequestError,
    LogitreeError,
    ServerError,
    UnavailableError,
    from_status,
)
from logitree.core.fingerprints import FINGERPRINT
from logitree.core.host import Tensors
from logitree.transport import address, causes, routing
from logitree.transport.retries import RETRIES, DeadlineError, ResetError, Retries

_Headers = dict[str, str]
_PATIENCE = 60  # Seconds until a model that has no fingerprint is asked again. It may be rebuilt.


@cache
def _first_grpc_process() -> int:
    return os.getpid()


def _check_grpc() -> None:
    """The library's threads do not survive a fork, so even a new channel would wait for ever."""
    check_process(_first_grpc_process(), "gRPC was used", "use an http:// URL, with a new client")


class Transport:
    def __init__(
        self,
        url: str,
        timeout: float | None = None,
        retries: int = RETRIES,
        *,
        api_key: str | None = None,
        ca_cert: str | Path | None = None,
    ) -> None:
        key = (os.environ.get("LOGITREE_API_KEY", "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key must be printable ASCII")
        self._always = {"authorization": f"Bearer {key}"} if key else {}
        self._ca_cert = ca_cert and str(ca_cert)
        self._retries = Retries(retries)
        self._url, self._timeout = url, timeout
        self._scheme, self._address = address.split(url, has_key=bool(key))
        self._tls = address.trusting(ca_cert, self._scheme) if ca_cert else None
        self._is_grpc, self._secure = self._scheme.startswith("grpc"), self._scheme.endswith("s")
        # Each takes a while to import, so load only the one in use.
        self._api = import_module(f"tritonclient.{'grpc' if self._is_grpc else 'http'}.aio")
        self._lacking_until: dict[str, float] = {}  # By model.
        self._connection: Any = None
        self._streams: Any = None  # A gRPC channel, since tritonclient lends none.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._network_errors: tuple[type[Exception], ...] = (OSError,)
        if not self._is_grpc:
            self._network_errors += (import_module("aiohttp").ClientError,)
            # tritonclient unpacks at most 32 MiB, and packing floats takes longer than it saves.
            self._always["accept-encoding"] = "identity"

    async def infer(
        self, model: str, inputs: Tensors, outputs: Sequence[str], **sequence: int
    ) -> Tensors:
        """Without the fingerprint if the server refuses it. Its metadata would not do: a proxy may
        pass on only inference, and the next call may reach another replica."""
        others = [name for name in outputs if name != FINGERPRINT]
        if time.monotonic() >= self._lacking_until.get(model, 0):
            try:
                return await self._infer(model, inputs, outputs, sequence)
            except InvalidRequestError as error:
                if f"output '{FINGERPRINT}'" not in str(error):  # As both hosts word it.
                    raise
            self._lacking_until[model] = time.monotonic() + _PATIENCE
        return await self._infer(model, inputs, others, sequence)

    async def _infer(
        self, model: str, inputs: Tensors, outputs: Sequence[str], sequence: dict[str, int]
    ) -> Tensors:
        wanted = [self._api.InferRequestedOutput(name) for name in outputs]
        options, failures = {"outputs": wanted, **sequence}, 0
        while True:
            options["headers"] = self._headers(inputs, failures, sequence.get("sequence_id"))
            try:
                with self._translating_errors():
                    async with asyncio.timeout(self._timeout):
                        reply = await self._connect().infer(model, self._tensors(inputs), **options)
                self._retries.reached = True
                return {name: reply.as_numpy(name) for name in outputs}
            except LogitreeError as error:
                if sequence:
                    raise
                await self._retries.pause_or_raise(error, failures := failures + 1)

    async def stream(self, model: str, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        """`timeout` is for each response. Once one has come, a failure is final."""
        source = self._grpc_stream if self._is_grpc else self._event_stream
        failures, begun = 0, False
        while True:
            headers = self._headers(inputs, failures)
            try:
                with self._translating_errors():
                    async with aclosing(source(model, inputs, headers)) as responses:
                        while outputs := await asyncio.wait_for(
                            anext(responses, None), self._timeout
                        ):
                            begun = self._retries.reached = True
                            yield outputs
                return
            except LogitreeError as error:
                if begun:
                    raise
                await self._retries.pause_or_raise(error, failures := failures + 1)

    async def _grpc_stream(
        self, model: str, inputs: Tensors, headers: _Headers
    ) -> AsyncGenerator[Tensors, None]:
        from logitree.transport.grpc_stream import infer_stream, open_channel

        self._connect()
        self._streams = self._streams or open_channel(self._address, self._secure, self._ca_cert)
        try:
            async with aclosing(infer_stream(self._streams, model, inputs, headers)) as stream:
                async for outputs in stream:
                    yield outputs
        except import_module("grpc").RpcError as error:
            raise self._failure(str(error.code()), error.details()) from None

    def _event_stream(
        self, model: str, inputs: Tensors, headers: _Headers
    ) -> AsyncGenerator[Tensors, None]:
        from logitree.transport.events import generate_stream

        url = f"{self._scheme}://{self._address}/v2/models/{model}/generate_stream"
        return generate_stream(url, inputs, headers, self._tls)

    def _headers(self, inputs: Tensors, failures: int, sequence_id: int | None = None) -> _Headers:
        """A sequence must stay on its replica, and a call that has failed may go to any."""
        key = sequence_id or (None if failures else routing.prefix_key(inputs))
        return self._always | ({routing.HEADER: str(key)} if key else {})

    def _tensors(self, inputs: Tensors) -> list[Any]:
        tensors = []
        for name, array in inputs.items():
            tensors.append(self._api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            tensors[-1].set_data_from_numpy(array)
        return tensors

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            raise self._failure(str(error.status()), str(error.message())) from None
        except TimeoutError:
            raise DeadlineError(
                f"{self._url} did not answer in time (timeout={self._timeout})"
            ) from None
        except self._network_errors as error:
            raise self._unreachable(str(error)) from None
        except ValueError as error:
            if type(error).__name__ != "JSONDecodeError":  # Of a page that came with status 200.
                raise
            raise ServerError(f"{self._url} {causes.NOT_OURS}") from None

    def _failure(self, status: str, message: str) -> LogitreeError:
        if causes.RESET.match(message):
            return ResetError(f"{self._url} {causes.REFUSED_EARLY}")
        if causes.CUT_OFF.match(message):
            status, self._retries.reached = "UNAVAILABLE", True
        status = status.removeprefix("StatusCode.")
        error = from_status(status, causes.of_refusal(self._url, status, message))
        return self._unreachable(str(error)) if isinstance(error, UnavailableError) else error

    async def close(self) -> None:
        opened, self._connection, self._streams = (self._connection, self._streams), None, None
        for connection in filter(None, opened):
            await connection.close()

    def _connect(self) -> Any:
        """A connection belongs to one event loop, so it is made on first use in each."""
        if self._is_grpc:
            _check_grpc()
        if not self._connection or self._loop is not asyncio.get_running_loop():
            # tritonclient's HTTP default would give up on any call that takes over a minute.
            http = {"ssl_context": self._tls, "conn_timeout": None}
            options = {"root_certificates": self._ca_cert} if self._is_grpc else http
            self._connection = self._api.InferenceServerClient(
                self._address, ssl=self._secure, **options
            )
            self._loop, self._streams = asyncio.get_running_loop(), None
        return self._connection

    def _unreachable(self, detail: str) -> UnavailableError:
        return UnavailableError(f"cannot reach {self._url}: {causes.of_silence(detail)}")
