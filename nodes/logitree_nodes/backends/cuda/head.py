"""From the last norm's rows to their summaries, with no row of logits in between."""

from collections.abc import Callable
from typing import Any

import numpy as np

from logitree_nodes.backends.cuda import driver
from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.gpu import Gpu
from logitree_nodes.backends.cuda.products import each_tile, factors, tiles_of
from logitree_nodes.backends.cuda.program import (
    ALIGNMENT,
    Count,
    Direct,
    Grid,
    Tensor,
    power_of_two,
)
from logitree_nodes.backends.cuda.rows import TWO_TERMS, Rows, move
from logitree_nodes.backends.cuda.staging import Staging
from logitree_nodes.backends.onnx.reducer import Reductions, in_parts
from logitree_nodes.kernels.cuda import head as kernels
from logitree_nodes.runtime.arrays import Array, Doubles, Floats, Ints
from logitree_nodes.scoring.summary import EXTRAS, Entries, Summary

_FIELDS: int = kernels.FIELDS.value
_FLOAT32 = np.finfo(np.float32)
_JOINED_ROWS = _JOINED_BLOCKS = 32
_SORTED_NUMBERS = 4096  # By one program.
_MOST_TENSORS = 16


class Head:
    """Each method takes float32 rows on the GPU. What does not fit `room` is done in parts."""

    def __init__(
        self, gpu: Gpu, weights: Rows, bias: Tensor | None, cap: float, room_bytes: int
    ) -> None:
        self.gpu, self.weights, self.bias, self.cap = gpu, weights, bias, cap
        large, self._small = tiles_of(gpu, weights)
        self.tile = large if weights.terms else gpu.tiles.head or large
        self.vocabulary, self.depth = weights.rows.plus, weights.width
        self._blocks = -(-self.vocabulary // self.tile.columns)
        self._room_bytes = max(room_bytes, self._row_bytes(self.vocabulary))
        self._room = Buffer(gpu, self._room_bytes + _MOST_TENSORS * ALIGNMENT)

    def take(self, staging: Staging, hidden: Tensor, rows: Ints) -> Floats:
        """Whole rows. They may be too many for pinned memory, so this waits for them."""
        logits, blocks = np.empty((len(rows), self.vocabulary), np.float32), self._blocks
        for part in self._parts(len(rows), self.vocabulary):
            places = np.arange(blocks, dtype=np.int32).repeat(count := len(rows[part]))
            sent = staging.send({"rows": rows[part].astype(np.int32), "places": places})
            program = Direct(self.gpu, self._room)
            x = self.factor(program, hidden, sent["rows"].tensor, count)
            seen = self._look(program, x, sent["places"].tensor, blocks)
            shape = count, blocks * self.tile.columns
            logits[part] = driver.fetch(seen.address, shape, "float32")[:, : self.vocabulary]
        return logits

    def summarise(
        self, staging: Staging, hidden: Tensor, entries: Entries
    ) -> Callable[[], Summary]:
        """The result may be asked for once the pass is over."""
        top = int(entries.tops.max(initial=1))
        cuts = self._parts(len(entries.rows), top, entries.candidate_count)
        parts = [self._queue(staging, hidden, entries.part(cut)) for cut in cuts]
        return parts[0] if len(parts) == 1 else lambda: in_parts(entries, (x() for x in parts))

    def _queue(self, staging: Staging, hidden: Tensor, entries: Entries) -> Callable[[], Summary]:
        extras, program = entries.extras, Direct(self.gpu, self._room)
        reductions = Reductions(entries, self.vocabulary, apart=extras.ranks)
        asked = reductions.inputs
        sharpness = sharpness_of(asked["temperatures"])
        arrays: dict[str, Array] = {
            "rows": asked["reading_rows"].astype(np.int32),
            "readings": asked["places"][:, 0].astype(np.int32),
            "targets": asked["places"][:, 1].astype(np.int32),
            "sharpness": sharpness,
        }
        if extras.bits:
            starts = extras.word_starts
            arrays["marks"] = np.zeros(self.vocabulary, np.float32) if starts is None else starts
        sent = {name: placed.tensor for name, placed in staging.send(arrays).items()}
        x = self.factor(program, hidden, sent["rows"], count := len(sharpness))
        picked = self.pick(program, x, sent, places := len(asked["places"]))
        parts, joined = self._reduce(program, x, sent, picked)
        fields = staging.receive(joined, count, _FIELDS)
        target_logits, best = staging.receive(picked, places), []
        if (top := int(asked["top"][0])) > 1:
            best = [staging.receive(y, count, top) for y in self._best(program, x, parts, top)]

        def summary() -> Summary:
            most, total, first, moment, beaten, marked = np.hsplit(fields, _FIELDS)
            wanted = zip(EXTRAS, (moment, beaten[:, 0] + 1, marked), strict=True)
            own = [values for column, values in wanted if column in reductions.columns]
            return reductions.summary(most, total, target_logits, *best or (first, most), *own)

        return summary

    def factor(self, program: Direct, hidden: Tensor, picks: Tensor, count: int) -> Rows:
        form = TWO_TERMS if self.weights.scales else self.weights.form
        target = Rows.new(program, Count(count), self.depth, form)
        return move(program, Rows(hidden, Count(), self.depth), target, picks=picks)

    def pick(self, program: Direct, x: Rows, sent: dict[str, Tensor], count: int) -> Tensor:
        out, tile = program.new(entries := Count(count), 1), self._small
        program.launch(
            kernels.pick,
            Grid(entries, per=tile.rows, warps=tile.warps, stages=3),
            **factors(x, self.weights, self.bias),
            readings=sent["readings"],
            targets=sent["targets"],
            out=out,
            entries=entries,
            CAP=self.cap,
            BM=tile.rows,
        )
        return out

    def _reduce(
        self, program: Direct, x: Rows, sent: dict[str, Tensor], picked: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The summaries of the blocks, and of the rows."""
        parts = program.new(x.rows, _FIELDS * self._blocks)
        both: dict[str, Any] = {"parts": parts, "sharpness": sent["sharpness"]}
        extras = {}
        if "marks" in sent:
            extras = {"marks": sent["marks"], "targets": sent["targets"], "target_logits": picked}
        self._on_each_tile(program, kernels.reduce, x, **both, **extras)
        return parts, join(program, x.rows, self._blocks, extras=bool(extras), **both)

    def _best(self, program: Direct, x: Rows, parts: Tensor, top: int) -> list[Tensor]:
        """The ids of each row's top few, and their logits."""
        count, places = min(top, self._blocks), program.new(x.rows, self._blocks, "int32")
        blocks = power_of_two(self._blocks)
        at_once = max(_SORTED_NUMBERS // max(blocks, self.tile.columns), 1)
        both: dict[str, Any] = {
            "parts": parts,
            "places": places,
            "rows": x.rows,
            "count": Count(count),
        }
        both |= {"blocks": self._blocks, "BM": at_once, "BB": blocks}
        program.launch(kernels.choose, grid := Grid(x.rows, per=at_once, warps=8), **both)
        seen = self._look(program, x, places, count)
        ids, logits = program.new(x.rows, top, "int32"), program.new(x.rows, top)
        program.launch(
            kernels.merge,
            grid,
            **both,
            seen=seen,
            top_ids=ids,
            top_logits=logits,
            top=Count(top),
            width=self.vocabulary,
            BN=self.tile.columns,
        )
        return [ids, logits]

    def _look(self, program: Direct, x: Rows, places: Tensor, count: int) -> Tensor:
        seen = program.new(x.rows, count * self.tile.columns)
        self._on_each_tile(program, kernels.look, x, places=places, seen=seen, count=Count(count))
        return seen

    def _on_each_tile(self, program: Direct, kernel: Any, x: Rows, **arguments: Any) -> None:
        program.launch(
            kernel,
            each_tile(self.gpu, x.rows, self.vocabulary, self.tile),
            **factors(x, self.weights, self.bias) | arguments,
            rows=x.rows,
            width=self.vocabulary,
            CAP=self.cap,
            BM=self.tile.rows,
            BN=self.tile.columns,
        )

    def _parts(self, count: int, top: int, candidates: int = 0) -> list[slice]:
        step = max(self._room_bytes // (self._row_bytes(top) + 4 * candidates), 1)
        return [slice(at, at + step) for at in range(0, count, step)]

    def _row_bytes(self, top: int) -> int:
        """Of all the tensors that one entry may need."""
        top = min(top, self.vocabulary)
        seen = min(top, self._blocks) * self.tile.columns + 2 * top
        return 4 * (self.weights.stride + 2 + (_FIELDS + 1) * (self._blocks + 1) + seen)


def sharpness_of(temperatures: Doubles) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray((np.log2(np.e) / temperatures).clip(_FLOAT32.tiny, _FLOAT32.max), "f4")


def join(
    program: Direct, rows: Count, blocks: int, parts: Tensor, sharpness: Tensor, *, extras: bool
) -> Tensor:
    """The summaries of rows, from those of their blocks."""
    program.launch(
        kernels.summarise,
        Grid(rows, per=_JOINED_ROWS),
        parts=parts,
        sharpness=sharpness,
        out=(joined := program.new(rows, _FIELDS)),
        rows=rows,
        blocks=blocks,
        extras=Count(extras),
        BM=_JOINED_ROWS,
        BB=_JOINED_BLOCKS,
    )
    return joined
