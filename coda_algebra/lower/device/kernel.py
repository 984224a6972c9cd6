"""A declared kernel on the host: its identity, its launches, and the buffers that they need."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_algebra.lower.device.operands import (
    STRIP,
    Columns,
    Factor,
    Index,
    Number,
    Segment,
    Tile,
    Tiling,
)

counts: Counter[str] = Counter()
"""How many kernels this process has launched and compiled."""


def empty(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A matrix whose rows start on multiples of 16 bytes, as TMA needs."""
    pitch = columns + -columns % (16 // dtype.itemsize)
    matrix = torch.empty((rows, pitch), dtype=dtype, device=device)
    return matrix if pitch == columns else matrix[:, :columns]


def product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """`a @ b` without rounding to 16 bits, added into `total` if there is one."""
    if not (a.is_cuda and a.itemsize == 2):
        a, b = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (a, b))
        return a @ b if total is None else total.add_(a @ b)
    if total is None:
        return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def merged(partials: Tensor, how: str) -> Tensor:
    """Finish a reduction in PyTorch, from partials along axis 0."""
    if how != "sumexp":
        return partials.sum(0) if how == "sum" else partials.amax(0)
    tops, sums = partials.chunk(2)
    return (sums * (tops - tops.amax(0).clamp(min=-3e38)).exp()).sum(0)


@functools.cache
def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class Kernel:
    """Call it with the number of rows, a matrix for each of `buffers`, and then its numbers."""

    def __init__(self, buffers: str, tiling: Tiling, *segments: Segment) -> None:
        self.buffers, self.tiling, self.segments = buffers.split(), tiling, segments
        operands = [x for s in segments for x in (*s.reads, *s.writes, *s.left, *sum(s.right, []))]
        self.numbers = list(dict.fromkeys(x for x in operands if isinstance(x, Number)))
        self.load: Callable[[], Callable[..., None]] | None = None  # set by `build`
        self._compiled: Callable[..., None] | None = None

        def any_use(test: Callable[[Any], bool]) -> list[bool]:
            return [any(x.buffer == name and test(x) for x in operands) for name in self.buffers]

        # For each buffer: the low bits that must be clear in its address and its pitch.
        self._needs = list(
            zip(
                [15 * x for x in any_use(lambda x: isinstance(x, Tile | Factor | Columns))],
                [15 * x for x in any_use(lambda x: isinstance(x, Tile | Factor))],
                any_use(lambda x: isinstance(x, Tile) and x.cyclic),
                strict=True,
            )
        )

    @functools.cached_property
    def identity(self) -> str:
        """A digest of everything that the declaration says, apart from names."""
        order = [*self.buffers, *(x.buffer for x in self.numbers)]

        def nameless(x: Any) -> Any:
            if isinstance(x, Sequence) and not isinstance(x, str):
                return [nameless(item) for item in x]
            if dataclasses.is_dataclass(x):
                fields = {f.name: getattr(x, f.name) for f in dataclasses.fields(x)}
                if "buffer" in fields and not isinstance(x, Index):
                    fields["buffer"] = order.index(fields["buffer"])
                return type(x).__name__, nameless(list(fields.values()))
            if callable(x):
                code = inspect.unwrap(x).__code__
                return code.co_argcount, code.co_code, code.co_consts, code.co_names
            return x

        text = repr(nameless([len(self.buffers), self.tiling, self.segments]))
        return hashlib.sha256(text.encode()).hexdigest()

    def __call__(self, rows: int, *arguments: Any) -> None:
        device = arguments[0].get_device()
        integers, copies = [rows, _processors(device)], []
        for matrix, (address_bits, pitch_bits, cyclic) in zip(arguments, self._needs, strict=False):
            if cyclic and len(matrix) % STRIP and len(matrix) < rows:
                matrix = matrix.repeat(STRIP, 1)  # so that no box wraps around
                copies.append(matrix)
            address, (height, width), (pitch, step) = matrix.data_ptr(), matrix.shape, matrix.stride()
            if (
                address & address_bits
                or (pitch_bits and (pitch * matrix.itemsize & pitch_bits or pitch < width))
                or (step != 1 and width != 1)
            ):
                copies.append(empty(height, width, matrix.dtype, matrix.device).copy_(matrix))
                address, pitch = copies[-1].data_ptr(), copies[-1].stride(0)
            integers += (address, pitch, height)
        for number, value in zip(self.numbers, arguments[len(self._needs) :], strict=True):
            real = number.dtype == "f32"
            integers.append(struct.unpack("i", struct.pack("f", value))[0] if real else int(value))
        if self._compiled is None:
            assert self.load is not None, "call build() on the module first"
            self._compiled = self.load()
        self._compiled(integers, torch._C._cuda_getCurrentRawStream(device))
        counts["launches"] += 1
