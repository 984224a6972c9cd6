"""The kernels without a GEMM: one that streams rows, and one that merges sums over rows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from coda_algebra.lower.device.arguments import Arguments
from coda_algebra.lower.device.operands import (
    MANY_PARTS,
    STRIP,
    ColumnPartials,
    Columns,
    Read,
    RowPartials,
    Segment,
)
from coda_algebra.lower.device.partials import Condensed, condense
from coda_algebra.lower.device.ptx import (
    Register,
    choose,
    divide,
    exchange,
    lesser,
    load,
    loop,
    store,
    variables,
    when,
)
from coda_algebra.lower.device.staging import Place, Warp, packed
from coda_algebra.lower.device.strip import Strip, loaded_tiles
from coda_algebra.lower.device.values import Value, each

_LOADS = 16  # partials that a thread loads at once


class Program:
    """A kernel without a mainloop."""

    def __init__(self, declared: Any) -> None:
        self.declared, self.tiling, self.segments = declared, declared.tiling, declared.segments

    @cute.jit
    def __call__(self, integers: Any, stream: Any) -> None:
        arguments = Arguments.read(self.declared, integers)
        grid, threads = self._shape(arguments)
        self.kernel(arguments.describe(self.segments), integers).launch(
            grid=grid, block=(threads, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, atoms: list[Any], integers: Any) -> None:
        arguments = Arguments.read(self.declared, integers)
        arguments.attach(self.segments, atoms)
        self._run(arguments, cutlass.utils.SmemAllocator())

    def _shape(self, arguments: Arguments) -> tuple[Sequence[Register], int]:
        raise NotImplementedError

    def _run(self, arguments: Arguments, smem: Any) -> None:
        raise NotImplementedError


class RowProgram(Program):
    """The warps of a few blocks share 16 rows, and take turns at each segment's chunks."""

    def _shape(self, arguments: Arguments) -> tuple[Sequence[Register], int]:
        strips = divide(arguments.rows + STRIP - 1, STRIP)[0]
        return (strips * self.tiling.blocks, 1, 1), 32 * self.tiling.warps

    def _run(self, arguments: Arguments, smem: Any) -> None:
        index = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        warp = Warp(arguments, self.tiling.staging, smem, self.tiling.warps, index)
        cute.arch.sync_threads()
        arguments.follow_previous_kernel()
        arguments.skip_dead_rows(self.declared)
        arguments.skip_scale_of_one(self.declared)
        strip, block = divide(cute.arch.block_idx()[0], self.tiling.blocks)
        part = block * self.tiling.warps + index
        with when(strip * STRIP < arguments.rows):
            condensed: Condensed = {}
            if long := self._long_partials():
                condensed = condense(long, warp, index, self.tiling.warps, strip * STRIP, smem)
                cute.arch.sync_threads()
            for segment in self.segments:
                if segment.after:
                    cute.arch.sync_threads()
                with when(part < self.tiling.parts(segment)):
                    self._sweep(warp, segment, strip * STRIP, part, condensed)
        warp.drain()

    def _long_partials(self) -> list[RowPartials]:
        """Those from earlier kernels that one warp alone would take long to merge."""
        own = {x.buffer for segment in self.segments for x in segment.writes}
        reads = dict.fromkeys(x for segment in self.segments for x in segment.reads)
        partials = (x for x in reads if isinstance(x, RowPartials) and x.buffer not in own)
        return [x for x in partials if x.count > MANY_PARTS]

    def _sweep(
        self, warp: Warp, segment: Segment, row: Register, part: Register, condensed: Condensed
    ) -> None:
        chunks, parts = -(-segment.width // segment.chunk), self.tiling.parts(segment)

        def route(start: Register) -> Any:
            return lambda ahead: Place(row, start + ahead * parts, start + ahead * parts < chunks)

        warp.prime(loaded_tiles(segment), route(part))
        strip = Strip(warp, segment, row, overhang=False, condensed=condensed)
        strip.begin()
        for chunk in loop(part, chunks, parts):
            strip.load_low_bits(chunk, 1)
            take = functools.partial(warp.take, loaded_tiles(segment), route(chunk))
            warp.send(packed(strip.step(Place(row, chunk), take), Place(row, chunk)))
            strip.flush()
        strip.finish(part)


class ColumnProgram(Program):
    """A block adds up the partials of a few columns; one thread per column does the rest.

    The kernel has one row, or one for each sequence.
    """

    def _starts(self) -> list[int]:
        blocks = (-(-segment.width // self.tiling.share(segment)) for segment in self.segments)
        return [0, *itertools.accumulate(blocks)]

    def _shape(self, arguments: Arguments) -> tuple[Sequence[Register], int]:
        return (self._starts()[-1] * arguments.rows, 1, 1), self.tiling.threads

    def _run(self, arguments: Arguments, smem: Any) -> None:
        thread, warps = cute.arch.thread_idx()[0], self.tiling.threads // 32
        row, block = divide(cute.arch.block_idx()[0], self._starts()[-1])
        scratch = smem.allocate_tensor(Float32, cute.make_layout((self.tiling.columns, warps)))
        arguments.follow_previous_kernel()
        for segment, (start, stop) in zip(
            self.segments, itertools.pairwise(self._starts()), strict=True
        ):
            with when((block >= start) & (block < stop)):
                columns = self.tiling.share(segment)
                column = (block - start) * columns + divide(thread, columns)[1]
                read = functools.partial(self._read, arguments, scratch, row, column, columns)
                operands = map(read, segment.reads)
                for target, result in zip(segment.writes, segment.function(*operands), strict=True):
                    buffer = arguments.buffers[target.buffer]
                    address = buffer.address(target.dtype, row, target.column + column)
                    only = (thread < columns) & (column < target.width)
                    store("global", address, target.dtype, each(lambda x: x, result).row(0), only)

    def _read(
        self,
        arguments: Arguments,
        scratch: Any,
        row: Register,
        column: Register,
        columns: int,
        operand: Read,
    ) -> Value:
        if not isinstance(operand, Columns | ColumnPartials):
            return arguments.scalar(operand)  # type: ignore[arg-type]
        buffer = arguments.buffers[operand.buffer]
        column = operand.column + lesser(column, operand.width - 1)
        if isinstance(operand, Columns):
            return Value(
                [load("global", buffer.address(operand.dtype, row, column), operand.dtype)]
            )
        if operand.each:
            length = Int32(arguments.numbers[operand.each.buffer])
            low, high = (divide(x, STRIP)[0] for x in (row * length, (row + 1) * length - 1))
            buffer = buffer._replace(base=buffer.address("f32", low + row, 0), rows=high - low + 1)
        thread, total = cute.arch.thread_idx()[0], variables(Float32(0))
        first, own = divide(thread, columns)
        stride = self.tiling.threads // columns
        for start in loop(first, buffer.rows, _LOADS * stride):
            parts = [start + i * stride for i in range(_LOADS)]
            addresses = [buffer.address("f32", lesser(x, buffer.rows - 1), column) for x in parts]
            values = [load("global", address, "f32")[0] for address in addresses]
            total[0] += sum(
                choose(x < buffer.rows, y, 0) for x, y in zip(parts, values, strict=True)
            )
        for lanes in (1 << bit for bit in range(columns.bit_length() - 1, 5)):
            total[0] += exchange(total[0], lanes)
        cute.arch.sync_threads()
        with when((thread & 31) < columns):
            scratch[own, Int32(thread >> 5)] = total[0]
        cute.arch.sync_threads()
        return Value([[sum(scratch[own, warp] for warp in range(self.tiling.threads // 32))]])
