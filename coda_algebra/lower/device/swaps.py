"""The kernels that bring a loop's live rows to the front, and its results back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from coda_algebra.lower.device.arguments import Arguments
from coda_algebra.lower.device.ptx import (
    Register,
    choose,
    divide,
    lesser,
    load,
    loop,
    store,
    variables,
    when,
)
from coda_algebra.lower.device.streaming import Program

_PAIRING_WARPS, _SWAPPING_WARPS = 32, 8
_FLAGS_AT_ONCE = 8  # that a thread loads


class PairingProgram(Program):
    """One block. Each warp goes through its own share of the rows, three times."""

    def _shape(self, arguments: Arguments) -> tuple[Sequence[Register], int]:
        return (1, 1, 1), 32 * _PAIRING_WARPS

    def _run(self, arguments: Arguments, smem: Any) -> None:
        flags, partners, misplaced, count = arguments.buffers.values()
        rows, lane, warp = arguments.rows, cute.arch.lane_idx(), cute.arch.warp_idx()
        share = divide(rows + 32 * _PAIRING_WARPS - 1, 32 * _PAIRING_WARPS)[0] * 32
        stop = lesser((warp + 1) * share, rows)
        counts = smem.allocate_tensor(Int32, cute.make_layout(_PAIRING_WARPS))
        seen = variables(Int32(0))

        def walk(first: Register) -> Iterator[tuple[Register, Register, Register]]:
            """Each row, whether it is live, and how many live ones come before it."""
            seen[0] = first
            for start in loop(warp * share, stop, 32 * _FLAGS_AT_ONCE):
                own = [start + 32 * i + lane for i in range(_FLAGS_AT_ONCE)]
                addresses = (flags.address("bool", lesser(row, rows - 1), 0) for row in own)
                loaded = [load("global", address, "bool")[0] for address in addresses]
                for row, flag in zip(own, loaded, strict=True):
                    votes = cute.arch.vote_ballot_sync(flag & (row < stop))
                    with when(row < stop):
                        earlier = votes & Int32(cute.arch.lanemask_lt())
                        yield row, flag, seen[0] + cute.arch.popc(earlier)
                    seen[0] += cute.arch.popc(votes)

        arguments.follow_previous_kernel()
        for _ in walk(Int32(0)):
            pass
        counts[Int32(warp)] = seen[0]
        cute.arch.sync_threads()
        live = sum(counts[i] for i in range(_PAIRING_WARPS))
        first = sum(choose(warp > i, counts[i], 0) for i in range(_PAIRING_WARPS))
        store("global", count.base, "i64", [live], (warp == 0) & (lane == 0))
        # The k-th dead row from the front and the k-th live one from the back meet in slot k.
        for meeting in (False, True):
            for row, flag, before in walk(first):
                slot = choose(flag, live - 1 - before, row - before)
                side = choose(flag, Int32(1), 0)
                moves = flag ^ (row < live)
                if not meeting:
                    store("global", misplaced.address("i32", slot, side), "i32", [row], moves)
                    continue
                own = partners.address("i64", row, 0)
                store("global", own, "i64", [row])
                with when(moves):
                    other = load("global", misplaced.address("i32", slot, 1 - side), "i32")
                    store("global", own, "i64", other)
            cute.arch.sync_threads()


class SwappingProgram(Program):
    """A warp for each row behind the live ones. A matrix's pitch is its rows' length in bytes."""

    def _shape(self, arguments: Arguments) -> tuple[Sequence[Register], int]:
        blocks = divide(arguments.rows + _SWAPPING_WARPS - 1, _SWAPPING_WARPS)[0]
        return (blocks, 1, 1), 32 * _SWAPPING_WARPS

    def _run(self, arguments: Arguments, smem: Any) -> None:
        matrix, partners, count = arguments.buffers.values()
        row = cute.arch.block_idx()[0] * _SWAPPING_WARPS + cute.arch.warp_idx()
        arguments.follow_previous_kernel()
        with when((Int64(row) >= load("global", count.base, "i64")[0]) & (row < arguments.rows)):
            (partner,) = load("global", partners.address("i64", row, 0), "i64")
            back, front = (matrix.address("u8", x, 0) for x in (row, partner))
            ragged = (matrix.base | matrix.pitch) & 15
            for size, fits in (16, ragged == 0), (1, ragged != 0):
                with when(fits):
                    for byte in loop(cute.arch.lane_idx() * size, matrix.pitch, 32 * size):
                        self._swap(back + Int64(byte), front + Int64(byte), size, back != front)

    def _swap(self, back: Register, front: Register, size: int, moves: Register) -> None:
        dtype, count = ("i32", size // 4) if size > 1 else ("u8", 1)
        zeros = [Int32(0)] * count
        with when(moves):
            held = zeros if self.tiling.restores else load("global", back, dtype, count)
            store("global", back, dtype, load("global", front, dtype, count))
            store("global", front, dtype, held)
        if self.tiling.restores:
            store("global", back, dtype, zeros, moves ^ Boolean(True))
