"""The API key, and calls that fail."""

import itertools
import json
import os
import subprocess

import pytest
from playwright.sync_api import expect

from tests.browser.steps import PANELS, copied, send_calls, submit

pytestmark = pytest.mark.browser


def enter(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("#key-status")).not_to_be_empty()


def test_a_wrong_key_and_a_right_one_are_told_apart(page, guarded):
    page.goto(guarded.url())
    section, status = submit(page, "score", "Hi"), page.locator("#key-status")
    expect(section.locator(".failed")).to_contain_text("Enter the API key")
    expect(status).to_be_empty()
    for key, verdict in ("wrong", "wrong"), ("ключ", "wrong"), ("right", "right"):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(status).to_have_text(f"That API key is {verdict}.")
    expect(page.locator(".failed")).to_have_count(0)
    expect(submit(page, "score", "Hi").locator("#tokens")).to_have_text("Hi")


def test_a_key_is_no_longer_called_right_once_it_is_refused(page, guarded):
    page.goto(guarded.url())
    enter(page, "right")
    refusal = guarded.get("/v1/models", headers={"authorization": "Bearer another"})
    page.route("**/*", lambda route: route.fulfill(status=refusal.status_code, json=refusal.json()))
    expect(submit(page, "choose", "Hi").locator(".failed")).to_contain_text("key is wrong")
    expect(page.locator("#key-status")).to_have_text("That API key is wrong.")
    page.get_by_label("API key").fill("anoth")
    expect(page.locator("#key-status")).to_be_empty()


def test_a_key_that_no_header_can_carry_is_wrong_in_a_section_too(page, guarded):
    page.goto(guarded.url())
    enter(page, "ключ")
    expect(submit(page, "score", "Hi").locator(".failed")).to_contain_text("key is wrong")


def test_a_command_says_that_it_needs_the_key(page, guarded):
    section = page.locator("section:has(#choose)")
    note = section.get_by_text("needs the API key")
    assert "LOGITREE_API_KEY" not in copied(section)
    expect(note).to_be_hidden()

    page.goto(guarded.url())
    enter(page, "right")
    command = copied(section)
    expect(note).to_contain_text("$LOGITREE_API_KEY")
    expect(note).to_be_in_viewport(ratio=1)
    environment = os.environ | {"LOGITREE_API_KEY": "right"}
    assert json.loads(subprocess.check_output(command, shell=True, env=environment))["results"]
    assert "right" not in command


FAILURES = [
    (lambda route: route.abort("connectionrefused"), "The server cannot be reached."),
    (lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"), "The server answered HTTP 502."),
    (lambda route: route.fulfill(status=403, json={"a": 1}), "The server answered HTTP 403."),
    (lambda route: route.fulfill(status=500, body="null"), "The server answered HTTP 500."),
    (lambda route: route.fulfill(body="<h1>Sign in</h1>\n\n"), "could not be read"),
]


def test_a_failed_call_is_told_in_plain_words(page):
    for name, (fail, words) in zip(itertools.cycle(PANELS), FAILURES):
        page.route(lambda url: url.endswith(("/text", "/choose", "_stream")), fail)
        expect(submit(page, name, "Hi").locator(".failed")).to_contain_text(words)


def test_a_server_that_is_gone_at_the_start_is_told_until_it_is_back(page):
    page.route("**/v1/models", lambda route: route.abort("connectionrefused"))
    page.reload()
    expect(page.locator(".failed")).to_contain_text("The server cannot be reached.")
    page.unroute("**/v1/models")
    expect(submit(page, "score", "Hi").locator("#tokens")).to_have_text("Hi")
    expect(page.locator(".failed")).to_have_count(0)


def test_a_stream_that_breaks_off_keeps_its_text(page, endless):
    send_calls(page, endless.address, "**/generate_stream")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#generated")).to_contain_text("line 40")
    endless.ended.set()
    expect(page.locator(".failed")).to_contain_text("reply broke off")
    expect(page.locator(".failed")).to_be_in_viewport(ratio=1)
    expect(page.locator("#generated")).to_contain_text("line 40")
