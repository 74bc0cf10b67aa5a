"""What each section shows, against the client's results."""

import json
import math
import subprocess

import pytest
from playwright.sync_api import expect

from tests.browser.steps import PANELS, copied, submit
from tests.support import tokenizers

pytestmark = pytest.mark.browser

MARKUP = """<img src=x onerror="document.title='x'"> it's $(echo) </p><b>&amp;"""


def test_tokens_by_keyboard_alone(page, client):
    score = client.score("", MARKUP, top_k=5)
    page.get_by_label("Text", exact=False).first.fill(MARKUP)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#tokens")).to_have_text(MARKUP)
    for key in "Tab", "Tab", "ArrowRight":
        page.keyboard.press(key)
    best = score.top_logprobs[1][0]
    expect(page.locator("#alternatives span").first).to_have_text(f'"{best.token}"')
    expect(page.locator("#alternatives output").first).to_have_text(
        f"{math.exp(best.logprob) * 100:.1f}%"
    )

    tokens = page.locator("#tokens span")
    tints = tokens.evaluate_all("all => all.map(x => +x.style.getPropertyValue('--surprise'))")
    assert tints == pytest.approx([min(-logprob / 12, 1) for logprob in score.logprobs])
    tokens.last.tap()
    expect(page.locator("#alternatives .picked span")).to_have_text(json.dumps(score.tokens[-1]))


def test_one_of_several_models_is_picked(page, both, client):
    page.goto(both.url())
    expect(page.get_by_label("Model", exact=True).locator("option")).to_have_text(["a", "b"])
    page.get_by_role("button", name="Score").click()
    expect(page.locator("#tokens")).to_contain_text("Madrid")
    page.get_by_label("Model", exact=True).select_option("b")
    expect(page.locator("#score ~ .stale")).to_be_visible()
    score = client.score("", page.locator("#score textarea").input_value())
    page.get_by_role("button", name="Score").click()
    expect(page.locator("#score ~ .status")).to_contain_text(
        f"perplexity {math.exp(-score.sum / len(score.tokens)):.1f}"
    )
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("5")
    page.get_by_role("button", name="Generate").click()
    made = client.generate("Once upon a time", temperature=0, max_tokens=5).text
    expect(page.locator("#generated")).to_have_text(f"Once upon a time{made}")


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


@pytest.mark.parametrize("name", PANELS)
def test_a_result_is_marked_when_its_input_changes_and_cleared_when_a_request_fails(page, name):
    section = submit(page, name, "Hi")
    result, stale = section.locator(".result").first, section.get_by_text("input has changed")
    expect(result).not_to_be_empty()
    expect(stale).to_be_hidden()
    section.locator("textarea").first.fill("Hi!")
    expect(stale).to_be_visible()
    expect(result).to_have_css("opacity", "0.4")

    submit(page, name, text := "yes" + " yes" * 399)
    ends = [" positive", " negative", " neutral"] if name == "choose" else [""]
    count = max(len(tokenizers.sentencepiece().encode(text + end)) for end in ends)
    expect(section.locator(".failed")).to_contain_text(
        f"has {count} tokens, and the model takes 320"
    )
    expect(result).to_be_empty()
    expect(stale).to_be_hidden()


@pytest.mark.parametrize("space", ["", " "])
def test_a_character_of_several_tokens_is_one_span_with_their_sum(page, space):
    def lighten(route):  # On random weights each token alone would have the full colour.
        reply = route.fetch().json()
        [result] = reply["results"]
        result["logprobs"] = [-1.0] * len(result["tokens"])
        result["top_logprobs"][1][0] = {"id": 243, "token": "\\xf0", "logprob": math.log(9e-4)}
        result["top_logprobs"][1][1]["logprob"] = -30
        result["tokens"][1] = space  # A byte-level token may hold it and the first bytes.
        result["top_logprobs"][2][0]["token"] = "\\x9f"
        route.fulfill(json=reply)

    page.route("**/score/text", lighten)
    tokens = submit(page, "score", "Hi🦊").locator("#tokens span")
    expect(tokens).to_have_text(["Hi", f"{space}🦊"])
    assert tokens.last.evaluate("x => +x.style.getPropertyValue('--surprise')") == 4 / 12
    tokens.last.click()
    expect(page.locator("#alternatives span").first).to_have_text('"\\xf0"')
    expect(page.locator("#alternatives .picked span")).to_have_text(f'"{space}🦊"')
    assert page.locator("#alternatives output").all_text_contents()[:2] == ["0.09%", "<0.001%"]


