"""A warp's own path between global memory and registers: TMA boxes through two rings of slots.

Warps never wait for each other here, so an epilogue has no block-wide barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint8, cute

from coda_algebra.lower.device.arguments import Arguments
from coda_algebra.lower.device.operands import ITEM_BYTES, STRIP, Staging, Tile
from coda_algebra.lower.device.ptx import (
    Register,
    asm,
    choose,
    divide,
    load_words,
    pack,
    store_words,
    unpack,
    variables,
    when,
)
from coda_algebra.lower.device.values import Value

_LOAD = (
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$4], {size};\n"
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    ".L2::cache_hint [$0], [$1, {{$2, $3}}], [$4], $5;"
)
_COPY = "cp.async.cg.shared.global [$0], [$1], 16;"
_EXPECT_COPIES = "cp.async.mbarrier.arrive.shared::cta.b64 [$0];"
_COPIES_ISSUED = "mbarrier.arrive.shared::cta.b64 _, [$0];"
_EVICT_NORMAL, _EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48  # what `createpolicy` gives
_STORE = (
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [$1, {$2, $3}], [$0], $4;"
)
_ADD = "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [$1, {$2, $3}], [$0];"
_LOAD_MATRIX = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
_STORE_MATRIX = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"


class Place(NamedTuple):
    """A chunk: its first row, its number along the row, and whether it exists."""

    row: Register
    chunk: Register
    exists: Register = True


Route = Callable[[int], Place | None]
"""The chunk that a warp visits so many steps from now, or None if it is known to have stopped."""

Words = list[Register]
"""A thread's share of a box, still packed: its upper row, and then its lower one."""


class Box(NamedTuple):
    """Results on their way out: a chunk of a tile, from its column `start` on."""

    tile: Tile
    start: int
    place: Place
    words: Words


def boxes(tiles: Sequence[Tile]) -> list[tuple[Tile, int]]:
    return [(tile, start) for tile in tiles for start in range(0, tile.stored, tile.box)]


def batches(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[i : i + size] for i in range(0, len(items), size))


def _piece_bytes(tile: Tile) -> int:
    return min(tile.run * ITEM_BYTES[tile.dtype], 16)


def count_words(tile: Tile) -> int:
    """How many `Words` a box has. A piece of less than four bytes takes a whole one."""
    return tile.box_bytes // 2 // min(4, _piece_bytes(tile))


