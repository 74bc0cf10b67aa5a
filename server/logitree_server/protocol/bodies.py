"""HTTP bodies in and out: the size limit, compression and JSON."""

import asyncio
import re
import sys
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeVar, cast

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from logitree.core.errors import InvalidRequestError
from logitree.core.json_errors import explain
from logitree.core.offload import offload
from logitree_server.settings import Limits

T = TypeVar("T")

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_WORTH_COMPRESSING = 1024
_REFUSED = re.compile(r"[^,]*;\s*q=0(\.0*)?\s*(,|$)")


def limits_of(request: Request) -> Limits:
    return cast(Limits, request.app.state.limits)


async def read_body(request: Request) -> bytes:
    limits, received, size, chunks = limits_of(request), list[bytes](), 0, request.stream()
    limits.check_body(int(request.headers.get("content-length", 0)))
    while True:
        try:
            async with asyncio.timeout(limits.idle_seconds):
                if (chunk := await anext(chunks, None)) is None:
                    break
        except TimeoutError:
            raise HTTPException(
                408, f"the upload stalled for {limits.idle_seconds} s (--idle-seconds)"
            ) from None
        received.append(chunk)
        limits.check_body(size := size + len(chunk))
    body = await offload(size >> 6, lambda: b"".join(received))  # Which frees the interpreter.
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in _WINDOW_BITS:
        raise InvalidRequestError("Content-Encoding must be gzip or deflate")
    return await asyncio.to_thread(_decompress, body, encoding, limits)


def decode_json(
    body: bytes,
    decoder: msgspec.json.Decoder[T],
    limits: Limits,
    rules: Mapping[str, str] | None = None,
) -> T:
    limits.check_depth(body)
    try:
        if not body.isascii():  # The decoder does not check the parts that it leaves raw.
            body.decode()
        return decoder.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body is not valid UTF-8 at byte {error.start}") from None
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"cannot read the body: {explain(body, error, rules)}") from None
    except RecursionError:
        raise InvalidRequestError("the body is nested too deeply") from None


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


async def respond(
    request: Request, body: bytes, headers: Mapping[str, str] | None = None
) -> Response:
    """JSON unless the headers say otherwise, and compressed if the caller accepts that."""
    headers = {"content-type": "application/json", **(headers or {})}
    accepted = _REFUSED.sub("", request.headers.get("accept-encoding", "")[:200].lower())
    encoding = next((name for name in _WINDOW_BITS if name in accepted), None)
    if encoding and len(body) >= _WORTH_COMPRESSING:
        headers["content-encoding"] = encoding
        body = await offload(len(body), lambda: zlib.compress(body, 1, _WINDOW_BITS[encoding]))
    return Response(body, headers=headers)


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def event_stream(events: AsyncIterator[bytes]) -> Response:
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


def post(path: str, answer: Callable[[Request, bytes], Awaitable[Response]]) -> Route:
    """Its work is cancelled if the caller hangs up, which is all that it can do after its body."""

    async def endpoint(request: Request) -> Response:
        work = asyncio.ensure_future(answer(request, await read_body(request)))
        hang_up = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        finally:
            work.cancel()
            hang_up.cancel()

    return Route(path, endpoint, methods=["POST"])


def _decompress(body: bytes, encoding: str, limits: Limits) -> bytes:
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, min(limits.body_bytes + 1, sys.maxsize))
    except zlib.error:
        raise InvalidRequestError(
            f"the body is not valid {encoding}: compress it, or leave out Content-Encoding"
        ) from None
    limits.check_body(len(plain))
    if not stream.eof or stream.unused_data:
        raise InvalidRequestError(f"the body is not one whole {encoding} stream")
    return plain
