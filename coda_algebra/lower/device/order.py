"""Which tiles of a GEMM a pair of blocks takes, and in what order."""

from __future__ import annotations

from cutlass import cute

from coda_algebra.lower.device.operands import BAND, GemmTiling
from coda_algebra.lower.device.ptx import Register, choose, divide, lesser

PAIR = 2  # blocks in a cluster, stacked along the rows
HALF = 64  # of a block's rows: what one instruction multiplies


def _bands(rows: Register) -> Register:
    return divide(rows + BAND - 1, BAND)[0]


def most_items(tiling: GemmTiling, rows: Register, across: int) -> Register:
    """How many pairs a GEMM can keep busy."""
    return _bands(rows) * (across if tiling.pingpong else 2 * across)


class Order:
    """A pair takes the work items in `range(first, stop, step)`.

    Items below `whole` are tiles. If the last wave of tiles would leave half of the pairs idle,
    its items are halves of tiles instead, which a block's first warp group multiplies alone.
    """

    def __init__(self, tiling: GemmTiling, rows: Register, across: int) -> None:
        self.tiling, self.bands, self.across = tiling, _bands(rows), across
        self.first, self.block = divide(cute.arch.block_idx()[0], PAIR)
        self.step = divide(cute.arch.grid_dim()[0], PAIR)[0]
        tiles, halved = self.bands * across, 0
        if not tiling.pingpong:
            last_wave = divide(tiles, self.step)[1]
            halved = choose(2 * last_wave <= self.step, last_wave, 0)
        self.whole, self.stop = tiles - halved, tiles + halved

    def locate(self, item: Register) -> tuple[Register, Register]:
        """This block's first row, and its tile's number across. Neighbours share operands in L2."""
        group, across, offset = self.tiling.group, self.across, self.block * self.tiling.rows
        if not self.tiling.pingpong:
            tile, half = divide(item - self.whole, 2)
            offset = choose(item < self.whole, offset, (half * PAIR + self.block) * HALF)
            item = choose(item < self.whole, item, self.whole + tile)
        lap, rest = divide(item, group * across)
        column, band = divide(rest, lesser(group, self.bands - lap * group))
        column = choose((lap & 1) == 0, column, across - 1 - column)
        return (lap * group + band) * BAND + offset, column
