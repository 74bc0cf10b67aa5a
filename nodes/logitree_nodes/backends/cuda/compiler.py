"""Compiles a kernel for a GPU that need not be here. It takes no torch and no C compiler."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from logitree_nodes.runtime.disk import cache_root, try_writing
from logitree_nodes.runtime.node import ModelError

ALIGNED = ":16"
"""Ends the type of an address or a size that is a multiple of 16."""


class Variant(NamedTuple):
    """All that decides a kernel's code."""

    kernel: Any
    types: tuple[tuple[str, str], ...]  # Of the parameters that are given at run time, in order.
    constants: tuple[tuple[str, object], ...]
    warps: int
    stages: int


class Binary(NamedTuple):
    name: str
    image: bytes
    threads: int
    shared_bytes: int
    scratch_bytes: int  # For each program. They hold its descriptors.


def compile_kernel(variant: Variant, capability: int) -> Binary:
    """Triton keeps the result, under a digest of its own version and of all that is given here."""
    kernel, types = variant.kernel, dict(variant.types)
    names = kernel.arg_names
    signature = {name: types.get(name, "constexpr").removesuffix(ALIGNED) for name in names}
    aligned = [names.index(name) for name, kind in types.items() if kind.endswith(ALIGNED)]
    hints = {(at,): [["tt.divisibility", 16]] for at in aligned}
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": False}
    source = ASTSource(kernel, signature, dict(variant.constants), hints)
    with triton.knobs.cache.scope():  # The process may be a user's, with kernels of its own.
        triton.knobs.cache.dir = _folder()
        made = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    facts, image = made.metadata, made.asm["cubin"]
    return Binary(facts.name, image, 32 * facts.num_warps, facts.shared, facts.global_scratch_size)


def _folder() -> str:
    try:
        try_writing((folder := cache_root() / "kernels") / "kernel")
    except (OSError, ModelError):  # A cache that is read-only still serves.
        folder = Path(_passing_folder().name)
    return str(folder)


@cache
def _passing_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="logitree-kernels-")
