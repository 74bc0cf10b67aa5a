"""A refusal is in our own words, with the limit or the remedy."""

import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from logitree import Client, InvalidRequestError, LogitreeError, NotFoundError, Span
from tests.support import servers
from tests.support.kserve import connect

AGAIN = "build it again with `logitree build"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 129}, "n must be an integer from 1 to 128. This limit is fixed"),
        ({"stop": ["a"] * 257}, "up to 256. This limit is fixed"),
        ({"stop": "a" * 1025}, "stop must be a string of 1 to 1024 characters"),
        ({"best_of": 2}, "best_of must be 1, or be left out"),
        ({"top_k": -1}, "top_k must be at least 0"),
        ({"max_tokens": "5"}, "max_tokens must be an integer or null, not a string"),
        ({"prompt": []}, "prompt is empty"),
    ],
)
def test_a_completion_past_a_limit(server, options, cause):
    reply = server.post("/v1/completions", json={"prompt": "Hi"} | options)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("stop", [["a"] * 257, "a" * 1025], ids=["many", "long"])
def test_a_generation_past_a_limit(server, stop):
    cause = r"1 to 1024 characters, or a list of up to 256\. This limit is fixed"
    with Client(server.url()) as client, pytest.raises(InvalidRequestError, match=cause):
        client.generate("Hi", stop=stop)


def test_what_is_not_http_gets_json(server):
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port))) as caller:
        caller.sendall(b"GET /a b HTTP/1.1\r\n\r\n")
        assert b'{"error":"this is not valid HTTP/1.1' in caller.makefile("rb").read()


def test_a_repository_of_format_1_says_to_build_again(tmp_path):
    shutil.unpack_archive(servers.ROOT / "tests/formats/v1.zip", tmp_path)
    with servers.embedded("--model-repository", tmp_path / "packed/repository") as old:
        for path, body in [
            ("/perplexity", {"requests": [{"text": "Hi"}]}),
            ("/v1/completions", {"prompt": "Hi"}),
            ("/score/text", {"requests": [{"prompt": ["Hi"], "continuation": " yes"}]}),
        ]:
            assert AGAIN in old.post(path, json=body).text
        assert AGAIN not in old.post("/v2/models/other/infer").text
        with connect(old) as stock, pytest.raises(InferenceServerException, match=AGAIN):
            stock.infer("perplexity", {"text": np.array([[b"Hi"]], object)})
        with Client(old.url("grpc")) as client:
            with pytest.raises(NotFoundError) as refusal:
                client.perplexity("Hi")
            assert str(refusal.value).count(AGAIN) == 1
            with pytest.raises(InvalidRequestError, match=AGAIN):
                client.generate([Span("Hi", isolated=True)])


@pytest.mark.triton
def test_so_does_one_on_triton_and_behind_the_gateway(tmp_path):
    shutil.unpack_archive(servers.ROOT / "tests/formats/v1.zip", tmp_path)
    with (
        servers.triton(tmp_path / "packed/repository") as old,
        servers.embedded("--upstream", old.grpc, verb="gateway") as gateway,
    ):
        assert AGAIN in gateway.post("/v1/completions", json={"prompt": "Hi"}).text
        for url in old.url(), old.url("grpc"):
            with Client(url) as client:
                with pytest.raises(LogitreeError, match=AGAIN):
                    client.perplexity("Hi")
                with pytest.raises(LogitreeError, match=AGAIN):
                    client.score([Span("Hi", isolated=True)], " yes")


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (200, "does not answer as a KServe server does"),
        (404, "does not answer as a KServe server does"),
        (413, "answered with HTTP 413: Not for you$"),
    ],
)
def test_another_servers_page_is_not_shown_raw(status, cause):
    class Page(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(status)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(b"<html>\n<h1>Not for you</h1></html>")

    with HTTPServer(("127.0.0.1", 0), Page) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        with Client(f"http://127.0.0.1:{other.server_port}") as client:
            for call in lambda: client.score([1], [2]), lambda: client.generate("Hi"):
                with pytest.raises(LogitreeError, match=cause):
                    call()
        other.shutdown()


def test_tls_against_a_port_without_it(server):
    for url in server.url("https"), server.url("grpcs"):
        with Client(url) as client, pytest.raises(LogitreeError, match="this port has no TLS"):
            client.score([1], [2])
