"""The generate extension's event stream, which tritonclient does not speak."""

import math
from collections.abc import AsyncGenerator
from ssl import SSLContext
from typing import Any

import aiohttp
import msgspec
import numpy as np

from logitree.core.errors import InvalidRequestError, ServerError, from_status
from logitree.core.host import Tensors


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
            raise from_status(str(response.status), _cause(await response.read()))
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


def _cause(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body.removeprefix(b"data:"))["error"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return body[:200].decode(errors="replace")
