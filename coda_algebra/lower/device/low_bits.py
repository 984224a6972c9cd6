"""Eight more bits for each value of a bfloat16 matrix, in a buffer of their own.

The bfloat16 is the nearest one, and a signed byte says how far its float32 bits are off. A thread's
16 bytes for 32 columns lie together, so they need no staging.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Float32, Int32

from coda_algebra.lower.device.operands import LOW_COLUMNS, STRIP, Tile
from coda_algebra.lower.device.ptx import Register, Store, asm, divide, lesser, pack, unpack
from coda_algebra.lower.device.staging import Warp, batches
from coda_algebra.lower.device.values import Value

_LOAD_OR_ZERO = (
    "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;\n"
    "@$4 ld.global.v4.b32 {$0, $1, $2, $3}, [$5];"
)
_ZERO_BYTE = 4  # of a permutation whose second word is 0
_SIGN_OF = 8  # added to a byte's number


def _permuted(a: Register, b: Register, *chosen: int) -> Register:
    """A word of four bytes from two words, the lowest first."""
    selector = sum(byte << 4 * i for i, byte in enumerate(chosen))
    return asm(f"prmt.b32 $0, $1, $2, {selector};", [Int32], a, b, pure=True)[0]


class LowBits:
    """Those of a strip of a tile, for `chunks` chunks from `first` on. Creating it loads them."""

    def __init__(self, tile: Tile, warp: Warp, row: Register, first: Register, chunks: int) -> None:
        arguments, column = warp.arguments, first * tile.chunk
        byte = column * STRIP + warp.lane * 16
        start = arguments.buffers[tile.low].address("u8", divide(row, STRIP)[0], byte)
        places = [
            (start + x * STRIP, (row < arguments.rows) & (column + x < tile.width))
            for x in range(0, chunks * tile.chunk, LOW_COLUMNS)
        ]
        wanted = arguments.continues if tile.adds else True
        self.loaded = iter([asm(_LOAD_OR_ZERO, [Int32] * 4, x & wanted, at) for at, x in places])
        self.places = iter(places)

    def refined(self, high: Value) -> Value:
        """The next chunk, given its bfloat16."""

        def exact(x: Register, word: Register, byte: int) -> Register:
            offset = _permuted(word, Int32(0), _ZERO_BYTE, byte, *[byte + _SIGN_OF] * 2)
            return (x.bitcast(Int32) + offset).bitcast(Float32)

        groups = [next(self.loaded) for _ in high.row(0)[::8]]  # two words for each row
        return Value([
            [exact(x, groups[i // 8][2 * r + i // 4 % 2], i % 4) for i, x in enumerate(row)]
            for r, row in enumerate(high.rows)
        ])  # fmt: skip

    def stores(self, value: Value) -> list[Store]:
        """Those that keep what rounding the next chunk to bfloat16 loses."""
        upper, lower = (batches(_offsets(value.row(r)), 2) for r in range(2))
        groups = zip(upper, lower, self.places, strict=False)
        return [(address, "i32", [*a, *b], inside) for a, b, (address, inside) in groups]


def _offsets(row: Sequence[Register]) -> list[Register]:
    """A byte for each value, in words. The limit is met by a tie, and by NaN, which stays NaN."""
    pairs = zip(row, unpack(pack(row, "bf16"), "bf16"), strict=True)
    gaps = [lesser(x.bitcast(Int32) - high.bitcast(Int32) + 0x80, 0x7FFF) for x, high in pairs]
    halves = [_permuted(a, b, 1, 5) for a, b in zip(gaps[::2], gaps[1::2], strict=True)]
    return [_permuted(a, b, 0, 1, 4, 5) for a, b in zip(halves[::2], halves[1::2], strict=True)]
