"""A fork copies no threads, so what needs them must say so, and never wait."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, os, signal, sys
from logitree import AsyncClient, Client

where = {"url": sys.argv[1]} if "://" in sys.argv[1] else {"model": sys.argv[1]}
client = Client(**where, timeout=5)
expected = client.score("Hi", " yes")
if not os.fork():
    signal.alarm(10)
    for make in lambda: client, lambda: Client(**where, timeout=5):
        try:
            print(make().score("Hi", " yes") == expected, flush=True)
        except RuntimeError as error:
            print("forked" in str(error) and "refused", flush=True)
    client.close()
    os._exit(0)
print(os.wait()[1], client.score("Hi", " yes") == expected)
"""


@pytest.mark.parametrize(
    ("kind", "new"), [("http", "True"), ("grpc", "refused"), ("model", "True")]
)
def test_a_client_works_or_says_so_at_once(server, llama, kind, new):
    where = llama if kind == "model" else server.url(kind)
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, where], text=True)
    assert printed.split() == ["refused", new, "0", "True"]
