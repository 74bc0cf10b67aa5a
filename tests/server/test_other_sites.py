"""No web page can drive a server that has no key."""

import pytest

from tests.support import servers

UNLOAD, FOREIGN = "/v2/repository/models/complete/unload", "https://elsewhere.example"
BODY = {"requests": []}


@pytest.fixture(scope="module")
def served(repository):
    allowed = "--allow-origin=HTTPS://App.example:443/", "--allow-host=Scores.example"
    flags = "--model-repository", repository, "--model-control=explicit"
    with servers.embedded(*flags, *allowed) as running:
        yield running


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"origin": FOREIGN}, "--allow-origin"),
        ({"origin": "null"}, "--allow-origin"),
        ({"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"}, "--allow-origin"),
        ({"origin": "https://app.example.elsewhere.example"}, "--allow-origin"),
        ({"host": "elsewhere.example:8000"}, "--allow-host"),
        ({"host": "127.0.0.1.example", "origin": "http://127.0.0.1.example"}, "--allow-host"),
        ({"host": "localhost.example", "sec-fetch-site": "same-origin"}, "--allow-host"),
    ],
)
def test_another_site_is_refused(server, headers, flag):
    for reply in (
        server.post("/score", json=BODY, headers=headers),
        server.get("/", headers=headers),
    ):
        assert reply.status_code == 403 and flag in reply.json()["error"]
    assert server.get("/v2/health/ready", headers=headers).status_code == 200


def test_it_unloads_nothing(served):
    assert served.post(UNLOAD, headers={"origin": FOREIGN}).status_code == 403
    assert served.get("/v2/models/complete/ready").status_code == 200


def test_its_own_page_and_those_that_are_named(served):
    for headers in (
        {"origin": served.url()},
        {"host": "localhost:9", "origin": "http://localhost:9"},
        {"host": "[::1]:9"},
        {"host": "scores.example", "origin": "https://scores.example"},
        {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"},
        {"origin": "https://app.example"},
    ):
        assert (reply := served.post("/score", json=BODY, headers=headers)).status_code == 200
    assert reply.headers["access-control-allow-origin"] == "https://app.example"


def test_a_key_is_guard_enough(repository):
    with servers.embedded("--model-repository", repository, "--api-key=k") as server:
        headers = {"host": "elsewhere.example", "origin": FOREIGN}
        assert server.post("/score", json=BODY, headers=headers).status_code == 401
        headers["authorization"] = "Bearer k"
        assert server.post("/score", json=BODY, headers=headers).status_code == 200
