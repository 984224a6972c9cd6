"""Runs a generated module on the CPU, so that all but the device library is tested without a GPU.

Functions see tensors of one chunk each. Columns past a ragged edge hold NaN.
"""

import ctypes
import functools
import math
import re
import struct
from types import SimpleNamespace

import torch

from coda_algebra.lower import module as lowering
from coda_algebra.lower.device import copying, kernel, operands
from coda_algebra.lower.device.operands import (
    Cell,
    ColumnPartials,
    Columns,
    Guard,
    Index,
    Number,
    Pairing,
    RowPartials,
    Rows,
    Scalar,
    Swapping,
)
from coda_algebra.runtime import gpu
from coda_algebra.runtime.replay import replayed


def _groups(x, size):
    return x.unflatten(1, (-1, size))


def _join(*parts, widths):
    rows = max(len(part) for part in parts)
    grouped = [_groups(x.expand(rows, -1), w) for x, w in zip(parts, widths, strict=True)]
    return torch.cat(grouped, 2).flatten(1)


def _lifted(function):
    return lambda *xs: function(*map(torch.as_tensor, xs))


_SAME = [
    "exp",
    "log",
    "tanh",
    "sigmoid",
    "erf",
    "sin",
    "cos",
    "sqrt",
    "rsqrt",
    "maximum",
    "minimum",
    "where",
    "absolute",
    "less",
]
_RENAMED = {"at_most": "le", "equal": "eq", "differs": "ne", "both": "logical_and",
            "either": "logical_or", "negation": "logical_not", "power": "pow",
            "coarse_tanh": "tanh", "coarse_erf": "erf"}  # fmt: skip
_HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}
VOCABULARY = {
    name: _lifted(getattr(torch, _RENAMED.get(name, name))) for name in [*_SAME, *_RENAMED]
}
VOCABULARY |= {
    "inf": math.inf,
    "real": _lifted(torch.Tensor.float),
    "integer": _lifted(torch.Tensor.long),
    "rounded": lambda x, dtype: torch.as_tensor(x).to(_HALVES[dtype]).float(),
    "pick": lambda x, start, stop, of: _groups(x, of)[..., start:stop].flatten(1),
    "take": lambda x, a, b, of: _groups(x, of)[..., torch.arange(a, b) % of].flatten(1),
    "join": _join,
    "put": lambda column, x: torch.cat(torch.broadcast_tensors(column, torch.as_tensor(x)), 1),
    "fold": lambda how, x, of: _groups(x, of).sum(2) if how == "sum" else _groups(x, of).amax(2),
    "spread": lambda x, over: x.repeat_interleave(over, 1),
    "widen": lambda x, columns: torch.as_tensor(x).reshape(-1, 1).expand(-1, columns),
}


def _chunk(matrix, index, size):
    part = matrix[:, index * size : (index + 1) * size]
    part = part.float() if part.is_floating_point() else part
    return torch.nn.functional.pad(
        part, (0, size - part.shape[1]), value=math.nan if part.is_floating_point() else 0
    )


def _at(address, pitch, height, width, dtype):
    memory = ctypes.c_byte * (((height - 1) * pitch + width) * dtype.itemsize)
    flat = torch.frombuffer(memory.from_address(address), dtype=dtype)
    return flat.as_strided((height, width), (pitch, 1))


def _pair(flags, partners, scratch, count):
    flags, rows = flags.flatten(), torch.arange(len(flags))
    count[:] = live = flags.sum()
    dead, late = rows[~flags & (rows < live)], rows[flags & (rows >= live)].flip(0)
    rows[dead], rows[late] = late, dead
    partners[:, 0] = rows


def _swap(matrix, partners, count, restores):
    if restores:
        matrix[count.item() :] = 0
    matrix[:] = matrix[partners[:, 0]]


