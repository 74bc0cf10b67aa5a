"""The generate extension's event stream, which tritonclient does not speak."""

import math
from collections.abc import AsyncGenerator
from ssl import SSLContext
from typing import Any

import aiohttp
import msgspec
import numpy as np

from logitree.core.errors import InvalidRequestError, LogitreeError, ServerError, from_status
from logitree.core.host import Tensors
from logitree.transport import causes


async def generate_stream(
    url: str, inputs: Tensors, headers: dict[str, str], tls: SSLContext | None
) -> AsyncGenerator[Tensors, None]:
    body = {name: _field(name, array.tolist()) for name, array in inputs.items()}
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
        session.post(
            url, data=msgspec.json.encode(body), headers=headers, ssl=tls or True
        ) as response,
    ):
        if response.status != 200:
            raise _refusal(url, str(response.status), await response.read())
        if response.content_type == "text/html":
            raise ServerError(f"{url} {causes.NOT_OURS}")
        unread = b""  # A whole generation is one line, and may pass aiohttp's limit for those.
        async for chunk in response.content.iter_any():
            *lines, unread = (unread + chunk).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    yield _outputs(msgspec.json.decode(line.removeprefix(b"data:")))


def _field(name: str, values: list[Any]) -> Any:
    if any(isinstance(value, float) and not math.isfinite(value) for value in values):
        raise InvalidRequestError(f"{name} must be finite")  # JSON would make it null.
    plain = [value.decode() if isinstance(value, bytes) else value for value in values]
    return plain[0] if len(plain) == 1 else plain


def _outputs(event: dict[str, Any]) -> Tensors:
    if "error" in event:
        raise ServerError(event["error"])
    return {
        name: np.array([v.encode() if isinstance(v, str) else msgspec.json.encode(v)], object)
        for name, v in event.items()
    }


def _refusal(url: str, status: str, body: bytes) -> LogitreeError:
    try:
        message = str(msgspec.json.decode(body.removeprefix(b"data:"))["error"])
    except (msgspec.DecodeError, KeyError, TypeError):
        message = causes.of_page(url, status, body.decode(errors="replace"))
    return from_status(status, causes.of_refusal(url, status, message))
