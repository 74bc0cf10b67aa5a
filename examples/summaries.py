"""Asks several questions about one report, and feeds the answers into two summaries.

With `make serve` running: .venv/bin/python examples/summaries.py [URL]
"""

import sys

from logitree import Client, Joined, Span

REPORT = Span("The ferry left Oban at six. Fog held it off Mull until noon.\n", isolated=True)
QUESTIONS = ["When did it leave?", "What held it up?", "Where did it wait?"]


class Notes:
    """A composite: each question with its answer."""

    def __init__(self, answers):
        self.answers = answers

    def parts(self):
        return [Joined(question, " ", answer, "\n") for question, answer in self.answers.items()]


def main(url="http://127.0.0.1:8000"):
    with Client(url) as client:

        def ask(*content):
            chat = [{"role": "user", "content": content}]
            return client.lazy_generate(chat, temperature=0, max_tokens=24)

        answers = {question: ask(REPORT, question) for question in QUESTIONS}
        summaries = {
            wish: ask(Notes(answers), wish) for wish in ("Sum this up.", "Write a headline.")
        }
        client.gather(*summaries.values())  # Nothing has run before this line.

        for asked, handle in (answers | summaries).items():
            stats = handle.result().stats
            print(f"{asked} {handle.text()!r}")
            print(f"  shared {stats.shared_passes} of its {stats.forward_passes} passes")


if __name__ == "__main__":
    main(*sys.argv[1:])
