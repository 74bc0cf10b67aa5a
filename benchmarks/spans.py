"""What isolated parts save in time, and what they cost in quality."""

import random
import time
import uuid
from statistics import fmean

from benchmarks.report import HEADER, row
from benchmarks.subject import Subject
from logitree import Client, Span

_DOCUMENTS, _TOKENS, _QUESTION_TOKENS = 8, 256, 24
_ITEMS = 100
_SHIPS = ["Heron", "Osprey", "Puffin", "Gannet", "Curlew", "Petrel", "Plover", "Skua"]
_CARGOES = ["coal", "timber", "wool", "salt", "grain", "copper", "tea", "glass"]
_PORTS = ["Oslo", "Leith", "Cork", "Bergen", "Hull", "Brest", "Riga", "Porto"]


def report(subject: Subject, client: Client, repeats: int) -> None:
    print(f"\n{HEADER}")
    _speed(subject, client, repeats)
    print("\n| documents | attention | accuracy | mean log-probability of the answer |")
    print("|---|---|---|---|")
    for count in 1, 2, 4, 8:
        _quality(client, count)


def _speed(subject: Subject, client: Client, repeats: int) -> None:
    """Both sides have met the documents in another order, and neither has met the question."""
    draw, ids = random.Random(0), range(3, subject.tokenizer.get_vocab_size())

    def seconds(isolated: bool) -> float:
        documents = [
            Span(ids=draw.choices(ids, k=_TOKENS), isolated=isolated) for _ in range(_DOCUMENTS)
        ]
        client.preload([documents], cache_salt=(salt := uuid.uuid4().hex))
        prompt = [*reversed(documents), Span(ids=draw.choices(ids, k=_QUESTION_TOKENS))]
        started = time.perf_counter()
        client.score(prompt, " yes", cache_salt=salt)
        return time.perf_counter() - started

    rounds = [(seconds(True), seconds(False)) for _ in range(repeats)]
    ours, plain = map(min, zip(*rounds, strict=True))
    name = f"{_DOCUMENTS} warm documents of {_TOKENS} tokens in a new order, against no spans"
    row(name, f"{ours:.2f} against {plain:.2f} s, {plain / ours:.1f}x", "10x", plain >= 10 * ours)


def _quality(client: Client, count: int) -> None:
    """Each document says what one ship carries. The model picks one ship's cargo, out of eight."""
    draw, items = random.Random(0), []
    for _ in range(_ITEMS):
        facts = list(zip(*(draw.sample(x, count) for x in (_SHIPS, _PORTS, _CARGOES)), strict=True))
        documents = [
            f"The {ship} left {port} on Monday. The cargo of the {ship} was {cargo}.\n\n"
            for ship, port, cargo in facts
        ]
        ship, _, cargo = draw.choice(facts)
        items.append(
            (documents, f"Question: What did the {ship} carry?\nAnswer: It carried", cargo)
        )
    for isolated in False, True:
        choices = client.choose_batch(
            {
                "prompt": [
                    "Notes:\n\n",
                    *(Span(x, isolated=isolated) for x in documents),
                    question,
                ],
                "choices": [f" {cargo}" for cargo in _CARGOES],
            }
            for documents, question, _ in items
        )
        pairs = [(c, _CARGOES.index(item[2])) for c, item in zip(choices, items, strict=True)]
        accuracy = fmean(choice.index == gold for choice, gold in pairs)
        logprob = fmean(choice.scores[gold] for choice, gold in pairs)
        attention = "isolated" if isolated else "ordinary"
        print(f"| {count} | {attention} | {accuracy:.2f} | {logprob:.2f} |")
