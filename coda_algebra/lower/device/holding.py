"""A warp's boxes wait in spare registers, so that they move during a mainloop.

There are few slots, a load takes long, and a GPC's blocks all store at the same time. So a tile's
last boxes leave during the next tile's mainloop, whose first boxes then take their registers.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Int32

from coda_algebra.lower.device.operands import Segment, Staging, Tile
from coda_algebra.lower.device.ptx import Register, variables, when
from coda_algebra.lower.device.staging import (
    Box,
    Place,
    Warp,
    Words,
    batches,
    boxes,
    count_words,
    packed,
    unpacked,
)
from coda_algebra.lower.device.strip import loaded_tiles
from coda_algebra.lower.device.values import Value


def _cells(staging: Staging, listed: Sequence[tuple[Tile, int]]) -> list[range]:
    """The spare registers of each box, for as many as fit."""
    edges = [0, *itertools.accumulate(count_words(tile) for tile, _ in listed)]
    fitting = edges[: bisect.bisect_right(edges, staging.held)]
    return list(itertools.starmap(range, itertools.pairwise(fitting)))


def comes_early(staging: Staging, tiles: Sequence[Tile], chunks: int) -> bool:
    """Whether every box is requested before the mainloop ends."""
    listed = boxes(tiles) * chunks
    return len(_cells(staging, listed)) + staging.loads >= len(listed)


class Holder:
    """Moves the boxes of a segment's tiles, each of `chunks` chunks.

    With `lags`, the warp's next tile must be of the same segment, and `drain` must follow the last.
    """

    def __init__(self, warp: Warp, segment: Segment, chunks: int, spare: Any, lags: bool) -> None:
        self.warp, self.chunks, self.spare, staging = warp, chunks, spare, warp.staging
        self.tiles = loaded_tiles(segment)
        self.each = len(boxes(self.tiles))
        self.early = _cells(staging, boxes(self.tiles) * chunks)
        self.stored = boxes([x for x in segment.writes if isinstance(x, Tile)])
        outgoing = self.stored * chunks
        last = _cells(staging, outgoing[staging.stores :][::-1] if lags else [])
        self.late = dict(enumerate(reversed(last), len(outgoing) - len(last)))
        self.owed = variables(Int32(-1), Int32(0))  # the late boxes' row, and their tile's chunk

    def start(self, places: Sequence[Place]) -> None:
        """Start the loads of a tile."""
        self.places, self.route = places, dict(enumerate(places)).get
        self.fetched: list[Words] = []
        self.warp.prime(self.tiles, self.route)
        self.turn = variables(Int32(1))

    def at_stage(self, stage: Register, depth: Register) -> None:
        """Call it in each of the mainloop's stages."""
        moves: list[Callable[[], None]] = [
            *(functools.partial(self._release, x) for x in self._late_batches()),
            *(functools.partial(self._hold, x) for x in self._batches(0, len(self.early))),
        ]
        reached = (stage + 1) * (len(moves) + 1)
        with when(bool(moves) and self.turn[0] * depth < reached):
            for turn, move in enumerate(moves, 1):
                with when((self.turn[0] == turn) & (turn * depth < reached)):
                    move()
                    self.turn[0] += 1

    def take(self, chunk: int) -> dict[Tile, Value]:
        """Call it for each chunk in turn, after the mainloop. The other boxes come evenly."""
        if not chunk:
            self.fetched = [[self.spare[k] for k in cells] for cells in self.early]
        total, wanted = self.each * self.chunks, (chunk + 1) * self.each
        others = self._batches(len(self.early), total)
        if self.early and others and chunk:  # by now, the first chunk has freed its registers
            wanted = max(wanted, others[chunk * len(others) // self.chunks][-1] + 1)
        for batch in self._batches(len(self.fetched), wanted):
            self.fetched += self.warp.fetch(self.tiles, self.route, batch)
        if chunk == self.chunks - 1:
            self.warp.counts[0] += total
        return unpacked(self.tiles, self.fetched[chunk * self.each : (chunk + 1) * self.each])

    def give(self, chunk: int, values: dict[Tile, Value]) -> None:
        """Store a chunk's results, or hold them."""
        numbered = dict(enumerate(packed(values, self.places[chunk]), chunk * len(self.stored)))
        self.warp.send([box for i, box in numbered.items() if i not in self.late])
        for i in (i for i in numbered if i in self.late):
            self._keep(self.late[i], numbered[i].words)
            self.owed[0], self.owed[1] = self.places[0][:2]

    def abandon(self) -> None:
        """Call it after the mainloop, if another warp finishes the tile."""
        staging = self.warp.staging
        requested = min(self.each * self.chunks, len(self.early) + staging.loads)
        for i in range(len(self.early), requested):
            self.warp.arrival(i)
        self.warp.counts[0] += requested
        self.owed[0] = Int32(-1)

    def drain(self) -> None:
        for batch in self._late_batches():
            self._release(batch)

    def _batches(self, start: int, stop: int) -> list[Sequence[int]]:
        return list(batches(range(start, stop), self.warp.staging.loads or 1))

    def _late_batches(self) -> list[Sequence[int]]:
        return list(batches(list(self.late), self.warp.staging.stores or 1))

    def _keep(self, cells: range, words: Words) -> None:
        for k, word in zip(cells, words, strict=True):
            self.spare[k] = word

    def _hold(self, batch: Sequence[int]) -> None:
        for i, words in zip(batch, self.warp.fetch(self.tiles, self.route, batch), strict=True):
            self._keep(self.early[i], words)

    def _release(self, batch: Sequence[int]) -> None:
        def box(number: int) -> Box:
            chunk, i = divmod(number, len(self.stored))
            words = [self.spare[k] for k in self.late[number]]
            return Box(*self.stored[i], Place(self.owed[0], self.owed[1] + chunk), words)

        with when(self.owed[0] >= 0):
            self.warp.send(list(map(box, batch)))
