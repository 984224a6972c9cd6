"""Eight more bits for each value of a bfloat16 matrix, in a buffer of their own.

The bfloat16 is the nearest one, and a signed byte says how far its float32 bits are off. A thread's
16 bytes for 32 columns lie together, so they need no staging.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Float32, Int32

from coda_algebra.lower.device.arguments import Buffer
from coda_algebra.lower.device.operands import LOW_COLUMNS, STRIP, Tile
from coda_algebra.lower.device.ptx import Register, asm, divide, lesser, pack, store, unpack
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
    """Those of one tile's strip. Where `exists` is false, it has none."""

    def __init__(
        self, tile: Tile, buffer: Buffer, row: Register, lane: Register, exists: Register
    ) -> None:
        self.tile, self.exists = tile, exists
        self.waiting: list[tuple[Register, Register, list[Register]]] = []
        self.start = buffer.address("u8", divide(row, STRIP)[0], lane * 16)

    def _places(self, chunk: Register) -> list[tuple[Register, Register]]:
        """For each 32 columns of a chunk, whether they exist and where this thread's bytes are."""
        columns = (chunk * self.tile.chunk + x for x in range(0, self.tile.chunk, LOW_COLUMNS))
        return [(self.exists & (x < self.tile.width), self.start + x * STRIP) for x in columns]

    def load(self, chunk: Register, wanted: Register) -> list[Register]:
        """Four words for each 32 columns: two for the upper row, two for the lower."""
        return [
            word
            for inside, address in self._places(chunk)
            for word in asm(_LOAD_OR_ZERO, [Int32] * 4, inside & wanted, address)
        ]

    @staticmethod
    def refined(high: Value, words: Sequence[Register]) -> Value:
        def exact(x: Register, word: Register, byte: int) -> Register:
            offset = _permuted(word, Int32(0), _ZERO_BYTE, byte, *[byte + _SIGN_OF] * 2)
            return (x.bitcast(Int32) + offset).bitcast(Float32)

        return Value([
            [exact(x, words[i // 8 * 4 + 2 * r + i // 4 % 2], i % 4) for i, x in enumerate(row)]
            for r, row in enumerate(high.rows)
        ])  # fmt: skip

    def keep(self, chunk: Register, value: Value) -> None:
        """Note what rounding the value to bfloat16 loses."""
        rows = [_offsets(value.row(r)) for r in range(2)]
        for i, (inside, address) in enumerate(self._places(chunk)):
            words = [word for row in rows for word in row[2 * i : 2 * i + 2]]
            self.waiting.append((inside, address, words))

    def store(self) -> None:
        """Write all that was noted. A fence between two chunks would wait for these stores."""
        for inside, address, words in self.waiting:
            store("global", address, "i32", words, inside)


def _offsets(row: Sequence[Register]) -> list[Register]:
    """A byte for each value, in words. The limit is met by a tie, and by NaN, which stays NaN."""
    pairs = zip(row, unpack(pack(row, "bf16"), "bf16"), strict=True)
    gaps = [lesser(x.bitcast(Int32) - high.bitcast(Int32) + 0x80, 0x7FFF) for x, high in pairs]
    halves = [_permuted(a, b, 1, 5) for a, b in zip(gaps[::2], gaps[1::2], strict=True)]
    return [_permuted(a, b, 0, 1, 4, 5) for a, b in zip(halves[::2], halves[1::2], strict=True)]
