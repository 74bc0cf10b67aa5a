"""How the tokens so far change the next one's logits, as transformers' logits processors do."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from logitree_nodes.runtime.generation_config import GenerationConfig


class Penalties:
    def __init__(
        self,
        config: GenerationConfig,
        prompt: Sequence[int],
        end_ids: Collection[int],
        vocabulary: int,
    ) -> None:
        self._config, self._end_ids, self._vocabulary = config, end_ids, vocabulary
        self._ids, self._start = list(prompt), len(prompt)
        self.factor = config.repetition_penalty
        self.seen = np.isin(np.arange(vocabulary), prompt) if self.factor != 1 else None
        # For each length of a run of ids, what is added to each id that would follow such a run.
        self._after = defaultdict[int, dict[tuple[int, ...], dict[int, float]]](dict)
        for ids, amount in config.sequence_bias:
            self._add(ids, amount)
        bad = [ids for ids in config.bad_words_ids if len(ids) > 1 or ids[0] not in end_ids]
        for ids in *bad, *zip(config.suppress_tokens):
            self._add(ids, -np.inf)
        if size := config.no_repeat_ngram_size:
            for start in range(len(prompt) - size + 1):
                self._add(prompt[start : start + size], -np.inf)

    def push(self, token: int) -> None:
        self._ids.append(token)
        if self.seen is not None:
            self.seen[token] = True
        if 0 < (size := self._config.no_repeat_ngram_size) <= len(self._ids):
            self._add(self._ids[-size:], -np.inf)

    def added_to(self, amounts: Mapping[int, float]) -> dict[int, float] | None:
        """With those for the next token, or None if there are none."""
        config, length = self._config, len(self._ids)
        runs = ((tuple(self._ids[length - n :]), own) for n, own in self._after.items())
        changes = [change for run, own in runs for change in own.get(run, {}).items()]
        if length < max(config.min_length, self._start + config.min_new_tokens):
            changes += [(token, -np.inf) for token in self._end_ids]
        if length == self._start:
            changes += [(token, -np.inf) for token in config.begin_suppress_tokens]
        if not changes:
            return None
        total = dict(amounts)
        for token, amount in changes:
            if token < self._vocabulary:
                total[token] = total.get(token, 0.0) + amount
        return total

    def _add(self, ids: Sequence[int], amount: float) -> None:
        self._after[len(ids) - 1].setdefault(tuple(ids[:-1]), {})[ids[-1]] = amount
