"""Which failed calls are sent again, and when. No call but a sequence's changes any state."""

import asyncio
import random

from logitree.core.errors import LogitreeError, OverloadedError, UnavailableError

RETRIES = 7  # Over about half a minute.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0


class DeadlineError(UnavailableError):
    """The caller's own time is up, so there is none for another try."""

    http_status, grpc_status = 504, "DEADLINE_EXCEEDED"


class ResetError(UnavailableError):
    """A proxy hid a replica's death or its refusal. Only a refusal is likely to come again."""


class Retries:
    def __init__(self, most: int) -> None:
        if most < 0:
            raise ValueError(f"retries must be 0 or more, not {most}")
        self._most = most
        self.reached = False  # Until the server has answered once, the URL is likely wrong.

    async def pause_or_raise(self, error: LogitreeError, failures: int) -> None:
        gone = type(error) is UnavailableError and self.reached
        gone |= isinstance(error, ResetError) and failures == 1
        if failures > self._most or not (gone or isinstance(error, OverloadedError)):
            raise error
        pause = min(_FIRST_PAUSE * 2 ** (failures - 1), _LONGEST_PAUSE)
        await asyncio.sleep(pause * random.uniform(1, 1.5))  # So that callers do not come at once.
