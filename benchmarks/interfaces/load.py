"""Sends bodies that are made ahead, over open connections, so that the client is not the limit."""

import asyncio
import re
from collections.abc import Iterator, Sequence

import grpc
import uvloop

from tests.support import servers

GRPC = "/inference.GRPCInferenceService/ModelInfer"
_LENGTH = re.compile(rb"content-length: (\d+)")
_CHANNEL = ("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)


def send(server: servers.Server, path: str, bodies: Sequence[bytes], callers: int) -> list[bytes]:
    """The replies, in any order. Each caller sends its next body once it has a reply."""
    left, replies = iter(bodies), list[bytes]()

    async def over_http() -> None:
        await asyncio.gather(*(_post(server.http, path, left, replies) for _ in range(callers)))

    async def over_grpc() -> None:
        async def caller() -> None:
            replies.extend([await infer(body) for body in left])

        async with grpc.aio.insecure_channel(server.grpc, _CHANNEL) as channel:
            infer = channel.unary_unary(GRPC)
            await asyncio.gather(*(caller() for _ in range(callers)))

    uvloop.run(over_grpc() if path == GRPC else over_http())
    return replies


async def _post(address: str, path: str, bodies: Iterator[bytes], replies: list[bytes]) -> None:
    reader, writer = await asyncio.open_connection(*address.rsplit(":", 1))
    start = f"POST {path} HTTP/1.1\r\nhost: {address}\r\ncontent-length: ".encode()
    for body in bodies:
        writer.write(b"%b%d\r\n\r\n%b" % (start, len(body), body))
        head = await reader.readuntil(b"\r\n\r\n")
        replies.append(await reader.readexactly(int(_LENGTH.search(head)[1])))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(replies[-1][:300])
    writer.close()