def test_alternatives_stand_by_their_token_and_a_click_pins_them(page):
    tokens = submit(page, "score", "Hi" + " yes" * 150).locator("#tokens span")
    alternatives = page.locator("#alternatives")
    tokens.first.hover()
    own, box = tokens.first.bounding_box(), alternatives.bounding_box()
    assert 0 <= box["y"] - own["y"] - own["height"] < 20 and abs(box["x"] - own["x"]) < 20
    tokens.first.click()
    tokens.last.hover()
    expect(alternatives.locator(".picked span")).to_have_text('"Hi"')
    page.keyboard.press("Escape")
    expect(alternatives).to_be_hidden()


def generated_by(command):
    events = subprocess.check_output(command, shell=True).split(b"data: ")[1:]
    return "".join(json.loads(event)["text_output"] for event in events)


def test_a_generation_streams_in_view_and_its_command_repeats_it(page):
    section = submit(page, "generate", "Hi")
    expect(page.locator("#generated")).to_be_in_viewport(ratio=1)
    command = copied(section)
    expect(section.locator(".status")).to_contain_text("Finished")
    assert page.locator("#generated").text_content() == "Hi" + generated_by(command)

    section.get_by_label("Start").fill("Another")
    expect(section.locator(".command")).to_contain_text('"Another"')
    expect(section.get_by_text("Copied.")).to_be_hidden()


def test_trailing_spaces_and_methods_are_explained(page):
    form = page.locator("#choose")
    expect(page.locator("#spaces")).to_be_empty()
    form.get_by_label("Prompt").fill("Sentiment: ")
    form.get_by_label("Choices").fill(" good\n bad ")
    expect(page.locator("#spaces")).to_contain_text("ends the prompt and the choice in line 2")
    explained = set()
    for method in form.locator("option").all_text_contents():
        form.locator("select").select_option(method)
        explained.add(page.locator("#method").text_content())
    assert len(explained - {""}) == 5


# Each is one extended grapheme cluster by Unicode's annex 29.
GRAPHEMES = [
    *["❤\ufe0f", "🇫🇷", "🇩🇪", "👍🏽", "👩\u200d💻", "1\ufe0f\u20e3", "👨\u200d👩\u200d👧"],
    *["e\u0301", "a\u0323\u0308", "कि", "น้ำ", "\u1112\u1161\u11ab", "ש\u05c1"],
]


def test_a_grapheme_is_one_span(page, both):
    page.goto(both.url())
    for model in "a", "b":  # A byte-level tokenizer, and SentencePiece's.
        page.get_by_label("Model", exact=True).select_option(model)
        tokens = submit(page, "score", "Hi" + "".join(GRAPHEMES)).locator("#tokens span")
        assert tokens.all_text_contents()[-len(GRAPHEMES) :] == GRAPHEMES


def test_letters_that_join_are_drawn_as_in_plain_text(page):
    tokens = submit(page, "score", "سلسبيل").locator("#tokens")
    width = """line => {
        const range = new Range();
        range.selectNodeContents(line);
        return range.getBoundingClientRect().width;
    }"""
    cut = tokens.evaluate(width)
    tokens.evaluate("line => line.textContent = line.textContent")
    assert cut == pytest.approx(tokens.evaluate(width), abs=1)


@pytest.mark.parametrize("press", ["click", "tap"])
def test_a_second_press_unpins_a_token(page, press):
    tokens = submit(page, "score", "Hi yes yes").locator("#tokens span")
    own = page.locator("#alternatives .picked span")
    for token, text in (tokens.first, '"Hi"'), (tokens.last, '" yes"'):
        getattr(token, press)()
        expect(own).to_have_text(text)
    getattr(tokens.last, press)()
    expect(own).to_be_hidden()
    tokens.first.hover()
    expect(own).to_have_text('"Hi"')


def test_a_tie_is_not_called_a_pick(page):
    form = page.locator("#choose")
    form.get_by_label("Method").select_option("pmi")  # With no prompt, each score is log 1.
    section = submit(page, "choose", "")
    expect(section.locator(".status")).to_have_text(
        'A tie between " positive", " negative", and " neutral".'
    )
    expect(section.locator(".picked")).to_have_count(0)

    form.get_by_label("Method").select_option("sum")
    rare = " zqxjzqxjzqxj"
    form.get_by_label("Choices").fill(f"{rare}\n yes\n yes")
    expect(submit(page, "choose", "Hi").locator(".status")).to_contain_text('" yes" and " yes".')
    form.get_by_label("Choices").fill(f"{rare}\n{rare}\n yes")
    expect(submit(page, "choose", "Hi").locator(".status")).to_have_text('It picks " yes".')


def test_a_command_that_is_copied_first_gives_the_next_generation(page):
    section = page.locator("section:has(#generate)")
    section.get_by_label("Most tokens").fill("12")
    for start in "Hi", "Another":
        section.get_by_label("Start").fill(start)
        expected = start + generated_by(copied(section))
        assert submit(page, "generate", start).locator("#generated").text_content() == expected
    assert submit(page, "generate", start).locator("#generated").text_content() != expected
