"""Weights in the process's own memory. Those in a mapped file change when it is written to, and
end the process when it is cut short."""

import mmap
from pathlib import Path

import onnxruntime as ort

from logitree_nodes.runtime.card import EXPORT_FILE


def lend_copies(graph: Path, options: ort.SessionOptions) -> list[mmap.mmap]:
    """The copies must live as long as the session."""
    found = graph.parent.rglob("*" if graph.match(EXPORT_FILE) else f"{graph.name}.data")
    paths = [path for path in found if path != graph and path.is_file() and path.stat().st_size]
    if copies := list(map(_copy, paths)):
        names = [path.relative_to(graph.parent).as_posix() for path in paths]
        options.add_external_initializers_from_files_in_memory(names, copies, [*map(len, copies)])
        # Its own copy would take twice the memory, and refuses a tensor past 2 GiB.
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
    return copies


def _copy(path: Path) -> mmap.mmap:
    """It starts on a page, as the file's own mapping would."""
    copy = mmap.mmap(-1, path.stat().st_size, access=mmap.ACCESS_COPY)
    with path.open("rb") as file:
        file.readinto(copy)
    return copy
