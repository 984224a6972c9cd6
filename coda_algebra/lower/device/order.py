"""Which tiles of a GEMM a pair of blocks takes, and in what order.

Multiprocessors are grouped into GPCs of up to nine pairs. If the pairs of one GPC ask for the same
rows at the same time, L2 merges their requests. So each GPC takes a run of tiles across one band.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cutlass import Boolean, Int32, cute

from coda_algebra.lower.device.operands import BAND, IN_RUNS, PAIRS, RUN, GemmTiling, leading_stages
from coda_algebra.lower.device.ptx import (
    Register,
    choose,
    divide,
    greater,
    lesser,
    repeat,
    variables,
)

PAIR = 2  # blocks in a cluster, stacked along the rows
HALF = 64  # of a block's rows: what one instruction multiplies
_SPARE = PAIRS - IN_RUNS
_SLOTS = 256  # more than a wave has blocks


def _rank(pair: Register) -> Register:
    """Renumber a full grid's pairs by their GPCs. Only speed depends on where they really are.

    An idle H100 starts four stray pairs, then deals four rounds to its eight GPCs, four more to
    all but the first, and two spare pairs.
    """
    early, late = divide(pair + 4, RUN), divide(pair + 20, RUN - 1)
    dealt = choose(pair < 36, early[1] * RUN + early[0] - 1, (late[1] + 1) * RUN + late[0] - 4)
    return choose(pair < 4, pair + 4, choose(pair < IN_RUNS, dealt, pair))


class Work(NamedTuple):
    """A block's share of a work item."""

    row: Register
    column: Register  # the tile's number across
    half: Register = False  # it has 64 rows, which the first warp group multiplies alone
    lead: Register = 0  # if not 0, one pair sums this many first stages, and another the rest
    leads: Register = None  # whether this is the pair with the first stages
    slot: Register = 0  # where the two blocks meet

    def stages(self, product: int, depth: Register) -> tuple[Register, Register]:
        """The first of a product's stages that it takes, and their count."""
        if self.leads is None:
            return 0, depth
        lead = Int32(0) if product else self.lead
        return choose(self.leads, Int32(0), lead), choose(self.leads, lead, depth - lead)

    def packed(self) -> list[Register]:
        """Two words, and a third with a relay."""
        row = self.row + choose(self.half, Int32(1), 0)
        if self.leads is None:
            return [row, self.column]
        return [row + choose(self.leads, Int32(2), 0), self.column, self.lead * _SLOTS + self.slot]

    @staticmethod
    def unpacked(tiling: GemmTiling, row: Register, column: Register, *relay: Register) -> Work:
        work = Work(row & -HALF, column, not tiling.pingpong and (row & 1) != 0)
        if not relay:
            return work
        lead, slot = divide(relay[0], _SLOTS)
        return work._replace(lead=lead, leads=(row & 2) != 0, slot=slot)


