"""`Projections` with the CUDA kernels."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from logitree_nodes.backends.cuda import checks
from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.gpu import gpu_at
from logitree_nodes.backends.cuda.head import Head, join, sharpness_of
from logitree_nodes.backends.cuda.lowering import give_way, head_of
from logitree_nodes.backends.cuda.products import each_tile, factors
from logitree_nodes.backends.cuda.program import ALIGNMENT, Count, Direct, Tensor
from logitree_nodes.backends.cuda.staging import Staging
from logitree_nodes.backends.cuda.weights import Weights
from logitree_nodes.backends.device import Device
from logitree_nodes.kernels.cuda.head import FIELDS
from logitree_nodes.kernels.cuda.two_heads import reduce_both
from logitree_nodes.runtime.arrays import Doubles, Floats, Ints
from logitree_nodes.scoring.divergence import compared, reduce_rows

_FIELDS: int = FIELDS.value
_MOST_ROWS, _MOST_TENSORS = 4096, 16


class TwoHeads:
    def __init__(self, ours: Head, theirs: Head, room_bytes: int) -> None:
        self._heads, self._gpu, self._lock = (ours, theirs), ours.gpu, threading.Lock()
        self.tile = ours.gpu.tiles.two_heads[bool(ours.weights.terms or theirs.weights.terms)]
        self._blocks = -(-ours.vocabulary // self.tile.columns)
        floats = sum(x.weights.stride + 2 + _FIELDS * (self._blocks + 1) for x in self._heads)
        self.most_rows = min(max(room_bytes // (4 * floats), 1), _MOST_ROWS)
        self._room = Buffer(self._gpu, 4 * floats * self.most_rows + _MOST_TENSORS * ALIGNMENT)
        self._staging = Staging(self._gpu)

    def reduce(self, ours: Floats, theirs: Floats, targets: Ints, temperatures: Doubles) -> Doubles:
        self._gpu.enter()
        given = {"ours": ours, "theirs": theirs, "sharpness": sharpness_of(temperatures)}
        given |= {"targets": targets.astype("i4"), "readings": np.arange(len(ours), dtype="i4")}
        with self._lock:
            with self._staging as staging:
                sent = {name: placed.tensor for name, placed in staging.send(given).items()}
                received = [
                    (staging.receive(joined, len(ours), _FIELDS), staging.receive(x, len(ours), 1))
                    for joined, x in self._queue(sent, len(ours))
                ]
            staging.wait()
            fields = [np.hstack([own[:, :3], picked, own[:, 5:]]) for own, picked in received]
        return np.stack(fields, axis=1).astype(np.float64)

    def _queue(self, sent: dict[str, Tensor], count: int) -> list[tuple[Tensor, Tensor]]:
        """Of each model, its rows' summaries and its targets' logits."""
        program, rows = Direct(self._gpu, self._room), Count(count)
        parts, picked, arguments = [], [], dict[str, Any]()
        for head, side, prefix in zip(self._heads, ("ours", "theirs"), ("", "their_"), strict=True):
            x = head.factor(program, sent[side], sent["readings"], count)
            picked.append(head.pick(program, x, sent, count))
            parts.append(program.new(rows, _FIELDS * self._blocks))
            own = factors(x, head.weights, head.bias) | {"parts": parts[-1], "CAP": head.cap}
            arguments |= {(prefix.upper() if n.isupper() else prefix) + n: own[n] for n in own}
        program.launch(
            reduce_both,
            each_tile(self._gpu, rows, width := self._heads[0].vocabulary, self.tile),
            **arguments,
            sharpness=sent["sharpness"],
            rows=rows,
            width=width,
            BM=self.tile.rows,
            BN=self.tile.columns,
        )
        joined = (
            join(program, rows, self._blocks, x, sent["sharpness"], extras=x is parts[0])
            for x in parts
        )
        return list(zip(joined, picked, strict=True))

    def check(self) -> None:
        """Against each head's whole rows, which its logits node has checked."""
        self._gpu.enter()
        random, count = np.random.default_rng(0), min(self.tile.rows + 2, self.most_rows)
        hidden = [random.standard_normal((count, x.depth), np.float32) for x in self._heads]
        targets, rows = random.integers(self._heads[0].vocabulary, size=count), np.array([0, -1])
        found = self.reduce(hidden[0], hidden[1], targets, temperatures := np.full(count, 0.7))
        with self._staging as staging:
            ours, theirs = (
                head.take(staging, staging.send({"x": x})["x"].tensor, rows % count)
                for head, x in zip(self._heads, hidden, strict=True)
            )
        right = np.array(list(map(reduce_rows, ours, theirs, targets[rows], temperatures)), float)
        one, other = (np.array(compared(x, temperatures[rows])) for x in (found[rows], right))
        if not np.allclose(one, other, 1e-4, 1e-4):
            raise checks.Wrong("gives a divergence that is not that of its logits")


def proven(projections: Sequence[ir.Model], device: Device) -> TwoHeads | None:
    (gpu := gpu_at(device.index)).enter()
    try:
        ours, theirs = (head_of(x.graph[-1], gpu, Weights(gpu), 0) for x in projections)
        (heads := TwoHeads(ours, theirs, device.profile.logits_bytes)).check()
    except Exception as error:
        give_way("The divergence", error, gpu)
        return None
    return heads
