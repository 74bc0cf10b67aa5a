"""What a run says beside its results."""

from logitree_cli.terminal import say


class Notices:
    """Says each once, though a file is read several times, and many may have one fault."""

    def __init__(self) -> None:
        self.said, self._met = list[str](), set[str]()

    def __call__(self, message: str, about: str = "") -> None:
        """`about` is the file that it is first said of."""
        if message not in self._met:
            self._met.add(message)
            self.said.append(f"{about}: {message}" if about else message)
            say(self.said[-1])
