"""One generation, from its prompt's ids to its last response."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from tokenizers import Tokenizer

from logitree_nodes.generation.options import SamplingOptions
from logitree_nodes.generation.penalties import Penalties
from logitree_nodes.generation.sampler import Sampler
from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.generation_config import GenerationConfig
from logitree_nodes.runtime.node import Reply, Tensors
from logitree_nodes.runtime.turns import finish
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.summary import Summary, summarise
from logitree_nodes.text.boundary import Split
from logitree_nodes.text.incremental import IncrementalDetokenizer
from logitree_nodes.text.spelling import CONTEXT_TOKENS, Speller
from logitree_nodes.text.stops import StopFilter

_PROMPT_STEP = 512  # A prompt goes in pieces, so others stream meanwhile, and a hang-up ends it.

_Reason = Literal["length", "eos_token", "stop_sequence"]


class Lexicon:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = {token for token, entry in added.items() if entry.special}
        self.tokenizer, self.speller = tokenizer, Speller(tokenizer)


class Generation:
    def __init__(
        self, split: Split, options: SamplingOptions, card: Card, lexicon: Lexicon, reply: Reply
    ) -> None:
        self.options, self.reply, self.lease = options, reply, secrets.token_bytes(16)
        self._card, self._lexicon = card, lexicon
        prompt: list[int] = split.prompt.tolist()
        self.spans = split.spans.tolist() if split.spans.any() else []
        self._ids, self._prompt_length = prompt, len(prompt)
        self._end = 0  # Of the ids that this step feeds.
        self._next_piece()
        self._last_length = min(len(prompt) + options.max_tokens, card.context + 1)  # Rule 5.
        self._end_ids = {x for x in (card.eos_id, *card.end_ids) if x is not None}
        banned = {token for token in card.banned_ids if token < card.vocabulary}
        self._sampler = Sampler(options, banned - self._end_ids, card.vocabulary, self._penalties())
        # After a lone start token the text starts here, so a dummy space is not part of it.
        self._text_start = int(prompt == [card.start_id])
        self._detokenizer = IncrementalDetokenizer(lexicon.tokenizer, prompt[self._text_start :])
        self._stops = StopFilter[dict[str, Any]](options.stop)
        self._held: list[dict[str, Any]] = []  # The last tokens, whose text is not yet certain.
        self._tokens: list[dict[str, Any]] = []  # Released, and not yet sent.
        self._stats = {"tokens_requested": 0, "tokens_computed": 0, "forward_passes": 0}
        self._stats["shared_passes"] = 0
        self._started = time.perf_counter()
        if not options.max_tokens:
            self._finish("length")

    def _penalties(self) -> Penalties | None:
        config = self._card.generation
        if penalty := self.options.repetition_penalty:
            config = msgspec.structs.replace(config, repetition_penalty=penalty)
        if config == GenerationConfig():
            return None
        return Penalties(config, self._ids, self._end_ids, self._card.vocabulary)

    @property
    def fed_ids(self) -> list[int]:
        """This step reads the last row of their logits."""
        return self._ids[: self._end]

    @property
    def wants_row(self) -> bool:
        return not self._in_prompt and self._sampler.wants_row

    def questions(self) -> list[rules.RowOptions]:
        """The sampler's summary, and another if log-probabilities, at temperature 1, need it."""
        if self._in_prompt or self.wants_row:
            return [rules.RowOptions()]
        question, top = self._sampler.question, self.options.top_logprobs
        if not self.options.details:
            return [question]
        if question.temperature == 1:
            return [question._replace(top_k=max(question.top_k, top))]
        return [question, rules.RowOptions(top_k=top)]

    def count(self, tokens_computed: int, passes: int, *, shared: bool) -> None:
        self._stats["tokens_requested"] = self._end
        self._stats["tokens_computed"] += tokens_computed
        self._stats["forward_passes"] += passes
        self._stats["shared_passes"] += passes * shared

    def take_summaries(self, answers: Sequence[Summary]) -> bool:
        """One for each of `questions`. Tells whether they sufficed: if not, the row must follow."""
        if not self._in_prompt:
            if self.wants_row or (found := self._sampler.from_summary(answers[0])) is None:
                return False
            token, logit = found
            self._append(token, self._describe(token, logit, answers[-1]))
        self._next_piece()
        return True

    def take_row(self, logits: Floats) -> None:
        if not self._in_prompt:
            token = self._sampler.from_row(logits)
            self._append(token, self._describe(token, logits[token], self._summary(logits)))
        self._next_piece()

    @property
    def _in_prompt(self) -> bool:
        return self._end < len(self._ids)

    def _next_piece(self) -> None:
        self._end = min(self._end + _PROMPT_STEP, len(self._ids))
        while self._in_prompt and self._ids[self._end] >= self._card.vocabulary:
            self._end += 1  # Rule 9: a state block is fed whole.

    def _append(self, token: int, described: dict[str, Any]) -> None:
        self._ids.append(token)
        self._sampler.push(token)
        ended, full = token in self._end_ids, len(self._ids) == self._last_length
        piece = "" if ended else self._detokenizer.push([token])
        piece += self._detokenizer.flush() if ended or full else ""
        self._held.append(described)
        if piece or ended or full:
            self._share(piece, ended=ended)
        if self._stops.stopped or ended or full:
            self._release(self._stops.flush())
            self._finish(
                "stop_sequence" if self._stops.stopped else "eos_token" if ended else "length"
            )
        elif self.options.stream:
            self._send_parts(keep=0)

    def _share(self, piece: str, *, ended: bool) -> None:
        """Gives each of the held tokens its part of the text that has become certain."""
        held, self._held, texts = self._held, [], [piece]
        if len(held) > 1:
            at = len(self._ids) - len(held)
            context = self._ids[max(at - CONTEXT_TOKENS, self._text_start) : at]
            ids = self._ids[at : len(self._ids) - ended]  # An end token is no part of the text.
            texts = finish(self._lexicon.speller.shares(piece, context, ids)) + [""] * ended
        for token, text in zip(held, texts, strict=True):
            self._release(self._stops.push(token, "" if self._stops.stopped else text))

    def _summary(self, logits: Floats) -> Summary | None:
        if not self.options.details:
            return None
        first, top = np.zeros(1, np.int64), max(self.options.top_logprobs, 1)
        return summarise(logits[None], rules.RowOptions().entries(first, first, top))

    def _describe(self, token: int, logit: float, summary: Summary | None) -> dict[str, Any]:
        """The next token, from its row's summary at temperature 1."""
        if summary is None or not self.options.details:
            return {}
        top = self.options.top_logprobs
        ids = [best for best in summary.top_ids[0, :top].tolist() if best >= 0]
        wanted = np.array([logit, *summary.top_logits[0, : len(ids)]], np.float64)
        maximum = summary.row_max.astype(np.float64)
        scores = rules.logprobs(wanted, maximum, summary.row_exp_sum, rules.RowOptions())
        logprob, *others = scores.tolist()
        special = token in self._lexicon.special_ids
        described: dict[str, Any] = {"id": token, "logprob": logprob, "special": special}
        label = self._lexicon.speller.label
        described["label"] = label(self._ids[-1], token)
        best = [
            {"id": other, "token": label(self._ids[-1], other), "logprob": value}
            for other, value in zip(ids, others, strict=True)
        ]
        return described | {"top_logprobs": best} if top else described

    def _release(self, pieces: list[tuple[dict[str, Any], str]]) -> None:
        for token, text in pieces:
            if token.get("label") == text:
                del token["label"]
            self._tokens.append(token | {"text": text})

    def _send_parts(self, keep: int) -> None:
        while len(self._tokens) > keep:
            token = self._tokens.pop(0)
            if token["text"] or self.options.details:
                self.reply.send_part(self._response(token["text"], None, token=token))

    def _finish(self, reason: _Reason) -> None:
        details: dict[str, Any] = {"logprobs": self._tokens}
        if self.options.stream:
            self._send_parts(keep=1)
            details = {"token": next(iter(self._tokens), None)}
        details["prompt_tokens"] = self._prompt_length
        if self.spans:
            details["isolated"] = True
        details["stats"] = self._stats | {
            "seconds": time.perf_counter() - self._started,
            "model_fingerprint": self._card.fingerprint,
        }
        text = "".join(token["text"] for token in self._tokens)
        self.reply.send(self._response(text, reason, **details))

    def _response(self, text: str, reason: _Reason | None, **details: Any) -> Tensors:
        fields = {"text_output": text.encode()}
        if reason:
            fields["finish_reason"] = reason.encode()
        if self.options.details:
            fields["details"] = msgspec.json.encode({"finish_reason": reason, **details})
        return {name: np.array([value], object) for name, value in fields.items()}
