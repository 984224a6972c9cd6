"""The kernel that copies matrices into their transposes, through shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, cute

from coda_algebra.lower.device.arguments import Arguments
from coda_algebra.lower.device.operands import ITEM_BYTES
from coda_algebra.lower.device.ptx import Register, divide, lesser, load_words, store_words
from coda_algebra.lower.device.streaming import Program

_SIDE, _LINES_AT_ONCE = 64, 4


class TransposingProgram(Program):
    """A block for each square. It reads and writes whole lines of it."""

    def _sizes(self, arguments: Arguments) -> list[Register]:
        """The rows of one matrix in each buffer, and then how many squares cover those."""
        heights = [divide(x.rows, arguments.rows)[0] for x in arguments.buffers.values()]
        return heights + [divide(x + _SIDE - 1, _SIDE)[0] for x in heights]

    def _shape(self, arguments: Arguments) -> tuple[Sequence[Register], int]:
        _, _, down, across = self._sizes(arguments)
        return (arguments.rows * down * across, 1, 1), _SIDE * _LINES_AT_ONCE

    def _run(self, arguments: Arguments, smem: Any) -> None:
        (source, target), dtype = arguments.buffers.values(), self.tiling.dtype
        height, width, down, across = self._sizes(arguments)
        matrix, block = divide(cute.arch.block_idx()[0], down * across)
        top, left = (x * _SIDE for x in divide(block, across))
        first, lane = divide(cute.arch.thread_idx()[0], _SIDE)
        lines = [first + i for i in range(0, _SIDE, _LINES_AT_ONCE)]
        square = smem.allocate_tensor(Int32, cute.make_layout((_SIDE + 1, _SIDE)))
        arguments.follow_previous_kernel()
        rows = (matrix * height + lesser(top + line, height - 1) for line in lines)
        addresses = [source.address(dtype, row, lesser(left + lane, width - 1)) for row in rows]
        loaded = [load_words("global", address, ITEM_BYTES[dtype]) for address in addresses]
        for line, (word,) in zip(lines, loaded, strict=True):
            square[lane, line] = word
        cute.arch.sync_threads()
        for line in lines:
            address = target.address(dtype, matrix * width + left + line, top + lane)
            inside = (left + line < width) & (top + lane < height)
            store_words("global", address, ITEM_BYTES[dtype], [square[line, lane]], inside)
