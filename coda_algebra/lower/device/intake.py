"""How a warp of a GEMM reads its epilogue's tiles, from the middle of the mainloop on.

A load takes long while the other group's mainloop runs, and there are few slots. So the first boxes
move on into spare registers before the epilogue starts, and the rest come at an even pace.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from cutlass import Int32

from coda_algebra.lower.device.operands import Staging, Tile
from coda_algebra.lower.device.ptx import Register, divide, variables, when
from coda_algebra.lower.device.staging import Route, Warp, Words, boxes, count_words, unpacked
from coda_algebra.lower.device.values import Value


def _held(staging: Staging, tiles: Sequence[Tile], chunks: int) -> list[int]:
    """The registers that each of the first boxes takes."""
    sizes = [count_words(tile) for tile, _ in boxes(tiles)] * chunks
    return sizes[: bisect.bisect_right(list(itertools.accumulate(sizes)), staging.held)]


def comes_early(staging: Staging, tiles: Sequence[Tile], chunks: int) -> bool:
    """Whether every box is requested before the mainloop ends."""
    return len(_held(staging, tiles, chunks)) + staging.loads >= len(boxes(tiles)) * chunks


class Intake:
    """Creating it starts the loads along a route of `chunks` chunks."""

    def __init__(self, warp: Warp, tiles: Sequence[Tile], route: Route, chunks: int) -> None:
        self.warp, self.tiles, self.route, self.chunks = warp, tiles, route, chunks
        self.each = len(boxes(tiles))
        self.total = self.each * chunks
        self.held = [variables(*[Int32(0)] * n) for n in _held(warp.staging, tiles, chunks)]
        self.fetched: list[Words] = []
        warp.prime(tiles, route)

    def _batches(self, start: int, stop: int) -> list[range]:
        slots = self.warp.staging.loads or 1
        return [range(i, min(i + slots, stop)) for i in range(start, stop, slots)]

    def at_stage(self, stage: Register, depth: Register) -> None:
        """Call it in each of the mainloop's stages."""
        early = self._batches(0, len(self.held))
        for turn, batch in enumerate(early, 1):
            with when(stage == divide(turn * depth, len(early) + 1)[0]):
                for i, words in zip(
                    batch, self.warp.fetch(self.tiles, self.route, batch), strict=True
                ):
                    for k, word in enumerate(words):
                        self.held[i][k] = word

    def take(self, chunk: int) -> dict[Tile, Value]:
        """Call it for each chunk in turn, after the mainloop."""
        if not chunk:
            self.fetched = [[cells[k] for k in range(cells.shape)] for cells in self.held]
        wanted, late = (chunk + 1) * self.each, self._batches(len(self.held), self.total)
        if self.held and late and chunk:  # by now, the first chunk has freed its registers
            wanted = max(wanted, late[chunk * len(late) // self.chunks].stop)
        for batch in self._batches(len(self.fetched), wanted):
            self.fetched += self.warp.fetch(self.tiles, self.route, batch)
        if chunk == self.chunks - 1:
            self.warp.counts[0] += self.total
        return unpacked(self.tiles, self.fetched[chunk * self.each : (chunk + 1) * self.each])
