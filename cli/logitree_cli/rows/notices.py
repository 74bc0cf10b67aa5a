"""What a run says beside its results."""

import sys


class Notices:
    """Says each once, though a file is read several times."""

    def __init__(self) -> None:
        self.said = list[str]()

    def __call__(self, message: str) -> None:
        if message not in self.said:
            self.said.append(message)
            print(message, file=sys.stderr)
