"""A declared kernel on the host: its identity, its launches, and the buffers that they need."""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import inspect
import struct
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from coda_algebra.lower.device.loading import Launcher
from coda_algebra.lower.device.operands import (
    ATTEMPT,
    FIRST_ROW,
    IN_RUNS,
    LOWEST,
    STRIP,
    Chunk,
    Columns,
    Factor,
    GemmTiling,
    Guard,
    Index,
    Number,
    Pairing,
    Scalar,
    Segment,
    Swapping,
    Tile,
    Tiling,
    Transposing,
)

counts: Counter[str] = Counter()
"""How many kernels this process has launched and compiled."""


def dense(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, for the current device, at a third of the cost."""
    if device.type != "cuda":
        return torch.empty((rows, columns), dtype=dtype, device=device)
    return _empty_strided_cuda((rows, columns), (columns, 1), dtype)  # type: ignore[no-any-return]


def padded(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A matrix whose rows start on multiples of 16 bytes, as TMA needs."""
    return dense(rows, columns + -columns % (16 // dtype.itemsize), dtype, device)[:, :columns]


def aligned(matrix: Tensor, address_bits: int = 15, boxed: bool = True) -> Tensor:
    """The matrix, or a copy if its columns lie apart, or its rows do not start as they must."""
    (height, width), (pitch, step) = matrix.shape, matrix.stride()
    if (
        matrix.data_ptr() & address_bits
        or (boxed and (pitch * matrix.itemsize & 15 or pitch < width))
        or (step != 1 and width != 1)
    ):
        from coda_algebra.lower.device.copying import copied_into  # which has kernels itself

        return copied_into(padded(height, width, matrix.dtype, matrix.device), matrix)
    return matrix


def donated(saved: Tensor) -> Tensor:
    """Let the backward overwrite a saved matrix, unless a saved-tensor hook may hold on to it."""
    vars(saved)["donated"] = torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    return saved


def spare(saved: Tensor) -> Tensor:
    """A matrix to overwrite: a copy, unless it is donated and autograd is about to drop it."""
    retained = torch._C._autograd._get_current_graph_task_keep_graph()  # also outside autograd
    if not retained and vars(saved).pop("donated", False):
        return saved
    return saved.clone(memory_format=torch.contiguous_format)


def product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """`a @ b` without rounding to 16 bits, added into `total` if there is one."""
    if a.itemsize != 2:
        return a @ b if total is None else total.add_(a @ b)
    if total is None:
        return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def merged(partials: Tensor, how: str) -> Tensor:
    """Finish a reduction in PyTorch, from partials along axis 0."""
    if how != "sumexp":
        return partials.sum(0) if how == "sum" else partials.amax(0)
    tops, sums = partials.chunk(2)
    return (sums * (tops - tops.amax(0).clamp(min=LOWEST)).exp()).sum(0)


@functools.cache
def processors(device: int) -> int:
    """A launch's first integer."""
    return torch.cuda.get_device_properties(device).multi_processor_count


def _needs(uses: Sequence[Any]) -> tuple[int, bool, bool]:
    """The bits that must be clear in a buffer's address, if it is boxed, and if its rows repeat."""
    boxed = any(isinstance(x, Tile | Factor) or (isinstance(x, Columns) and x.each) for x in uses)
    in_pieces = boxed or any(isinstance(x, Columns) for x in uses)
    return 15 * in_pieces, boxed, any(isinstance(x, Tile) and x.cyclic for x in uses)


class _Nameless(ast.NodeTransformer):
    """Replaces each expression by a digest, the same whether or not its parts have names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        tree: Any = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]
        self.variables = {x.arg: ast.Name(f"_{i}") for i, x in enumerate(tree.args.args)}
        self.statements = [ast.unparse(x) for x in map(self.visit, tree.body) if x]

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(name):
                return self.variables.get(name, node)
            case ast.Assign([ast.Name(name)], value):
                self.variables[name] = self.visit(value)
                return None
            case ast.BinOp() | ast.UnaryOp() | ast.Call():
                text = ast.unparse(self.generic_visit(node))
                return ast.Name("_" + hashlib.sha256(text.encode()).hexdigest())
        return self.generic_visit(node)


class Kernel:
    """Call it with the number of rows, a matrix for each of `buffers`, and then its numbers.

    It returns at once if the scalar `unless_one` is 1.
    """

    def __init__(
        self,
        buffers: str,
        tiling: Tiling | Pairing | Swapping | Transposing,
        *segments: Segment,
        chunk: Chunk | None = None,
        unless_one: Scalar | None = None,
    ) -> None:
        self.buffers, self.tiling, self.segments = buffers.split(), tiling, segments
        self.chunk, self.unless_one = chunk, unless_one
        operands = [x for segment in segments for x in segment.operands]
        self.numbers = list(dict.fromkeys(x for x in operands if isinstance(x, Number)))
        self.guard = next((x for x in operands if isinstance(x, Guard)), None)
        self.numbers += [FIRST_ROW] * (chunk is not None) + [ATTEMPT] * (self.guard is not None)
        self.count = self.pointer(len(self.buffers)) + len(self.numbers)  # of a launch's integers
        self.load: Callable[[], Launcher] | None = None  # set by `build`
        self._needs = [_needs([x for x in operands if x.buffer == name]) for name in self.buffers]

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
                if fields.get("low"):
                    fields["low"] = order.index(fields["low"])
                return type(x).__name__, nameless(list(fields.values()))
            if callable(x):
                return _Nameless(x).statements
            return x

        chunk = self.chunk and [x and order.index(x) for x in dataclasses.astuple(self.chunk)]
        said = [len(self.buffers), self.tiling, self.segments, chunk, self.unless_one]
        return hashlib.sha256(repr(nameless(said)).encode()).hexdigest()

    def __call__(self, rows: int, *arguments: Any) -> None:
        integers, matrices = self.integers(rows, arguments)
        self.launch(integers, matrices[0].get_device())

    def integers(self, rows: int, arguments: Sequence[Any]) -> tuple[list[int], list[Tensor]]:
        """What a launch takes, and the matrices that it points to: copies, where it needs them."""
        integers, matrices = [0, 0, rows], []
        for matrix, (address_bits, boxed, cyclic) in zip(arguments, self._needs, strict=False):
            if cyclic and matrix.shape[0] % STRIP and matrix.shape[0] < rows:
                matrix = matrix.repeat(STRIP, 1)  # so that no box wraps around
            matrix = aligned(matrix, address_bits, boxed)
            integers += (matrix.data_ptr(), matrix.stride(0), matrix.shape[0])
            matrices.append(matrix)
        for number, value in zip(self.numbers, arguments[len(matrices) :], strict=True):
            real = number.dtype == "f32"
            integers.append(struct.unpack("i", struct.pack("f", value))[0] if real else int(value))
        return integers, matrices

    @staticmethod
    def pointer(buffer: int) -> int:
        """Which of the integers is a buffer's address."""
        return 3 + 3 * buffer

    def wants_idle_gpu(self, rows: int) -> bool:
        """An early start would upset a GEMM's runs, or crowd a row kernel onto few processors."""
        if isinstance(self.tiling, GemmTiling):
            return bool(self.tiling.most_pairs(rows, self.segments) >= IN_RUNS)
        return any(segment.tiles for segment in self.segments)

    @functools.cached_property
    def launcher(self) -> Launcher:
        assert self.load is not None, "call build() on the module first"
        return self.load()

    def launch(self, integers: list[int], device: int) -> None:
        integers[0] = processors(device)
        self.launcher(integers, torch._C._cuda_getCurrentRawStream(device))
        counts["launches"] += 1
