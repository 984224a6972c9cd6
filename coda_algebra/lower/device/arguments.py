"""A kernel's arguments as the device sees them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warpgroup
from quack.copy_utils import get_tma_desc_addr

from coda_algebra.lower.device.operands import (
    ATTEMPT,
    BAND,
    FIRST_ROW,
    HOLDS_BACK,
    ITEM_BYTES,
    STRIP,
    Number,
    Scalar,
    Segment,
    Tile,
)
from coda_algebra.lower.device.ptx import Register, asm, choose, divide, lesser, load
from coda_algebra.lower.device.values import Value

ELEMENTS = {
    "bool": cutlass.Uint8,
    "bf16": cutlass.BFloat16,
    "f16": cutlass.Float16,
    "f32": cutlass.Float32,
    "i32": Int32,
    "i64": Int64,
}
_SWIZZLES = {
    16: warpgroup.SmemLayoutAtomKind.K_INTER,
    32: warpgroup.SmemLayoutAtomKind.K_SW32,
    64: warpgroup.SmemLayoutAtomKind.K_SW64,
    128: warpgroup.SmemLayoutAtomKind.K_SW128,
}


class Buffer(NamedTuple):
    """A matrix whose rows are `pitch` elements apart."""

    base: Register
    pitch: Register
    rows: Register
    space: str = "global"

    def address(self, dtype: str, row: Register, column: Register) -> Register:
        return self.base + (self.pitch * Int64(row) + Int64(column)) * ITEM_BYTES[dtype]

    def block(
        self, dtype: str, rows: Register, columns: int, row: int = 0, column: int = 0
    ) -> cute.Tensor:
        """A part of the matrix, for a TMA descriptor that ends where the part ends."""
        start = self.address(dtype, row, column)
        pointer = cute.make_ptr(ELEMENTS[dtype], start, cute.AddressSpace.gmem, assumed_align=16)
        pitch = cute.assume(self.pitch, divby=16 // ITEM_BYTES[dtype])
        # With a static extent, CuTe would reshape the descriptor around a box that covers it.
        shape = (Int32(rows), Int32(Int32(columns).ir_value()))
        return cute.make_tensor(pointer, cute.make_layout(shape, stride=(pitch, 1)))


def tiles_of(segments: Iterable[Segment]) -> list[Tile]:
    """The distinct tiles that TMA reads or writes for the segments."""
    return list(dict.fromkeys(x for segment in segments for x in segment.tiles if not x.scattered))


@dataclass
class Arguments:
    """A launch's integers: the first three fields, three for each buffer, then numbers' bits."""

    processors: Register
    overlap: Register
    rows: Register
    buffers: dict[str, Buffer]
    numbers: Mapping[str, Register]
    order: Buffer | None  # see `Chunk`
    descriptors: dict[Tile, Register] = field(default_factory=dict)

    @classmethod
    def read(cls, kernel: Any, integers: Sequence[Register]) -> Arguments:
        rest = iter(integers[3:])
        buffers = {
            name: Buffer(next(rest), next(rest), Int32(next(rest))) for name in kernel.buffers
        }
        numbers = {
            x.buffer: Int32(bits).bitcast(cutlass.Float32) if x.dtype == "f32" else bits
            for x, bits in zip(kernel.numbers, rest, strict=True)
        }
        processors, overlap, rows = map(Int32, integers[:3])
        order = buffers.get(kernel.chunk and kernel.chunk.order)
        return cls(processors, overlap, rows, buffers, numbers, order)

    @property
    def continues(self) -> Register:
        """In a loop: whether earlier chunks have added to its totals."""
        return self.numbers[FIRST_ROW.buffer] != 0

    def sequence(self, each: Number | None, row: Register) -> Register:
        """On the device: the number of the row's sequence, where `each` rows make one."""
        return divide(row, self.numbers[each.buffer])[0] if each else row

    def source(self, row: Register) -> Register:
        """On the device: where a `scattered` read finds one of the chunk's rows."""
        assert self.order is not None
        row = lesser(self.numbers[FIRST_ROW.buffer] + row, self.order.rows - 1)
        return load("global", self.order.address("i64", row, 0), "i64")[0]

    def describe(self, segments: Sequence[Segment]) -> list[Any]:
        """On the host: one TMA atom for each tile."""
        atoms = []
        for tile in tiles_of(segments):
            buffer, box = self.buffers[tile.buffer], (STRIP, tile.box)
            columns = tile.exists or tile.period or tile.width
            part = buffer.block(tile.dtype, buffer.rows, columns, 0, tile.column)
            swizzle = warpgroup.make_smem_layout_atom(_SWIZZLES[tile.box_bytes], part.element_type)
            layout = cute.tile_to_shape(swizzle, box, order=(0, 1))
            op = cpasync.CopyBulkTensorTileG2SOp()
            atom, coordinates = cpasync.make_tiled_tma_atom(op, part, layout, box)
            assert [x.mode for x in coordinates.stride] == [[1], [0]], "boxes are at (column, row)"
            atoms.append(atom)
        return atoms

    def attach(self, segments: Sequence[Segment], atoms: Sequence[Any]) -> None:
        """On the device: find each tile's descriptor."""
        for tile, atom in zip(tiles_of(segments), atoms, strict=True):
            self.descriptors[tile] = Int64(get_tma_desc_addr(atom).toint())

    def follow_previous_kernel(self) -> None:
        """On the device: wait for its results, and let the next kernel start its own prologue."""
        asm("griddepcontrol.wait;", [])
        asm("@$0 griddepcontrol.launch_dependents;", [], (self.overlap & HOLDS_BACK) == 0)

    def skip_dead_rows(self, kernel: Any) -> None:
        """On the device, after the previous kernel: stop at the last band that has a live row."""
        if not (kernel.chunk and kernel.chunk.live):
            return
        (live,) = load("global", self.buffers[kernel.chunk.live].base, "i64")
        left = Int32(choose(live > 0, live, 1) - self.numbers[FIRST_ROW.buffer])
        limit = choose(left > 0, (left + BAND - 1) & -BAND, 0)
        summed = [x.buffer for s in kernel.segments for x in s.left if x.transposed]
        for name in summed:  # a GEMM that sums over the rows gets shallower, not shorter
            self.buffers[name] = self.buffers[name]._replace(
                rows=lesser(self.buffers[name].rows, limit)
            )
        self.rows = choose(limit > 0, self.rows, 0) if summed else lesser(self.rows, limit)

    def skip_needless_attempt(self, kernel: Any) -> None:
        """On the device, after the previous kernel: see `Guard`."""
        if kernel.guard:
            (flag,) = load("global", self.buffers[kernel.guard.flag.buffer].base, "i32")
            self.rows = choose(Int32(self.numbers[ATTEMPT.buffer]) <= flag, self.rows, 0)

    def skip_scale_of_one(self, kernel: Any) -> None:
        """On the device, after the previous kernel: see `Kernel`."""
        if kernel.unless_one:
            self.rows = choose(self.scalar(kernel.unless_one).row(0)[0] == 1, Int32(0), self.rows)

    def scalar(self, operand: Scalar | Number) -> Value:
        if isinstance(operand, Number):
            return Value([[self.numbers[operand.buffer]]])
        address = self.buffers[operand.buffer].address(operand.dtype, 0, operand.column)
        return Value([load("global", address, operand.dtype)])
