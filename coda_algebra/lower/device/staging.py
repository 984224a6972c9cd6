"""A warp's own path between global memory and registers: TMA boxes through two rings of slots.

Warps never wait for each other here, so an epilogue has no block-wide barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint8, cute

from coda_algebra.lower.device.arguments import Arguments
from coda_algebra.lower.device.operands import ITEM_BYTES, STRIP, Staging, Tile
from coda_algebra.lower.device.ptx import (
    Register,
    asm,
    choose,
    divide,
    load,
    pack,
    store,
    unpack,
    variables,
    when,
)
from coda_algebra.lower.device.values import Value

_LOAD = (
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$4], {size};\n"
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [$0], [$1, {{$2, $3}}], [$4];"
)
_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$0];"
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


def _boxes(tiles: Sequence[Tile]) -> list[tuple[Tile, int]]:
    return [(tile, start) for tile in tiles for start in range(0, tile.stored, tile.box)]


def _batches(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[i : i + size] for i in range(0, len(items), size))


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
        column = start if tile.period else place.chunk * tile.chunk + start
        return [self.arguments.descriptors[tile], Int32(column), Int32(row)]

    def _request(self, tiles: Sequence[Tile], route: Route, ahead: int) -> None:
        """Start loading the box that comes `ahead` boxes after the current chunk's first."""
        boxes = _boxes(tiles)
        place = route(ahead // len(boxes))
        if place is not None:
            tile, start = boxes[ahead % len(boxes)]
            slot = divide(self.counts[0] + ahead, self.staging.loads)[1]
            target = self.slots + slot * self.staging.slot_bytes
            if tile.adds:  # TMA gives zeros for rows that do not exist
                place = place._replace(row=choose(self.arguments.continues, place.row, -STRIP))
            operands = (
                *self._coordinates(tile, start, place),
                Int32((self.barriers + slot).toint()),
            )
            with when(place.exists), cute.arch.elect_one():
                asm(_LOAD.format(size=STRIP * tile.box_bytes), [], target, *operands)

    def prime(self, tiles: Sequence[Tile], route: Route) -> None:
        """Fill the load slots with the route's first boxes."""
        for ahead in range(self.staging.loads if tiles else 0):
            self._request(tiles, route, ahead)

    def take(self, tiles: Sequence[Tile], route: Route) -> dict[Tile, Value]:
        """Read the current chunk of each tile, and refill the slots that this frees."""
        found = {tile: Value([[], []]) for tile in tiles}
        slots, boxes = self.staging.loads, _boxes(tiles)
        for batch in _batches(range(len(boxes)), slots or 1):
            for i in batch:
                lap, slot = divide(self.counts[0] + i, slots)
                cute.arch.mbarrier_wait(self.barriers + slot, lap & 1)
                tile = boxes[i][0]
                self._read(tile, self.slots + slot * self.staging.slot_bytes, found[tile].rows)
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            for i in batch:
                self._request(tiles, route, i + slots)
        self.counts[0] += len(boxes)
        return found

    def send(self, values: dict[Tile, Value], place: Place) -> None:
        """Write the current chunk of each tile."""
        slots, boxes = self.staging.stores, _boxes(list(values))
        # The last chunk's boxes have left while this one was computed, so one may fill the ring.
        for batch in _batches(boxes, max(1, slots if len(boxes) <= slots else slots // 2)):
            cute.arch.cp_async_bulk_wait_group(slots - len(batch), read=True)
            cute.arch.sync_warp()
            sources = []
            for i, (tile, start) in enumerate(batch):
                slot = self.staging.loads + divide(self.counts[1] + i, slots)[1]
                sources.append(self.slots + slot * self.staging.slot_bytes)
                share = slice(start // 4, (start + tile.box) // 4)
                self._write(tile, sources[-1], [values[tile].row(r)[share] for r in range(2)])
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            for source, (tile, start) in zip(sources, batch, strict=True):
                operands = self._coordinates(tile, start, place)
                adds = tile.adds and not tile.low
                stores = self.arguments.continues ^ Boolean(True) if adds else True
                with when(stores), cute.arch.elect_one():
                    asm(_STORE, [], source, *operands)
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

    def _pieces(self, tile: Tile, slot: Register) -> Iterator[tuple[int, slice, Register]]:
        """For each plain access of this thread: the row, the registers and the address."""
        size = ITEM_BYTES[tile.dtype]
        count = min(tile.run, 16 // size)
        for r in range(2):
            own = self._swizzled(tile, self.line + 8 * r, self.quad * (tile.run * size))
            for i in range(0, tile.box // 4, count):
                byte = (i // tile.run * 4 * tile.run + i % tile.run) * size
                yield r, slice(i, i + count), slot + (own ^ byte)

    def _read(self, tile: Tile, slot: Register, rows: list[list[Register]]) -> None:
        matrices = self._matrices(tile, slot)
        for address in matrices:
            words = asm(_LOAD_MATRIX, [Int32] * 4, address)
            for r in range(2):
                rows[r] += unpack(words[r::2], tile.dtype)
        for r, share, address in () if matrices else self._pieces(tile, slot):
            rows[r] += load("shared", address, tile.dtype, share.stop - share.start)

    def _write(self, tile: Tile, slot: Register, rows: list[list[Register]]) -> None:
        matrices = self._matrices(tile, slot)
        for i, address in enumerate(matrices):
            upper, lower = (pack(row[4 * i : 4 * i + 4], tile.dtype) for row in rows)
            asm(_STORE_MATRIX, [], address, upper[0], lower[0], upper[1], lower[1])
        for r, share, address in () if matrices else self._pieces(tile, slot):
            store("shared", address, tile.dtype, rows[r][share])
