"""The tiles of each generation of GPU. Nothing is tuned at run time, which could change the bits.

A tile's rows change no sum, so a kernel may have several. Attention's columns, which are keys, are
the same in all tiles that one token may meet.

Each is a large one that fits, and that spills no register: `make test-compiled` holds both. Only
the H100's for products and for heads of up to 128 were chosen by their time on a GPU. There,
attention's long tile is up to 14% faster with 4 warps and 3 stages, but then spills.
"""

from typing import NamedTuple

OLDEST = 80  # The A100's compute capability.


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    values: int = 128  # How much of a head attention mixes in one program.


class AttentionTiles(NamedTuple):
    short: Tile
    moved: Tile  # For tokens that see keys which have moved.
    long: Tile | None = None


class Tiles(NamedTuple):
    products: tuple[Tile, Tile, Tile]  # By their terms, from 1. All have the same rows.
    few_rows: tuple[Tile, Tile, Tile]  # For when those would leave most processors idle.
    attention: dict[tuple[int, int], AttentionTiles]  # By the largest head, and a key's terms.
    head: Tile | None = None  # In 16 bits, if that product's leaves it too few registers.
    two_heads: tuple[Tile, Tile] = Tile(128, 64, 8, 3), Tile(64, 64, 8, 2)  # 16 bits, and more.
    copy_engine: bool = False  # Writes the products' results.
    long_stretch: int = 512  # The fewest tokens that take attention's long tile.


_HOPPER = Tiles(
    products=(Tile(128, 256, 8, 4), Tile(128, 128, 8, 4), Tile(128, 128, 8, 3)),
    few_rows=(Tile(64, 64, 4, 6), Tile(64, 64, 4, 4), Tile(64, 64, 4, 3)),
    attention={
        (128, 1): AttentionTiles(Tile(64, 64, 4, 5), Tile(64, 64, 4, 1), Tile(128, 64, 8, 5)),
        (256, 1): AttentionTiles(Tile(64, 64, 4, 3), Tile(64, 32, 4, 1), Tile(128, 64, 8, 3)),
        (512, 1): AttentionTiles(Tile(64, 16, 4, 3), Tile(64, 16, 4, 1)),
        (128, 2): AttentionTiles(Tile(64, 32, 4, 3), Tile(64, 32, 4, 1), Tile(128, 32, 8, 5)),
        (256, 2): AttentionTiles(Tile(64, 32, 4, 3), Tile(16, 16, 4, 1)),
        (512, 2): AttentionTiles(Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
    },
    two_heads=(Tile(128, 128, 8, 4), Tile(128, 64, 8, 3)),
    copy_engine=True,
)
_BLACKWELL = _HOPPER._replace(  # Its tiles of 64 and of 128 rows need not add in one order.
    products=(Tile(128, 256, 8, 3), *_HOPPER.products[1:]),
    attention={size: tiles._replace(long=None) for size, tiles in _HOPPER.attention.items()},
)
_A100 = Tiles(
    products=(Tile(128, 256, 8, 3), Tile(128, 64, 8, 3), Tile(128, 64, 8, 3)),
    few_rows=(Tile(32, 64, 4, 4), Tile(32, 64, 4, 3), Tile(32, 64, 4, 3)),
    attention={
        (128, 1): AttentionTiles(Tile(64, 64, 4, 3), Tile(64, 32, 4, 1)),
        (256, 1): AttentionTiles(Tile(64, 16, 4, 3, 256), Tile(32, 16, 4, 1)),
        (512, 1): AttentionTiles(Tile(32, 16, 4, 2, 256), Tile(16, 16, 8, 2)),
        (128, 2): AttentionTiles(Tile(32, 32, 4, 3), Tile(32, 16, 4, 1)),
        (256, 2): AttentionTiles(Tile(32, 16, 4, 2), Tile(16, 16, 8, 1)),
        (512, 2): AttentionTiles(Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
    },
    head=Tile(128, 128, 8, 3),
)
_SMALLER = _A100._replace(products=(Tile(128, 128, 8, 3), *_A100.products[1:]))  # In 99 KB.
_GENERATIONS = {80: _A100, 90: _HOPPER, 100: _BLACKWELL, 103: _BLACKWELL}


def tiles_for(capability: int) -> Tiles:
    return _GENERATIONS.get(capability, _SMALLER)
