"""The launches of SelfAttention."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from logitree_nodes.backends.cuda.gpu import DoesNotFit
from logitree_nodes.backends.cuda.metadata import TileList
from logitree_nodes.backends.cuda.nodes import Node
from logitree_nodes.backends.cuda.operators.base import Operator
from logitree_nodes.backends.cuda.program import Count, Grid, Tensor, power_of_two
from logitree_nodes.backends.cuda.rows import TWO_TERMS, Rows
from logitree_nodes.backends.cuda.tiles import AttentionTiles, Tile
from logitree_nodes.graphs.operators.self_attention import (
    AttentionAttributes,
    Operands,
    place_and_attend,
)
from logitree_nodes.kernels.cuda import attention, placing
from logitree_nodes.runtime.arrays import Array

_PLACED_NUMBERS = 512  # Of halves of heads, by one warp.
_KEYS = Operands._fields.index("keys")


class SelfAttention(Operator):
    body = staticmethod(place_and_attend)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._own, self._split = (
            AttentionAttributes(**self.attributes),
            int(self.precision == "float32"),
        )
        self._half = max(power_of_two(self._own.size) // 2, 8)

    @property
    def takes(self) -> str:
        return self.precision

    @property
    def widths(self) -> dict[int, int]:
        return {0: sum(self._own.widths)}

    @property
    def group(self) -> object:
        """The kernels lay a pool out in their own way."""
        return self._own.kv_heads, self._own.size

    @property
    def tried_tokens(self) -> int:
        is_long = self._own.attends and self._tiles.long
        return 9 + (self.gpu.tiles.long_stretch if is_long else 2 * self._tiles.short.columns)

    def gives(self, form: str) -> bool:
        return form != TWO_TERMS

    def on_trial(self) -> tuple[dict[str, Any], dict[int, Array]]:
        """A model's own gains may make such sharp scores of random rows that roundings decide,
        and its tables may be shorter than the check."""
        own, random, tokens = self._own, np.random.default_rng(0), self.tried_tokens
        angles = random.uniform(0, 7, (tokens, own.pairs))
        arrays = {f"{x}cosines": np.cos(angles) for x in ("", "moving_")}
        arrays |= {f"{x}sines": np.sin(angles) for x in ("", "moving_")}
        for name in "query_scale", "key_scale", "value_scale":
            arrays[name] = random.uniform(0.5, 1.5, own.size)
        arrays["query_factors"] = random.uniform(0.5, 1.5, (tokens, 1))
        weights = {Operands._fields.index(name): x.astype(np.float32) for name, x in arrays.items()}
        return {"scale": own.size**-0.5, "window": min(own.window, tokens * 2 // 3)}, weights

    def write(self, node: Node, rows: Rows, form: str) -> list[Rows | Tensor]:
        own, x, weight = self._own, self._x, self.weights.tensor
        pools = [node.pool(pool) if own.keeps else Tensor(pool) for pool in (x.keys, x.values)]
        dtype = "float16" if self._split else self.precision
        both = {
            "x": rows.data,
            "stride": rows.stride,
            "cosines": weight(x.cosines),
            "sines": weight(x.sines),
            "places": x.places and Tensor(x.places, "int64"),
            "keys": pools[0]._replace(dtype=dtype),
            "values": pools[1]._replace(dtype=dtype),
            "HEADS": own.kv_heads,
            "SIZE": own.size,
            "PAIRS": own.pairs,
            "INTERLEAVED": own.interleaved,
            "EPSILON": own.epsilon,
            "SPLIT": self._split,
            "BH": self._half,
        }
        if own.keeps:
            heads = max(_PLACED_NUMBERS // self._half, 1)
            node.launch(
                placing.place,
                Grid(rows.rows.scaled(own.kv_heads), per=heads, warps=1),
                key_gain=weight(x.key_scale),
                value_gain=weight(x.value_scale),
                slots=Tensor(x.slots, "int64"),
                tokens=rows.rows,
                start=own.attends * own.heads * own.size,
                BM=heads,
                **both,
            )
        mixed = [self._attend(node, rows, form, both)] if own.attends else []
        return [*mixed, *pools * own.keeps]

    def to_pool(self, place: int, array: Array) -> Array:
        heads = array.reshape(len(array), -1, self._own.size)[..., self._order(place)]
        if self._split:
            high = (heads / placing.HIGH.value).astype(np.float16)
            low = ((heads / placing.HIGH.value - high) / placing.LOW.value).astype(np.float16)
            heads = np.ascontiguousarray(np.concatenate([high, low], axis=2))
        return np.ascontiguousarray(heads).reshape(len(array), -1).view(array.dtype)

    def from_pool(self, place: int, array: Array) -> Array:
        heads = array.reshape(len(array), -1, self._own.size)
        if self._split:
            high, low = np.split(heads.view(np.float16).astype(np.float32), 2, axis=2)
            heads = (high + low * placing.LOW.value) * placing.HIGH.value
        return heads[..., self._order(place).argsort()].reshape(array.shape)

    def _attend(self, node: Node, rows: Rows, form: str, arguments: dict[str, Any]) -> Rows:
        own, x, weight = self._own, self._x, self.weights.tensor
        out = Rows.new(node, rows.rows, own.heads * own.size, form)
        group = own.heads // own.kv_heads
        for tile, wanted in self._tile_lists(group):
            (tiles, count), values = node.layout(wanted.name), min(2 * self._half, tile.values)
            programs = own.kv_heads * -(-own.size // values)
            node.launch(
                attention.attend,
                Grid(count, times=programs, warps=tile.warps, stages=tile.stages),
                gain=weight(x.query_scale),
                factors=weight(x.query_factors),
                tiles=tiles,
                paths=node.layout("paths")[0],
                shifts=node.layout("shifts")[0] if wanted.moved else None,
                moving_cosines=weight(x.moving_cosines) if wanted.moved else None,
                moving_sines=weight(x.moving_sines) if wanted.moved else None,
                out=out.data,
                out_stride=out.stride,
                scale=own.scale,
                window=Count(own.window) if own.window else None,
                GROUP=group,
                CAP=own.cap,
                BM=tile.rows,
                BN=tile.columns,
                BV=values,
                **arguments,
            )
        return out

    @property
    def _x(self) -> Operands[Any]:
        return Operands._make(self.operands[: len(Operands._fields)])

    def _tile_lists(self, group: int) -> Iterator[tuple[Tile, TileList]]:
        """Each stretch is on one of them."""
        (short, moved, long), bound = self._tiles, self.gpu.tiles.long_stretch
        unmoved = False if self._own.pairs else None
        if long:
            yield long, TileList(long.rows, group, unmoved, fewest=bound)
        yield short, TileList(short.rows, group, unmoved, below=bound if long else None)
        if self._own.pairs:
            yield moved, TileList(moved.rows, group, True)

    @property
    def _tiles(self) -> AttentionTiles:
        for (size, terms), tiles in self.gpu.tiles.attention.items():
            if self._own.size <= size and terms == 1 + self._split:
                return tiles
        raise DoesNotFit(f"has no tile for heads of {self._own.size}")

    def _order(self, place: int) -> Array:
        """Of a head's dimensions in a pool, as `placing.halves` has them."""
        size, pairs = self._own.size, self._own.pairs if place == _KEYS else 0
        if pairs and self._own.interleaved:
            return np.asarray(np.r_[0:size:2, 1:size:2])
        middle = (size + 1) // 2 + pairs
        return np.asarray(np.r_[:pairs, 2 * pairs : middle, pairs : 2 * pairs, middle:size])
