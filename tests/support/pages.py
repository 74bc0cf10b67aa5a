"""The manual's pages, as their fenced blocks, shell commands, links and anchors."""

import os
import re
import shlex
import subprocess
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support.servers import LOGITREE, ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    """Each one's language, text and first line. An indented block has no language."""
    found = (token for token in _tokens(page) if token.type in ("fence", "code_block"))
    return [(token.info, token.content, token.map[0] + 2) for token in found]


def commands(block):
    """A command ends with the first line that is neither continued nor inside quotes."""
    command = ""
    for line in block.replace("\\\n", "").splitlines(keepends=True):
        command += line
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        if words:
            yield command, words
        command = ""
    assert not command, f"a quote is never closed in: {command}"


def run(block, folder):
    """As a reader would, in a shell. Gives its standard error."""
    path = {"PATH": f"{Path(LOGITREE).parent}:{os.environ['PATH']}"}
    own = {"cwd": folder, "env": os.environ | path, "capture_output": True, "text": True}
    done = subprocess.run(["bash", "-ec", block], check=False, **own)
    assert done.returncode == 0, done.stderr
    return done.stderr


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    attributes = (token.attrs for token in _inline(page))
    return [target for own in attributes if (target := own.get("href") or own.get("src"))]


def anchors(page):
    """As GitHub makes them."""
    tokens = _tokens(page)
    titles = (tokens[at + 1].content for at, x in enumerate(tokens) if x.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
