"""What a reader needs next is inside the window."""

import pytest
from playwright.sync_api import expect

from tests.browser.steps import PANELS, copied, send_calls, submit

pytestmark = pytest.mark.browser


def put_at_the_bottom(element):
    element.evaluate("x => x.scrollIntoView({block: 'end'})")


def expect_in_sight(element):
    expect(element).to_be_in_viewport(ratio=0.99)


def test_stop_stays_put_while_text_streams(page, endless):
    send_calls(page, endless.address, "**/generate_stream")
    page.get_by_role("button", name="Generate").click()
    stop, text = page.get_by_role("button", name="Stop"), page.locator("#generated")
    expect(text).to_contain_text("line 1")
    place = stop.bounding_box()
    expect(text).to_contain_text("line 60")
    assert stop.bounding_box() == place
    assert text.evaluate("x => x.getBoundingClientRect().bottom") <= place["y"]

    page.evaluate("scrollTo(0, 0)")
    expect(text).to_contain_text(f"line {text.text_content().count('line') + 5}")
    assert page.evaluate("scrollY") == 0
    expect_in_sight(stop)
    page.touchscreen.tap(place["x"] + 10, place["y"] + 10)
    expect(page.get_by_text("Stopped.")).to_be_visible()
    expect(stop).to_be_hidden()
    assert endless.ended.wait(5)


def test_escape_stops_a_generation_wherever_the_focus_is(page, endless):
    send_calls(page, endless.address, "**/generate_stream")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#generated")).to_contain_text("line 1")
    page.evaluate("document.activeElement.blur()")
    page.keyboard.press("Escape")
    expect(page.get_by_text("Stopped.")).to_be_visible()
    assert endless.ended.wait(5)


@pytest.mark.parametrize("height", [700, 320])
def test_alternatives_open_inside_the_window(page, height):
    page.set_viewport_size(page.viewport_size | {"height": height})
    tokens = submit(page, "score", "Hi" + " yes" * 300).locator("#tokens span")
    alternatives = page.locator("#alternatives")
    put_at_the_bottom(tokens.last)
    tokens.last.hover()
    expect_in_sight(alternatives)
    own, box = tokens.last.bounding_box(), alternatives.bounding_box()
    assert 0 <= own["y"] - box["y"] - box["height"] < 20
    page.keyboard.press("Escape")
    expect(alternatives).to_be_hidden()

    tokens.first.tap()
    expect_in_sight(alternatives)
    for key in "End", "ArrowLeft", "Home":
        page.keyboard.press(key)
        expect_in_sight(alternatives)


def test_bars_open_inside_the_window(page):
    compare = page.get_by_role("button", name="Compare")
    put_at_the_bottom(compare)
    compare.click()
    expect(page.locator("#choices div")).to_have_count(3)
    expect_in_sight(page.locator("#choices"))

    page.get_by_label("Choices, one").fill("\n".join(f" yes {count}" for count in range(50)))
    put_at_the_bottom(compare)
    compare.click()
    expect(page.locator("#choices div")).to_have_count(50)
    expect_in_sight(page.locator("#choose ~ .status"))
    expect_in_sight(page.locator("#choices div").nth(15))


@pytest.mark.parametrize("name", PANELS)
def test_the_command_hides_no_error_and_can_be_closed(page, name):
    section = page.locator(f"section:has(#{name})")
    error, command = section.locator(".failed"), section.locator(".command")
    section.locator("textarea").first.fill(" yes" * 900)
    copied(section)
    put_at_the_bottom(button := section.get_by_role("button", name="Copy as curl"))
    section.locator("button").first.click()
    expect_in_sight(error)

    copied(section)
    expect_in_sight(command)
    expect_in_sight(error)
    section.get_by_role("button", name="Close").click()
    expect(command).to_be_hidden()
    expect(button).to_be_focused()
    copied(section)
    page.keyboard.press("Escape")
    expect(command).to_be_hidden()
