"""logitree's servers that are compared: one for each precision, and the release's."""

from contextlib import ExitStack

from benchmarks.release import Release
from benchmarks.subject import Subject
from tests.support import servers

CACHE_TOKENS = 3072  # Every run is cold, so a larger cache would only take longer to fill.


def title(precision: str) -> str:
    return f"logitree {precision}"


def start(
    stack: ExitStack, subject: Subject, precisions: list[str], release: Release | None
) -> dict[str, str]:
    """Each server's URL, by its title."""
    megabytes = CACHE_TOKENS * subject.cache_bytes_per_token >> 20
    flags = subject.folder, f"--cache-mb={megabytes}", "--device", subject.device
    starts = {title(x): servers.embedded(*flags, "--precision", x) for x in precisions}
    if release:
        starts[release.title] = release.server(*flags)
    return {name: stack.enter_context(server).url("grpc") for name, server in starts.items()}
