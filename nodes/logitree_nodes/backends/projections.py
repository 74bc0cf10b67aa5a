"""Two models' last operators on one device: from their hidden states to how their logits differ."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.reducer import Reductions
from logitree_nodes.backends.onnx.session import Session
from logitree_nodes.backends.selection import cuda_kernels_obstacle
from logitree_nodes.graphs.skeleton import projection
from logitree_nodes.kernels.loader import NoKernels, choose_isa
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.arrays import Doubles, Floats, Ints
from logitree_nodes.runtime.card import HEAD_FILE, Card
from logitree_nodes.scoring.divergence import reduce_rows


class Build(NamedTuple):
    folder: Path
    card: Card


class Projections(Protocol):
    most_rows: int

    def reduce(self, ours: Floats, theirs: Floats, targets: Ints, temperatures: Doubles) -> Doubles:
        """[rows, 2, FIELDS], as `scoring/divergence.py` has them. A row's bits are its own."""


def load_projections(ours: Build, theirs: Build, device: Device) -> Projections:
    builds = ours, theirs
    for folder, _ in builds:
        digests.check(folder, f"{HEAD_FILE}*")
    if device.kind == "cuda" and not any(cuda_kernels_obstacle(device, x.card) for x in builds):
        from logitree_nodes.backends.cuda.two_heads import proven  # Only an extra brings Triton.

        if heads := proven([projection(x.folder / HEAD_FILE) for x in builds], device):
            return heads
    return _InSessions(ours, theirs, device)


class _InSessions:
    """A few hundred rows of each one's logits are written, and reduced on the host."""

    def __init__(self, ours: Build, theirs: Build, device: Device) -> None:
        self._ours, self._theirs = _projector(ours, device), _projector(theirs, device)
        self.most_rows = device.profile.head_rows(2 * ours.card.vocabulary)
        self._threads = ThreadPoolExecutor(device.threads, thread_name_prefix="reducer")

    def reduce(self, ours: Floats, theirs: Floats, targets: Ints, temperatures: Doubles) -> Doubles:
        rows = self._ours(ours), self._theirs(theirs), targets.tolist(), temperatures.tolist()
        return np.array(list(self._threads.map(reduce_rows, *rows)), np.float64)


def _projector(build: Build, device: Device) -> Callable[[Floats], Floats]:
    if device.profile.c_kernels and build.card.for_kernels:
        with suppress(NoKernels):  # Its logits node has said why.
            device = replace(device, isa=choose_isa())
    graph = ir.to_proto(projection(path := build.folder / HEAD_FILE)).SerializeToString()
    session = Session(path, device, rewritten=graph)

    def logits(hidden: Floats) -> Floats:
        asked = Reductions.asking_little(build.card.vocabulary, device, np.arange(len(hidden)))
        return session.run(asked | {"hidden": hidden}, "logits")[0]

    return logits
