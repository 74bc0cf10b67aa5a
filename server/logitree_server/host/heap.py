"""Keeps a process that swaps models from growing."""

import ctypes
import gc
import platform

_M_ARENA_MAX, _ARENAS = -8, 2


def share_arenas() -> None:
    """Before any node has a thread. Each swap's new threads would take other arenas of glibc's,
    up to eight for each core, and every one of those keeps some of what is freed in it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)


def give_back_memory() -> None:
    """A node's objects refer to each other, and the server has frozen those it started with."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if frozen:
        gc.freeze()
    if platform.libc_ver()[0] == "glibc":  # It would keep a tokenizer's many small blocks.
        ctypes.CDLL(None).malloc_trim(0)
