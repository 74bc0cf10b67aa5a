"""The logits and scorer nodes, driven as a host drives them."""

import numpy as np

from logitree_nodes import Request, Setup
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.logits import Logits
from logitree_nodes.runtime.node import Reply, offer
from logitree_nodes.scorer import Scorer


def id_tensors(pairs, spans=(), **columns):
    tensors = {}
    if spans:
        width = max(map(len, spans))
        tensors["prompt_spans"] = np.array([[*row, *[0] * (width - len(row))] for row in spans])
    for side, rows in zip(("prompt", "continuation"), zip(*pairs, strict=True), strict=True):
        width = max(map(len, rows))
        padded = [[*row, *[-7] * (width - len(row))] for row in rows]
        tensors[f"{side}_ids"] = np.array(padded, np.int64)
        tensors[f"{side}_lengths"] = np.array([[len(row)] for row in rows], np.int64)
    for name, values in columns.items():
        values = values if isinstance(values, list) else [values] * len(pairs)
        tensors[name] = np.array(values, object if name in ("cache_salt", "lease") else None)[
            :, None
        ]
    return tensors


def random_pairs(random, count, *, longest=150, vocabulary=400):
    """Pairs that share prefixes of every length, with repeats and with one inside another."""
    pairs, known = [], [[]]
    for _ in range(count):
        base = known[random.integers(len(known))]
        ids = base[: random.integers(len(base) + 1)] if random.random() < 0.7 else list(base)
        extra = random.choice([0, 1, 2, 17, longest // 3, longest])
        ids = (ids + random.integers(0, vocabulary, extra).tolist())[:longest]
        ids += random.integers(0, vocabulary, max(2 - len(ids), 0)).tolist()
        join = random.choice([1, len(ids) - 1, random.integers(1, len(ids))])
        pairs.append((ids[:join], ids[join:]))
        known.append(ids)
    return pairs


def random_spans(random, count, *, longest=150):
    """Pairs with their spans. A few pieces recur, in any order, plain or isolated or cut short."""
    pieces = [random.integers(3, 400, n).tolist() for n in (1, 2, 5, 33, longest // 3)]
    pairs, spans = [], []
    for _ in range(count):
        prompt, numbers = [], []
        for number in range(1, random.integers(2, 8)):
            piece = pieces[random.integers(len(pieces))][: random.choice([4, longest, longest])]
            prompt += piece
            numbers += [number * (random.random() < 0.6)] * len(piece)
        pairs.append((prompt[:longest], random.integers(3, 400, random.choice([1, 4])).tolist()))
        spans.append(numbers[:longest])
    return pairs, spans


def bits(outputs, row, pair, top_k=0):
    length = len(pair[1])
    return [
        outputs["logprobs"][row, :length].tobytes(),
        outputs["argmax"][row, :length].tobytes(),
        outputs["sum"][row].tobytes(),
        outputs["top_ids"][row, :length, :top_k].tobytes(),
        outputs["top_logprobs"][row, :length, :top_k].tobytes(),
    ]


class Engine:
    def __init__(
        self, checkpoint, *, precision="float32", context=None, for_gpu=False, **parameters
    ):
        folder = built_model(str(checkpoint), Recipe(precision, context=context, for_gpu=for_gpu))
        # Tests run one to a core, where a second thread spins while it waits for its turn.
        parameters = {"device": "cpu", "threads": 1} | parameters
        setup = Setup(folder, {name: str(value) for name, value in parameters.items()})
        self.logits, self._scorer = Logits(setup), Scorer(setup)

    def submit(self, pairs, **columns):
        """Returns the reply, and a function that scores it once it is done."""
        inputs, reply = id_tensors(pairs, **columns), Reply()
        offer(self.logits, Request(inputs), reply)

        def scores():
            summary = reply.result(timeout=0)
            return summary | self._scorer.infer(Request(inputs | summary))

        return reply, scores

    def whole_rows(self, ids):
        offer(self.logits, Request({"input_ids": np.array(ids)}), reply := Reply())
        self.drain()
        return reply.result(timeout=0)

    def drain(self):
        while self.logits.step():
            pass

    def score(self, pairs, **columns):
        _, scores = self.submit(pairs, **columns)
        self.drain()
        return scores()
