"""glibc's allocator, set so that calls do not wait for pages and swaps do not grow the process."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """By default a call's arrays go back to the system, and the next faults each page in again."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 << 20)  # Its most.
    _call("mallopt", _M_TRIM_THRESHOLD, 64 << 20)


def share_arenas() -> None:
    """Before any node has a thread. Each swap's new threads would take other arenas of glibc's,
    up to eight for each core, and every one of those keeps some of what is freed in it."""
    _call("mallopt", _M_ARENA_MAX, 2)


def give_back_memory() -> None:
    """A node's objects refer to each other, and the server has frozen those it started with."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if frozen:
        gc.freeze()
    _call("malloc_trim", 0)  # It would keep a tokenizer's many small blocks.


def _call(function: str, *arguments: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None)[function](*arguments)