def unpacked(tiles: Sequence[Tile], fetched: Sequence[Words]) -> dict[Tile, Value]:
    """The values in one chunk's boxes."""
    found = {tile: Value([[], []]) for tile in tiles}
    for (tile, _), words in zip(boxes(tiles), fetched, strict=True):
        size = _piece_bytes(tile)
        for row, own in zip(found[tile].rows, batches(words, len(words) // 2), strict=True):
            for piece in batches(own, -(-size // 4)):
                row += unpack(piece, tile.dtype)[: size // ITEM_BYTES[tile.dtype]]
    return found


def packed(values: dict[Tile, Value], place: Place) -> list[Box]:
    """One chunk's values in boxes."""
    found = []
    for tile, start in boxes(list(values)):
        rows = (values[tile].row(r)[start // 4 : (start + tile.box) // 4] for r in range(2))
        count = _piece_bytes(tile) // ITEM_BYTES[tile.dtype]
        words = [word for row in rows for x in batches(row, count) for word in pack(x, tile.dtype)]
        found.append(Box(tile, start, place, words))
    return found


class Warp:
    """One warp's slots. Create it before the block's first barrier."""

    def __init__(
        self, arguments: Arguments, staging: Staging, smem: Any, warps: int, index: Register
    ) -> None:
        self.arguments, self.staging = arguments, staging
        self.lane = cute.arch.lane_idx()
        self.line, self.quad = divide(self.lane, 4)
        if staging.bytes:
            slots = smem.allocate_array(Uint8, warps * staging.bytes, byte_alignment=1024)
            self.slots = Int32(slots.toint()) + index * staging.bytes
        if staging.loads:
            barriers = smem.allocate_array(Int64, warps * staging.loads, byte_alignment=8)
            self.barriers = barriers + index * staging.loads
            with when((index < warps) & (self.lane < staging.loads)):
                cute.arch.mbarrier_init(self.barriers + self.lane, 1)
            cute.arch.mbarrier_init_fence()
        self.counts = variables(Int32(0), Int32(0))  # boxes taken, boxes sent

    def _coordinates(self, tile: Tile, start: int, place: Place) -> list[Register]:
        row = place.row
        if tile.cyclic:
            row = divide(row, self.arguments.buffers[tile.buffer].rows)[1]
        column = self._first_column(tile, start, place)
        return [self.arguments.descriptors[tile], column, Int32(row)]

    @staticmethod
    def _first_column(tile: Tile, start: int, place: Place) -> Register:
        return Int32(start if tile.period else place.chunk * tile.chunk + start)

    @staticmethod
    def _policy(evicts: Register) -> Register:
        return choose(evicts, Int64(_EVICT_FIRST), Int64(_EVICT_NORMAL))

    def _request(self, tiles: Sequence[Tile], route: Route, ahead: int) -> None:
        """Start loading the box that comes `ahead` boxes after the current chunk's first."""
        listed = boxes(tiles)
        place = route(ahead // len(listed))
        if place is not None:
            tile, start = listed[ahead % len(listed)]
            slot = divide(self.counts[0] + ahead, self.staging.loads)[1]
            target = self.slots + slot * self.staging.slot_bytes
            barrier = Int32((self.barriers + slot).toint())
            (self._gather if tile.scattered else self._load)(tile, start, place, target, barrier)

    def _load(
        self, tile: Tile, start: int, place: Place, slot: Register, barrier: Register
    ) -> None:
        if tile.adds:  # TMA gives zeros for rows that do not exist
            place = place._replace(row=choose(self.arguments.continues, place.row, -STRIP))
        descriptor, column, row = self._coordinates(tile, start, place)
        evicts = self.staging.evicts and not (tile.period or tile.cyclic)
        # L2 fetches whole lines, so the box that ends a line is the last to need it.
        is_last = evicts and ((column + tile.box) * ITEM_BYTES[tile.dtype] & 127) == 0
        operands = descriptor, column, row, barrier, self._policy(is_last)
        with when(place.exists), cute.arch.elect_one():
            asm(_LOAD.format(size=STRIP * tile.box_bytes), [], slot, *operands)

    def _gather(
        self, tile: Tile, start: int, place: Place, slot: Register, barrier: Register
    ) -> None:
        """TMA cannot take rows from anywhere, so two threads share the pieces of each."""
        buffer, size = self.arguments.buffers[tile.buffer], ITEM_BYTES[tile.dtype]
        line, side = divide(self.lane, 2)
        with when(place.exists):
            row = self.arguments.source(place.row + line)
            for byte in (side * 16 + first for first in range(0, tile.box_bytes, 32)):
                column = self._first_column(tile, start, place) + divide(byte, size)[0]
                with when((byte < tile.box_bytes) & (column < tile.width)):
                    address = buffer.address(tile.dtype, row, tile.column + column)
                    asm(_COPY, [], slot + self._swizzled(tile, line, byte), address)
            asm(_EXPECT_COPIES, [], barrier)
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                asm(_COPIES_ISSUED, [], barrier)

    def prime(self, tiles: Sequence[Tile], route: Route) -> None:
        """Fill the load slots with the route's first boxes."""
        for ahead in range(self.staging.loads if tiles else 0):
            self._request(tiles, route, ahead)

    def arrival(self, ahead: int) -> Register:
        """Wait for a box that was requested, and return its slot's address."""
        lap, slot = divide(self.counts[0] + ahead, self.staging.loads)
        cute.arch.mbarrier_wait(self.barriers + slot, lap & 1)
        return self.slots + slot * self.staging.slot_bytes

    def fetch(self, tiles: Sequence[Tile], route: Route, batch: Sequence[int]) -> list[Words]:
        """Read some boxes, counted from the current chunk's first, and refill their slots."""
        listed = boxes(tiles)
        found = [self._read(listed[i % len(listed)][0], self.arrival(i)) for i in batch]
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        for i in batch:
            self._request(tiles, route, i + self.staging.loads)
        return found

    def take(self, tiles: Sequence[Tile], route: Route) -> dict[Tile, Value]:
        """Read the current chunk of each tile."""
        numbers = range(len(boxes(tiles)))
        fetched = (self.fetch(tiles, route, x) for x in batches(numbers, self.staging.loads or 1))
        found = unpacked(tiles, [words for batch in fetched for words in batch])
        self.counts[0] += len(numbers)
        return found

    def send(self, listed: Sequence[Box]) -> None:
        """Write boxes."""
        slots = self.staging.stores
        # The last chunk's boxes have left while this one was computed, so one may fill the ring.
        for batch in batches(listed, max(1, slots if len(listed) <= slots else slots // 2)):
            cute.arch.cp_async_bulk_wait_group(slots - len(batch), read=True)
            cute.arch.sync_warp()
            sources = []
            for i, box in enumerate(batch):
                slot = self.staging.loads + divide(self.counts[1] + i, slots)[1]
                sources.append(self.slots + slot * self.staging.slot_bytes)
                self._write(box.tile, sources[-1], box.words)
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            for source, (tile, start, place, _) in zip(sources, batch, strict=True):
                operands = self._coordinates(tile, start, place)
                adds = tile.adds and not tile.low
                stores = self.arguments.continues ^ Boolean(True) if adds else True
                with when(stores), cute.arch.elect_one():
                    asm(_STORE, [], source, *operands, self._policy(self.staging.evicts))
                if adds:
                    with when(self.arguments.continues), cute.arch.elect_one():
                        asm(_ADD, [], source, *operands)
                cute.arch.cp_async_bulk_commit_group()
            self.counts[1] += len(batch)

    def drain(self) -> None:
        """Keep shared memory alive until the last boxes have left it."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    @staticmethod
    def _swizzled(tile: Tile, row: Register, byte: Register) -> Register:
        """TMA's layout of a box: bits 7 and up of an offset flip the bits from 4 up."""
        start = row * tile.box_bytes
        return start ^ (((start >> 7) & (tile.box_bytes // 16 - 1)) << 4) ^ byte

    def _matrices(self, tile: Tile, slot: Register) -> list[Register]:
        """This lane's address in each 16 x 16 block, if the matrix instructions apply."""
        if ITEM_BYTES[tile.dtype] != 2 or tile.run != 2 or tile.box < 16:
            return []
        own = self._swizzled(tile, self.lane & 15, self.lane & 16)
        return [slot + (own ^ byte) for byte in range(0, tile.box_bytes, 32)]

    def _pieces(self, tile: Tile, slot: Register) -> Iterator[Register]:
        """The address of each plain access of this thread, in the order of its words."""
        size = ITEM_BYTES[tile.dtype]
        for r in range(2):
            own = self._swizzled(tile, self.line + 8 * r, self.quad * (tile.run * size))
            for i in range(0, tile.box // 4, _piece_bytes(tile) // size):
                yield slot + (own ^ (i // tile.run * 4 * tile.run + i % tile.run) * size)

    def _read(self, tile: Tile, slot: Register) -> Words:
        if matrices := self._matrices(tile, slot):
            words = [word for x in matrices for word in asm(_LOAD_MATRIX, [Int32] * 4, x)]
            return words[0::2] + words[1::2]
        pieces = self._pieces(tile, slot)
        return [word for x in pieces for word in load_words("shared", x, _piece_bytes(tile))]

    def _write(self, tile: Tile, slot: Register, words: Words) -> None:
        if matrices := self._matrices(tile, slot):
            pairs = zip(*batches(words, len(words) // 2), strict=True)
            for address, four in zip(matrices, batches([*chain(*pairs)], 4), strict=True):
                asm(_STORE_MATRIX, [], address, *four)
            return
        size = _piece_bytes(tile)
        for x, piece in zip(self._pieces(tile, slot), batches(words, -(-size // 4)), strict=True):
            store_words("shared", x, size, piece)
