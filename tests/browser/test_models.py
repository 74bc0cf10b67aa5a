"""Whose result is on the page."""

import pytest
from playwright.sync_api import expect

from tests.browser.steps import PANELS, send_calls, submit
from tests.support import servers

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def other(gpt2):
    """Has the name of the second of `both`, and the weights of the first. The calls that are sent
    on to it keep the origin of the page's own server."""
    with servers.embedded(f"b={gpt2}", "--allow-origin=*") as running:
        yield running


def label(server, name):
    body = {"model": name, "requests": [{"prompt": "", "continuation": "Hi"}]}
    fingerprint = server.post("/score/text", json=body).json()["stats"]["model_fingerprint"]
    return f"Model: {name} ({fingerprint[:8]})"


def test_results_keep_their_model_through_a_switch(page, both):
    page.goto(both.url())
    sections = [submit(page, name, "Hi") for name in PANELS]
    page.get_by_label("Model", exact=True).select_option("b")
    for name, section in zip(PANELS, sections, strict=True):
        expect(section.get_by_text(label(both, "a"))).to_be_visible()
        expect(section.get_by_text("The model has changed")).to_be_visible()
        expect(submit(page, name, "Hi").get_by_text(label(both, "b"))).to_be_visible()
        expect(section.locator(".stale")).to_be_hidden()


def test_a_switch_during_a_call_does_not_rename_its_result(page, both):
    page.goto(both.url())
    held = []
    page.route("**/score/text", lambda route: held.append(route))
    with page.expect_request("**/score/text"):
        page.get_by_role("button", name="Score").click()
    page.get_by_label("Model", exact=True).select_option("b")
    held[0].continue_()
    expect(page.get_by_text(label(both, "a"))).to_be_visible()
    expect(page.get_by_text("The model has changed")).to_be_visible()


def test_a_restart_with_another_model_is_noticed(page, server, other):
    [card] = server.get("/v1/models").json()["data"]
    earlier = submit(page, "score", "Hi")
    send_calls(page, other.http)
    expect(submit(page, "choose", "Hi").get_by_text(label(other, "b"))).to_be_visible()
    expect(page.locator("#model")).to_have_text("b")
    expect(earlier.get_by_text(label(server, card["id"]))).to_be_visible()
    expect(earlier.get_by_text("The model has changed")).to_be_visible()


@pytest.mark.parametrize("picked", ["a", "b"], ids=["gone", "other_weights"])
def test_a_restart_replaces_the_picked_model(page, both, other, picked):
    page.goto(both.url())
    page.get_by_label("Model", exact=True).select_option(picked)
    earlier = submit(page, "score", "Hi")
    send_calls(page, other.http)
    expect(submit(page, "generate", "Hi").get_by_text(label(other, "b"))).to_be_visible()
    expect(earlier.get_by_text(label(both, picked))).to_be_visible()
    expect(earlier.get_by_text("The model has changed")).to_be_visible()


def test_a_reply_of_a_model_that_was_just_swapped_in_is_not_shown(page, other):
    send_calls(page, other.http, "**/score/text")
    section = submit(page, "score", "Hi")
    expect(section.locator(".failed")).to_contain_text("changed its model")
    expect(section.locator("#tokens")).to_be_empty()


def test_back_keeps_the_picked_model_and_explains_the_picked_method(page, both):
    page.goto(both.url())
    page.get_by_label("Model", exact=True).select_option("b")
    page.get_by_label("Method").select_option("pmi")
    page.locator("#choose").get_by_label("Prompt").fill("Sentiment: ")
    page.get_by_role("link", name="OpenAPI").click()
    page.wait_for_url("**/openapi.json")
    page.go_back()
    expect(page.get_by_label("Method")).to_have_value("pmi")
    expect(page.locator("#method")).to_contain_text("than no prompt does")
    expect(page.locator("#spaces")).to_contain_text("A space ends the prompt")
    expect(page.get_by_label("Model", exact=True)).to_have_value("b")
