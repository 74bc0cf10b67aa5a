"""Two models on the page."""

import math
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import checkpoints, oracle, servers, tokenizers

pytestmark = pytest.mark.browser

TEXT = "I like basketball <b>"


@pytest.fixture(scope="module")
def blurred(tmp_path_factory):
    return checkpoints.write_llama(tmp_path_factory.mktemp("blurred"), edit=checkpoints.blurred)


@pytest.fixture(scope="module")
def three(llama, blurred, gpt2):
    with servers.embedded(f"a={llama}", f"b={blurred}", f"c={gpt2}") as running:
        yield running


def test_tokens_are_coloured_by_their_divergence(page, three, llama, blurred):
    section = page.locator("section", has=page.locator("#divergence"))
    expect(page.locator("#model")).not_to_be_empty()
    expect(section).to_be_hidden()
    page.goto(three.url())
    section.get_by_label("Passage").fill(TEXT)
    section.get_by_role("button", name="Measure").click()
    ids = tokenizers.sentencepiece().encode(TEXT).ids
    right = oracle.divergence(*(oracle.forward(x, ids[:-1]) for x in (llama, blurred)), ids[1:], 1)
    expect(section.locator(".status")).to_contain_text(f"Mean KL {right['kl'].mean():#.3g}")
    expect(section.locator("#moved")).to_have_text(TEXT)

    tokens = section.locator("#moved > *")
    tints = [float(re.search(r"[\d.]+", x.get_attribute("style"))[0]) for x in tokens.all()]
    assert np.argsort(tints).tolist() == np.argsort(right["kl"]).tolist()
    tokens.nth(1).click()
    expect(section.locator("#both")).to_contain_text(f"KL {right['kl'][1]:#.3g}")
    odds = [
        float(x) / 100 for x in re.findall(r"([\d.]+) ?%", section.locator("#both").inner_text())
    ]
    both = [math.exp(right[name][1]) for name in ("logprobs", "against_logprobs")]
    assert odds == pytest.approx(both, abs=1e-3)

    section.get_by_label("Against").select_option("c")
    section.get_by_role("button", name="Measure").click()
    expect(section.locator(".failed")).to_contain_text("vocabularies differ")
