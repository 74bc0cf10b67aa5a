"""A real Chromium, on a phone's screen and on a wide one."""

import itertools
import json
import os
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

from logitree import Client
from tests.support import servers


@pytest.fixture(scope="session")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install chromium, or name it in $CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(params=[390, 1280], ids=["phone", "desktop"])
def page(request, browser, server):
    screen = {"viewport": {"width": request.param, "height": 700}, "has_touch": True}
    with browser.new_context(
        **screen, permissions=["clipboard-read", "clipboard-write"]
    ) as context:
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url())
        yield page
        assert not faults and {urlsplit(url).hostname for url in urls} == {"127.0.0.1"}
        assert page.title() == "logitree" and not page.locator("img").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= request.param


@pytest.fixture(scope="session")
def client(server):
    with Client(server.url()) as client:
        yield client


@pytest.fixture(scope="session")
def guarded(repository):
    with servers.embedded("--model-repository", repository, "--api-key", "right") as running:
        yield running


@pytest.fixture(scope="session")
def both(llama, gpt2):
    with servers.embedded(f"a={gpt2}", f"b={llama}") as running:
        yield running


class _Lines(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200)
        self.send_header("content-length", str(2**30))  # So that an end is a broken connection.
        self.end_headers()
        with suppress(ConnectionError):
            for count in itertools.count():
                event = json.dumps({"text_output": f" line {count}\n"})
                self.wfile.write(f"data: {event}\n\n".encode())
                if self.server.ended.wait(0.01):
                    break
        self.server.ended.set()


@pytest.fixture
def endless():
    """Streams lines until its `ended` is set, as it also is when the caller hangs up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Lines) as own:
        own.address, own.ended = f"127.0.0.1:{own.server_port}", threading.Event()
        threading.Thread(target=own.serve_forever, args=[0.01]).start()
        yield own
        own.ended.set()
        own.shutdown()