class Order:
    """A pair takes the work items in `range(first, stop, step)`. An item is a tile, or part of one.

    If the last wave of tiles would leave half of the pairs idle, its items are halves of tiles.
    With a relay, each pair that is still idle leads several of that wave's items. `depths` are
    the stages of a tile's first product, and those of all its products.
    """

    def __init__(
        self, tiling: GemmTiling, across: int, block: Register, blocks: Register, rows: Register,
        *depths: Register,
    ) -> None:  # fmt: skip
        self.tiling, self.bands, self.across = tiling, divide(rows + BAND - 1, BAND)[0], across
        pair, self.block = divide(block, PAIR)
        pairs, self.tiles = divide(blocks, PAIR)[0], self.bands * across
        items = self.tiles if tiling.pingpong else 2 * self.tiles
        aligned = (pairs == PAIRS) & (items <= divide(items + pairs - 1, pairs)[0] * IN_RUNS)
        self.lead = self._lead(pairs, *depths) if tiling.relay else 0
        self.step = choose(aligned & (self.lead == 0), pairs - _SPARE, pairs)
        left_over, self.busy = self._last_wave(self.step)
        self.last, self.halved = self.tiles - left_over, self.busy != left_over
        rank = choose(pairs >= IN_RUNS, _rank(pair), pair)
        self.stop = self.last + self.busy
        if tiling.relay:
            turns = divide(self.step - 1 - rank + self.busy, greater(self.step - self.busy, 1))[0]
            leads = (self.lead > 0) & (rank >= self.busy)
            self.stop = choose(leads, self.last + turns * self.step, self.stop)
        self.first = choose(rank < self.step, rank, self.stop)

    def _last_wave(self, pairs: Register) -> tuple[Register, Register]:
        """The tiles that are left over after the full waves, and the items that they make."""
        tiles = divide(self.tiles, pairs)[1]
        if self.tiling.pingpong:
            return tiles, tiles
        return tiles, choose(2 * tiles <= pairs, 2 * tiles, tiles)

    def _lead(self, pairs: Register, first: Register, depth: Register) -> Register:
        tiles, busy = self._last_wave(pairs)
        handover = choose(busy == tiles, Int32(1), 2) * self.tiling.handover  # halves are quicker
        lead = lesser(leading_stages(depth, busy, greater(pairs - busy, 1), handover), first - 1)
        pays = (lead > 2 * handover) & (busy > 0) & (busy < pairs) & (pairs <= PAIRS)
        return choose(pays, lead, 0)

    def work(self, item: Register) -> Work:
        """What this block does for an item."""
        if not self.tiling.relay:
            return Work(*self._locate(item))
        late = item >= self.last
        turn, rank = divide(item - self.last, self.step)
        leads = late & (rank >= self.busy)
        own = choose(leads, turn * (self.step - self.busy) + rank - self.busy, item - self.last)
        lead, slot = (choose(late, x, 0) for x in (self.lead, own * PAIR + self.block))
        return Work(*self._locate(self.last + own), lead, leads, slot)

    def _locate(self, item: Register) -> tuple[Register, Register, Register]:
        number, offset = self._in_runs(item), self.block * self.tiling.rows
        is_half = not self.tiling.pingpong and self.halved & (item >= self.last)
        if not self.tiling.pingpong:
            tile, half = divide(item - self.last, 2)
            offset = choose(is_half, (half * PAIR + self.block) * HALF, offset)
            number = choose(is_half, self.last + tile, number)
        width = self.tiling.slab
        last = max(1, round(self.across / width)) - 1  # it takes the tiles that are left over
        slab = lesser(divide(number, width * greater(self.bands, 1))[0], last)
        own = choose(slab == last, self.across - slab * width, width)
        band, column = divide(number - slab * width * self.bands, own)
        band = choose((slab & 1) == 0, band, self.bands - 1 - band)
        return band * BAND + offset, slab * width + column, is_half

    def _in_runs(self, item: Register) -> Register:
        """Give the spare pairs a run of their own over several waves, so the rest stay aligned."""
        waves = RUN // _SPARE
        (wave, rank), full = divide(item, PAIRS), divide(self.last, PAIRS)[0]
        turn = divide(wave, waves)[1]
        spare = (lesser(waves, full - wave + turn) - 1) * IN_RUNS + turn * _SPARE
        number = (wave - turn) * PAIRS + rank + choose(rank < IN_RUNS, turn * IN_RUNS, spare)
        return choose((self.step == PAIRS) & (wave < full), number, item)


def rounds(
    tiling: GemmTiling, across: int, sizes: list[Register], takes_halves: Register = True
) -> Iterator[tuple[Register, Callable[[Register], Work]]]:
    """This block's work, up to 32 items at a time: their count, and a function that gives each.

    `sizes` are the rows and the depths. Each lane works out one item, and the order is built anew
    in each round, so that it takes no registers from an epilogue.
    """
    state = variables(Int32(0), Int32(32))  # items done, and those of the last round
    for _ in repeat(lambda: state[1] == 32):
        given = [cute.arch.block_idx()[0], cute.arch.grid_dim()[0], *sizes]
        anew = [x if isinstance(x, int) else cute.arch.make_warp_uniform(x) for x in given]
        order = Order(tiling, across, *anew)
        item = order.first + (state[0] + cute.arch.lane_idx()) * order.step
        own = order.work(item)
        exists = (item < order.stop) & choose(own.half, Boolean(takes_halves), True)
        state[0] += 32
        state[1] = cute.arch.popc(cute.arch.vote_ballot_sync(exists))
        words = own.packed()

        def work(lane: Register, words: list[Register] = words) -> Work:
            return Work.unpacked(tiling, *(cute.arch.shuffle_sync(x, lane) for x in words))

        yield state[1], work
