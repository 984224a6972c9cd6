"""Which tiles of a GEMM a pair of blocks takes, and in what order.

Multiprocessors are grouped into GPCs of up to nine pairs. If the pairs of one GPC ask for the same
rows at the same time, L2 merges their requests. So each GPC takes a run of tiles across one band.
"""

from __future__ import annotations

from cutlass import cute

from coda_algebra.lower.device.operands import BAND, PAIRS, RUN, GemmTiling
from coda_algebra.lower.device.ptx import Register, choose, divide, lesser

PAIR = 2  # blocks in a cluster, stacked along the rows
HALF = 64  # of a block's rows: what one instruction multiplies
IN_RUNS = RUN * RUN  # pairs that have a place in a run
_SPARE = PAIRS - IN_RUNS


def _bands(rows: Register) -> Register:
    return divide(rows + BAND - 1, BAND)[0]


def most_items(tiling: GemmTiling, rows: Register, across: int) -> Register:
    """How many pairs a GEMM can keep busy."""
    return _bands(rows) * (across if tiling.pingpong else 2 * across)


def _rank(pair: Register) -> Register:
    """Renumber a full grid's pairs by their GPCs. Only speed depends on where they really are.

    An idle H100 starts four stray pairs, then deals four rounds to its eight GPCs, four more to
    all but the first, and two spare pairs.
    """
    early, late = divide(pair + 4, RUN), divide(pair + 20, RUN - 1)
    dealt = choose(pair < 36, early[1] * RUN + early[0] - 1, (late[1] + 1) * RUN + late[0] - 4)
    return choose(pair < 4, pair + 4, choose(pair < IN_RUNS, dealt, pair))


class Order:
    """A pair takes the work items in `range(first, stop, step)`.

    Items below `whole` are tiles. If the last wave of tiles would leave half of the pairs idle,
    its items are halves of tiles instead, which a block's first warp group multiplies alone.
    """

    def __init__(self, tiling: GemmTiling, rows: Register, across: int) -> None:
        self.tiling, self.bands, self.across = tiling, _bands(rows), across
        pair, self.block = divide(cute.arch.block_idx()[0], PAIR)
        pairs = divide(cute.arch.grid_dim()[0], PAIR)[0]
        items = most_items(tiling, rows, across)
        waves = divide(items + pairs - 1, pairs)[0]
        self.step = choose((pairs == PAIRS) & (items <= waves * IN_RUNS), pairs - _SPARE, pairs)
        tiles, halved = self.bands * across, 0
        if not tiling.pingpong:
            last_wave = divide(tiles, self.step)[1]
            halved = choose(2 * last_wave <= self.step, last_wave, 0)
        self.whole, self.stop = tiles - halved, tiles + halved
        rank = choose(pairs >= IN_RUNS, _rank(pair), pair)
        self.first = choose(rank < self.step, rank, self.stop)

    def locate(self, item: Register) -> tuple[Register, Register]:
        """This block's first row, and its tile's number across."""
        number, offset = self._in_runs(item), self.block * self.tiling.rows
        if not self.tiling.pingpong:
            tile, half = divide(item - self.whole, 2)
            offset = choose(item < self.whole, offset, (half * PAIR + self.block) * HALF)
            number = choose(item < self.whole, number, self.whole + tile)
        width = self.tiling.slab
        last = max(1, round(self.across / width)) - 1  # it takes the tiles that are left over
        slab = lesser(divide(number, width * self.bands)[0], last)
        own = choose(slab == last, self.across - slab * width, width)
        band, column = divide(number - slab * width * self.bands, own)
        band = choose((slab & 1) == 0, band, self.bands - 1 - band)
        return band * BAND + offset, slab * width + column

    def _in_runs(self, item: Register) -> Register:
        """Give the spare pairs a run of their own over several waves, so the rest stay aligned."""
        waves = RUN // _SPARE
        (wave, rank), full = divide(item, PAIRS), divide(self.whole, PAIRS)[0]
        turn = divide(wave, waves)[1]
        spare = (lesser(waves, full - wave + turn) - 1) * IN_RUNS + turn * _SPARE
        number = (wave - turn) * PAIRS + rank + choose(rank < IN_RUNS, turn * IN_RUNS, spare)
        return choose((self.step == PAIRS) & (wave < full), number, item)
