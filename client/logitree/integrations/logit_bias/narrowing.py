"""Narrows the options down to one in as few calls as it can. There is no I/O here."""

from collections.abc import Awaitable, Callable
from itertools import pairwise

from logitree.core.errors import ServerError
from logitree.integrations.logit_bias.options import Option, Options, shared_length

Ask = Callable[[str, set[int], int], Awaitable[str]]
"""From the text so far, the ids that are allowed and the most tokens, to the reply's text."""


class Narrowing:
    def __init__(self, options: Options, ask: Ask, max_bias: int) -> None:
        self._options, self._ask, self._max_bias = options, ask, max_bias
        self._left = options.distinct
        self._fixed = 0  # How many ids, which all that are left share, have joined the prompt.
        self.guessed = False

    async def run(self) -> int:
        while len(self._left) > 1:
            if self._keep(await self._hope()):
                continue
            ended = [option for option in self._left if len(option.ids) == self._fixed]
            self._keep((await self._go_on() or ended) if ended else await self._force())
        return self._left[0].index

    @property
    def _text(self) -> str:
        return self._left[0].texts[self._fixed]

    def _keep(self, options: list[Option]) -> bool:
        """Extends the prompt as far as they agree, and tells whether that is any progress."""
        before, self._left = (len(self._left), self._fixed), options
        shared = shared_length([option.ids for option in options])
        self._fixed = max(n for n in range(shared + 1) if all(n in o.texts for o in options))
        return before != (len(options), self._fixed)

    async def _hope(self) -> list[Option]:
        """Allow every token of every option, and keep those that the reply follows furthest."""
        ids = sorted(option.ids for option in self._left)
        longest = max(map(len, ids))
        # Past the end of an option that starts another, the bias would force the longer one.
        end = min((len(a) for a, b in pairwise(ids) if b[: len(a)] == a), default=longest)
        while len(allowed := {t for own in ids for t in own[self._fixed : end]}) > self._max_bias:
            end -= 1
        if end <= max(self._fixed + 1, shared_length(ids)):
            return self._left  # The call would tell nothing, or no more than a forced one.
        reply = await self._ask(self._text, allowed, end - self._fixed)
        whole = [o for o in self._left if o.texts[len(o.ids)] == self._text + reply][:1]
        return whole if whole and end == longest else self._followed(reply)

    async def _go_on(self) -> list[Option]:
        """Where an option ends: the longer ones that the model continues with no bias at all."""
        longer = [option for option in self._left if len(option.ids) > self._fixed]
        count = max(len(self._step_ids(option)) for option in longer)
        return self._stepped(longer, await self._ask(self._text, set(), count), count)

    async def _force(self) -> list[Option]:
        """Allow only a valid next token, or the few that make up one character."""
        steps = dict.fromkeys(map(self._step_ids, self._left))
        while (
            len(allowed := {t for step in steps for t in step}) > self._max_bias and len(steps) > 2
        ):
            steps.popitem()  # These meet the winner in the next call.
        asked = [option for option in self._left if self._step_ids(option) in steps]
        count = max(map(len, steps))
        reply = await self._ask(self._text, allowed, count)
        winners = self._stepped(asked, reply, count) or self._unmixed(asked, reply, count)
        return [o for o in self._left if o in winners or self._step_ids(o) not in steps]

    def _unmixed(self, asked: list[Option], reply: str, count: int) -> list[Option]:
        """The model mixed the bytes of several characters, and a reply's text cannot say which."""
        possible = set(" ".join(map(self._step_text, asked)))
        if count == 1 or any(letter.isascii() for letter in set(reply) - possible):
            raise ServerError(
                f"the API replied {reply[:100]!r}, which is none of the allowed tokens: "
                "it ignores logit_bias, or its model has another tokenizer"
            )
        split = [option for option in asked if len(self._step_ids(option)) > 1]
        closest = [option for option in self._followed(reply) if option in split] or split
        if len(closest) < len(asked):
            return closest
        self.guessed = True
        return [o for o in closest if self._step_ids(o) == self._step_ids(closest[0])]

    def _stepped(self, options: list[Option], reply: str, count: int) -> list[Option]:
        """The options whose next step the reply takes."""
        for text in _spacings(reply):
            fits = [step for step in map(self._step_text, options) if text.startswith(step)]
            if fits and (count > 1 or text in fits):
                return [o for o in options if self._step_text(o) == max(fits, key=len)]
        return []

    def _step_ids(self, option: Option) -> tuple[int, ...]:
        return option.ids[self._fixed : option.next_stop(self._fixed)]

    def _step_text(self, option: Option) -> str:
        return option.texts[option.next_stop(self._fixed)][len(self._text) :]

    def _followed(self, reply: str) -> list[Option]:
        """By tokens, not characters: "I don't know" does not start like "Isn't it obvious?"."""
        for text in _spacings(reply):
            ids = self._options.ids_of(self._text + text)
            lengths = [shared_length([ids, option.ids]) for option in self._left]
            if (best := max(lengths)) > self._fixed:
                return [o for o, n in zip(self._left, lengths, strict=True) if n == best]
        return self._left


def _spacings(reply: str) -> list[str]:
    """Some servers add or trim a reply's first space."""
    return [reply, reply.removeprefix(" "), f" {reply}"] if reply else []
