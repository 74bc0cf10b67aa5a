"""Which model a run is using, so that its results never mix those of two."""

import math
import os
import time
from contextlib import suppress
from typing import NamedTuple, Self

from logitree.core import vocabulary
from logitree.core.call import to_column
from logitree.core.errors import NotFoundError, UnavailableError
from logitree.core.fingerprints import FINGERPRINT
from logitree.core.host import Host
from logitree_cli.jobs.connecting import Against
from logitree_cli.options import JobOptions

AFRESH = "pass --overwrite to start again"

_QUICKEST_RESTART = 0.25  # In seconds.


class Identity(NamedTuple):
    """A repository of format 2 or 3 has no fingerprint, and one of format 1 says nothing."""

    words: str = ""  # As records without a fingerprint have them, to the letter.
    context: int = 0
    fingerprint: str = ""
    source: str = ""  # Its --model, since two folders may have one name.

    @classmethod
    async def of(cls, host: Host, options: JobOptions | None = None) -> Self:
        typed = options.model if options and options.url is None else None
        source, both = os.fsencode(typed or "").decode(errors="replace"), ""
        if isinstance(host, Against):  # This also refuses two that cannot be compared.
            outputs = await host.infer(
                "divergence", {"text": to_column([b""], object)}, [FINGERPRINT]
            )
            both = outputs[FINGERPRINT][0, 0].decode()
        with suppress(NotFoundError):
            info = await vocabulary.model_info(host.infer)
            words = f"{info.name} in {info.precision}, with a context of {info.context}"
            words += f", against {host.name}" if isinstance(host, Against) else ""
            return cls(words, info.context, both or info.fingerprint, source)
        return cls(source=source)

    def admits(self, later: "Identity") -> bool:
        """The name counts only where there is nothing better, so a model may be moved."""
        if not self.fingerprint:
            return later.words == self.words
        return (later.fingerprint, later.context) == (self.fingerprint, self.context)

    def refusal(self, later: "Identity") -> str:
        """Why that one may not add to this one's results, if there is a reason."""
        both = f"was begun by {self}, and this run has {later}"
        return "" if self.admits(later) else f"{both}: use the first, or {AFRESH}"

    def __str__(self) -> str:
        known = f"fingerprint {self.fingerprint}" if self.fingerprint else "no fingerprint"
        source = self.source and f"--model {self.source}, "
        return f"{self.words or 'a model'} ({source}{known})"


class Watch:
    """Holds each reply to the model that the run began with."""

    def __init__(self, host: Host) -> None:
        self._host, self._asked = host, -math.inf

    async def check(self, model: Identity, fingerprint: str) -> Identity:
        """What is known of the model after a reply. One with its fingerprint takes no call."""
        is_recent = time.monotonic() - self._asked < _QUICKEST_RESTART
        if fingerprint == model.fingerprint and (fingerprint or is_recent):
            return model
        now, self._asked = await Identity.of(self._host), time.monotonic()
        if fingerprint not in ("", now.fingerprint):  # Of another replica, or with no `vocabulary`.
            now = Identity(fingerprint=fingerprint)
        # The server that the run began with had no fingerprint to tell, so this is another one.
        gained = now.words and now.fingerprint and not model.fingerprint
        if gained or not model.admits(now):
            raise UnavailableError(
                f"the run began with {model}, and the server now has {now}: serve the first "
                "again, or start a new run"
            )
        return now