class Kernel(kernel.Kernel):
    @functools.cached_property
    def forms(self):
        """For each count of rows, the widths and dtypes that a compiled kernel would know."""
        return {}

    def integers(self, rows, arguments):
        integers, matrices = super().integers(rows, arguments)
        written = {x.buffer for segment in self.segments for x in segment.writes}
        pairs = zip(self.buffers, arguments, matrices, strict=False)
        assert all(x is y for name, x, y in pairs if name in written), "a result goes into a copy"
        self.forms[rows] = [(x.shape[1], x.dtype) for x in matrices]
        return integers, matrices

    @property
    def launcher(self):
        return self

    def bound(self, cells, positions):
        *integers, _, _ = map(ctypes.c_int64.from_address, cells.pointers(positions))
        return lambda: self.launch([x.value for x in integers], -1)

    def launch(self, integers, device):
        """Like a GPU, it knows a matrix only by its address, pitch and height."""
        self.rows, rest = integers[2], iter(integers[3:])
        self.given = {
            name: _at(next(rest), next(rest), next(rest), *form)
            for name, form in zip(self.buffers, self.forms[self.rows], strict=True)
        }
        for number, bits in zip(self.numbers, rest, strict=True):
            real = number.dtype == "f32"
            self.given[number.buffer] = (
                struct.unpack("f", struct.pack("i", bits))[0] if real else bits
            )
        if isinstance(self.tiling, Pairing):
            _pair(*self.given.values())
        if isinstance(self.tiling, Swapping):
            _swap(*self.given.values(), self.tiling.restores)
        if self.guard and self.given[operands.ATTEMPT.buffer] > self.given[self.guard.flag.buffer]:
            return
        if self.unless_one and self._read(self.unless_one, 0) == 1:
            return
        for segment in self.segments:
            products = [
                sum(
                    self._factor(a) @ self._factor(b)
                    for a, b in zip(segment.left, rights, strict=True)
                )
                for rights in segment.right
            ]
            rows = len(products[0]) if products else self.rows
            assert operands.bands(rows) == operands.bands(self.rows) * segment.stack
            chunks = [
                segment.function(
                    *(_chunk(x, i, segment.chunk) for x in products),
                    *(self._read(x, i) for x in segment.reads),
                )
                for i in range(-(-segment.width // segment.chunk))
            ]
            for target, pieces in zip(segment.writes, zip(*chunks, strict=True), strict=True):
                pieces = [torch.atleast_2d(torch.as_tensor(x)).expand(rows, -1) for x in pieces]
                self._write(segment, target, pieces)
        kernel.counts["emulated"] += 1

    def _factor(self, x):
        block = self.given[x.buffer][x.row :, x.column :][: x.rows, : x.columns].float()
        return block.T if x.transposed else block

    def _low(self, x):
        strips = self.given[x.low].view(torch.int8)
        return strips.view(len(strips) * operands.STRIP, -1)[: self.rows, : x.width]

    def _refined(self, x):
        bits = self.given[x.buffer].float().view(torch.int32) + (self._low(x).int() << 8)
        return bits.view(torch.float32)

    def _parts(self, x, rows):
        """The partial that each row goes into."""
        rows = torch.arange(rows)
        return rows // operands.STRIP + (rows // self.given[x.each.buffer] if x.each else 0)

    def _read(self, x, index):
        if isinstance(x, Number):
            return torch.tensor([[self.given[x.buffer]]])
        buffer = (
            torch.arange(x.column + x.width)[None] if isinstance(x, Index) else self.given[x.buffer]
        )
        if isinstance(x, RowPartials):
            return kernel.merged(buffer[: x.count * (1 + (x.how == "sumexp"))], x.how)[:, None]
        if isinstance(x, ColumnPartials) and x.each:
            parts = self._parts(x, self.rows * self.given[x.each.buffer])
            own = parts.view(self.rows, -1)
            buffer = torch.stack([buffer[row[0] : row[-1] + 1].sum(0) for row in own])
        elif isinstance(x, ColumnPartials):
            buffer = buffer.sum(0, keepdim=True)
        elif getattr(x, "each", None):
            buffer = buffer[torch.arange(self.rows) // self.given[x.each.buffer] % len(buffer)]
        elif getattr(x, "cyclic", False):
            buffer = buffer[torch.arange(self.rows) % len(buffer)]
        if getattr(x, "scattered", False):
            order = self.given[self.chunk.order][self.given[operands.FIRST_ROW.buffer] :]
            buffer = buffer[order[: self.rows, 0]]
        buffer = (self._refined(x) if getattr(x, "low", "") else buffer)[:, x.column :]
        if isinstance(x, Rows | Scalar) or x.width == 1:
            return _chunk(buffer, 0, 1)
        if x.period:
            return _chunk(buffer, 0, x.period).repeat(1, x.chunk // x.period)
        return _chunk(buffer[:, : x.width], index, x.chunk)

    def _write(self, segment, x, pieces):
        buffer = self.given[x.buffer]
        if isinstance(x, Rows):
            buffer[:] = pieces[0]
            return
        if isinstance(x, Cell):
            column, value = pieces[0].chunk(2, 1)
            buffer[:] = torch.where(torch.arange(x.width) == column, value, buffer)
            return
        if isinstance(x, Columns):  # one thread holds a column, however wide a constant is
            pieces = [piece[:, : x.chunk] for piece in pieces]
        assert all(piece.shape[1] == x.chunk for piece in pieces)
        value = torch.cat(pieces, 1)[:, : x.width]
        if isinstance(x, Guard):
            top = value.amax(1, keepdim=True)
            low = top - self.given[x.estimate.buffer] > x.margin
            buffer[low] = top[low]
            self.given[x.flag.buffer] |= low.any()
            return
        if isinstance(x, RowPartials):
            parts = self.tiling.parts(segment)
            for i, part in enumerate(value.tensor_split(parts, 1), x.first):
                buffer[i] = part.sum(1) if x.how == "sum" else part.amax(1)
                if x.how == "sumexp":
                    buffer[x.count + i] = (part - buffer[i, :, None]).exp().nan_to_num(0).sum(1)
            return
        if isinstance(x, ColumnPartials):
            parts = self._parts(x, len(value))
            sums = torch.full((len(buffer), x.width), math.nan).index_fill(0, parts, 0)
            value = sums.index_add(0, parts, value.float())
        if getattr(x, "adds", False) and self.given[operands.FIRST_ROW.buffer]:
            value = value + (self._refined(x) if x.low else buffer)[:, x.column :][:, : x.width]
        if getattr(x, "low", ""):
            gap = value.view(torch.int32) - value.bfloat16().float().view(torch.int32)
            self._low(x)[:] = (gap + 0x80).clamp(max=0x7FFF) >> 8
        buffer[:, x.column : x.column + x.width] = value[: len(buffer)]


def _widened(x):
    return x.float() if x.itemsize == 2 else x


def imported(source):
    """Stands in for `runtime.gpu.imported`."""
    source = re.sub(r"^from .*$", "", source, flags=re.MULTILINE)
    scope = {**vars(operands), **vars(kernel), **vars(copying), **VOCABULARY, "Kernel": Kernel}
    scope["product"] = lambda a, b, *total: kernel.product(_widened(a), _widened(b), *total)
    scope["cute"] = SimpleNamespace(jit=lambda function: function)
    exec(source, scope)
    return SimpleNamespace(**scope | {"__file__": "an emulated module"})


def executors(schedule):
    """Stands in for `runtime.gpu.executors`."""
    entries = gpu.entries(imported(lowering.source([schedule])))
    return [x.run for x in replayed(entries, schedule, -1)]
