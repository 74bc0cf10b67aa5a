"""The page in a real Chromium, on a phone's screen."""

import json
import math
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from logitree import Client

pytestmark = pytest.mark.browser

MARKUP = """<img src=x onerror="document.title='x'"> it's $(echo) </p><b>&amp;"""


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install chromium, or name it in $CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, server):
    phone = {"viewport": {"width": 360, "height": 700}, "has_touch": True}
    with browser.new_context(**phone, permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url())
        yield page
        assert not faults and all(url.startswith(server.url()) for url in urls)
        assert page.title() == "logitree" and not page.locator("img").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url()) as client:
        yield client


def test_tokens_by_keyboard_alone(page, client):
    score = client.score("", MARKUP, top_k=5)
    page.get_by_label("Text", exact=False).first.fill(MARKUP)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#tokens")).to_have_text(MARKUP)
    for key in "Tab", "Tab", "ArrowRight":
        page.keyboard.press(key)
    best = score.top_logprobs[1][0]
    expect(page.locator("#alternatives span").first).to_have_text(
        json.dumps(best.token, ensure_ascii=False)
    )
    expect(page.locator("#alternatives output").first).to_have_text(
        f"{math.exp(best.logprob) * 100:.1f}%"
    )

    tokens = page.locator("#tokens span")
    tints = tokens.evaluate_all("all => all.map(x => +x.style.getPropertyValue('--surprise'))")
    assert tints == pytest.approx([min(-logprob / 12, 1) for logprob in score.logprobs])
    tokens.last.tap()
    expect(page.locator("#alternatives .picked span")).to_have_text(json.dumps(score.tokens[-1]))


def test_choices_as_bars_and_as_curl(page, client):
    form, expected = page.locator("#choose"), client.choose(MARKUP, [" yes", MARKUP])
    form.get_by_label("Prompt").fill(MARKUP)
    form.get_by_label("Choices").fill(f" yes\n\n{MARKUP}\n")
    form.get_by_role("button", name="Compare").click()
    expect(page.locator("#choices span")).to_have_text(['" yes"', json.dumps(MARKUP)])
    bars = page.locator("#choices progress").evaluate_all("all => all.map(x => x.value)")
    assert bars == pytest.approx(expected.probabilities)

    form.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_text("Copied.")).to_be_visible()
    reply = subprocess.check_output(page.evaluate("navigator.clipboard.readText()"), shell=True)
    assert json.loads(reply)["results"][0]["scores"] == expected.scores


def test_a_generation_and_an_error(page, client):
    form = page.locator("#generate")
    form.get_by_label("Start").fill(MARKUP)
    form.get_by_label("Temperature").fill("0")
    form.get_by_role("button", name="Generate").click()
    expect(page.get_by_text("Finished")).to_be_visible()
    expected = client.generate(MARKUP, temperature=0, max_tokens=60).text
    assert page.locator("#generated").text_content() == MARKUP + expected

    form.get_by_label("Start").fill("a" * 999)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".failed")).to_contain_text("the model takes 320")
