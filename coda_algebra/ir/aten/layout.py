"""ATen operators that create tensors or rearrange their elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten.registry import Unsupported, translates, verifier_only
from coda_algebra.ir.node import Node
from coda_algebra.ir.shape_rules import broadcast, with_size
from coda_algebra.ir.sizes import (
    ShapeError,
    Size,
    as_size,
    at_most,
    product,
    whole_quotient,
)

UNBOUNDED = 2**62
"""PyTorch writes the open end of a slice as a number above this."""

translates("view.default reshape _unsafe_view view_copy.default")(b.reshape)
translates("view_as reshape_as")(lambda x, other: b.reshape(x, other.shape))
translates("permute")(b.permute)
translates("unsqueeze")(c.unsqueeze)
translates("transpose swapaxes swapdims mT")(c.transpose)
translates("t numpy_T")(lambda x: b.permute(x, reversed(range(x.rank))))


@translates("flatten")
def flatten(x: Node, start: int = 0, end: int = -1) -> Node:
    if not x.rank:
        return b.reshape(x, [1])
    start, stop = b.axis_of(x, start), b.axis_of(x, end) + 1
    return b.reshape(x, (*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]))


@translates("unflatten")
def _unflatten(x: Node, dim: int, sizes: Sequence[Size]) -> Node:
    return b.reshape(x, with_size(x.shape, b.axis_of(x, dim), *sizes))


@translates("squeeze")
def _squeeze(x: Node, dim: b.Axes = None) -> Node:
    axes = b.axes_of(x, dim) if x.rank else ()
    return c.squeeze(x, [a for a in axes if x.shape[a] != 0 and at_most(x.shape[a], 1)])


@translates("expand broadcast_to")
def expand(x: Node, sizes: Sequence[Size], implicit: bool = False) -> Node:
    ranked = c.with_rank(x, len(sizes))
    shape = [old if new == -1 else new for old, new in zip(ranked.shape, sizes, strict=True)]
    return b.expand(ranked if x.rank else x, shape)


translates("expand_as")(lambda x, other: expand(x, other.shape))
translates("copy")(lambda x, source, non_blocking=False: expand(b.cast(source, x.dtype), x.shape))


@translates("broadcast_tensors")
def broadcast_tensors(tensors: Sequence[Node]) -> tuple[Node, ...]:
    rank = max(x.rank for x in tensors)
    shape = broadcast([c.with_rank(x, rank).shape for x in tensors])
    return tuple(expand(x, shape) for x in tensors)


def _clipped(bound: Size, size: Size) -> Size:
    """Where a slice bound lands on an axis, by Python's rules."""
    if isinstance(bound, int) and bound >= UNBOUNDED:
        return size
    if not at_most(0, bound):
        return as_size(size + bound) if at_most(-bound, size) else 0
    return bound if at_most(bound, size) else size


def slice_bounds(size: Size, start: Size | None, end: Size | None) -> tuple[Size, Size]:
    """Return bounds with `0 <= start <= end <= size` that select the same elements."""
    start = 0 if start is None else _clipped(start, size)
    end = size if end is None else _clipped(end, size)
    return start, end if at_most(start, end) else start


@translates("slice slice_copy")
def sliced(
    x: Node, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Node:
    start, end = slice_bounds(x.shape[b.axis_of(x, dim)], start, end)
    whole_quotient(
        as_size(end - start + step - 1), step
    )  # raises if the length depends on a remainder
    return b.slice(x, dim, start, end, step)


@translates("narrow narrow_copy")
def narrow(x: Node, dim: int, start: Size, length: Size) -> Node:
    size = x.shape[b.axis_of(x, dim)]
    start = start if at_most(0, start) else as_size(start + size)
    if not (at_most(0, start) and at_most(start + length, size)):
        raise ShapeError(f"{length} elements from {start} on do not fit axis {dim} of {x}")
    return b.slice(x, dim, start, start + length)


@translates("select select_copy")
def select(x: Node, dim: int, index: Size) -> Node:
    return c.squeeze(narrow(x, dim, index, 1), dim)


@translates("split_with_sizes split.sizes unsafe_split_with_sizes")
def _split_with_sizes(x: Node, sizes: Sequence[Size], dim: int = 0) -> tuple[Node, ...]:
    if as_size(sum(sizes)) != x.shape[dim]:
        raise ShapeError(f"the sizes {list(sizes)} do not add up to axis {dim} of {x}")
    return tuple(narrow(x, dim, as_size(sum(sizes[:i])), n) for i, n in enumerate(sizes))


@translates("split unsafe_split")
def _split(x: Node, length: Size, dim: int = 0) -> tuple[Node, ...]:
    size = x.shape[dim]
    if length == 0 and size != 0:
        raise ShapeError(f"cannot split {x} into parts of size 0")
    if isinstance(length, int) and not isinstance(size, int):
        raise Unsupported(f"splitting {size} by {length} gives a size-dependent number of parts")
    lengths = []
    while not at_most(size, length):
        lengths.append(length)
        size = as_size(size - length)
    return _split_with_sizes(x, [*lengths, size], dim)


@translates("chunk unsafe_chunk")
def chunk(x: Node, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    return _split(x, whole_quotient(as_size(x.shape[dim] + chunks - 1), chunks), dim)


@translates("unbind")
def unbind(x: Node, dim: int = 0) -> tuple[Node, ...]:
    count = x.shape[dim]
    if not isinstance(count, int):
        raise Unsupported(f"unbinding an axis of size {count} gives a size-dependent tuple")
    return tuple(select(x, dim, i) for i in range(count))


@translates("cat concat concatenate")
def _cat(parts: Sequence[Node], dim: int = 0) -> Node:
    return b.cat([part for part in parts if part.shape != (0,)] or parts, dim)


@translates("stack")
def _stack(parts: Sequence[Node], dim: int = 0) -> Node:
    return b.cat([c.unsqueeze(part, dim) for part in parts], dim)


@translates("constant_pad_nd")
def _constant_pad(x: Node, pad: Sequence[Size], value: Any = 0) -> Node:
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.rank - 1 - i
        head, tail = (0 if at_most(0, n) else as_size(-n) for n in (before, after))
        x = narrow(x, axis, head, as_size(x.shape[axis] - head - tail))
        x = c.pad(x, axis, as_size(before + head), as_size(after + tail), value)
    return x


@translates("pad")
def _pad(x: Node, pad: Sequence[Size], mode: str = "constant", value: Any = None) -> Node:
    if mode != "constant":
        raise Unsupported(f"padding in mode {mode!r}")
    return _constant_pad(x, pad, value or 0)


def _repeated(x: Node, axis: int, count: Size, inner: bool) -> Node:
    """Repeat each element in place if `inner`, else the whole axis."""
    size = x.shape[axis]
    if count == 1 or size == 1:
        return b.expand(x, with_size(x.shape, axis, size * count))
    new_axis = axis + 1 if inner else axis
    copies = c.unsqueeze(x, new_axis)
    copies = b.expand(copies, with_size(copies.shape, new_axis, count))
    return b.reshape(copies, with_size(x.shape, axis, size * count))


@translates("repeat tile")
def _repeat(x: Node, repeats: Sequence[Size]) -> Node:
    x = c.with_rank(x, len(repeats))
    for axis, count in enumerate(repeats, x.rank - len(repeats)):
        x = _repeated(x, axis, count, inner=False)
    return x


@translates("repeat_interleave.self_int")
def _repeat_interleave(
    x: Node, count: Size, dim: int | None = None, output_size: Any = None
) -> Node:
    x = flatten(x) if dim is None else x
    return _repeated(x, b.axis_of(x, dim or 0), count, inner=True)


@translates("roll")
def _roll(x: Node, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Node:
    if not dims:
        return b.reshape(_roll(flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        if isinstance(shift, int) and isinstance(size, int):
            shift %= size
        cut = as_size(size - shift if at_most(0, shift) else -shift)
        if not (at_most(0, cut) and at_most(cut, size)):
            raise Unsupported("a roll by more than the size of its axis")
        x = b.cat([b.slice(x, dim, cut, size), b.slice(x, dim, 0, cut)], dim)
    return x


@translates("flip")
def _flip(x: Node, dims: Sequence[int]) -> Node:
    for axis in b.axes_of(x, dims):
        size = x.shape[axis]
        if size == 2:
            x = b.cat([b.slice(x, axis, 1, 2), b.slice(x, axis, 0, 1)], axis)
        else:
            x = b.gather(x, (size - 1) - c.positions(size, axis, x.rank), axis)
    return x


@verifier_only("rot90")
def _rot90(x: Node, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Node:
    for _ in range(turns % 4):
        x = c.transpose(_flip(x, dims[1:]), *dims)
    return x


@verifier_only("block_diag")
def _block_diag(blocks: Sequence[Node]) -> Node:
    matrices = [c.with_rank(block, 2) for block in blocks]
    widths = [matrix.shape[1] for matrix in matrices]
    rows = (c.pad(x, 1, sum(widths[:i]), sum(widths[i + 1 :])) for i, x in enumerate(matrices))
    return b.cat(list(rows), 0)


# ---- Factories ----------------------------------------------------------------------------------


@translates("full")
def _full(shape: Sequence[Size], value: Any, dtype: torch.dtype | None = None) -> Node:
    inferred = b.const(value).dtype
    dtype = dtype or (torch.get_default_dtype() if inferred.is_floating_point else inferred)
    return c.full(shape, value, dtype)


def _register_fills(name: str, value: float) -> None:
    translates(name)(lambda shape, dtype=None: _full(shape, value, dtype))
    translates(f"{name}_like")(lambda x, dtype=None: _full(x.shape, value, dtype or x.dtype))
    translates(f"new_{name}")(lambda x, shape, dtype=None: _full(shape, value, dtype or x.dtype))


_register_fills("zeros", 0.0)
_register_fills("ones", 1.0)
translates("full_like fill.Scalar")(lambda x, v, dtype=None: _full(x.shape, v, dtype or x.dtype))
translates("new_full")(lambda x, shape, v, dtype=None: _full(shape, v, dtype or x.dtype))
translates("fill.Tensor")(lambda x, value: expand(b.cast(value, x.dtype), x.shape))
translates("zero")(lambda x: c.full(x.shape, 0, x.dtype))
translates("scalar_tensor")(lambda v, dtype=None: _full((), v, dtype or torch.get_default_dtype()))


@translates("arange")
def _arange(*bounds: Size, dtype: torch.dtype | None = None) -> Node:
    if any(isinstance(bound, float) for bound in bounds):
        if any(bound % 1 for bound in bounds if isinstance(bound, float)):
            raise Unsupported("arange with fractional bounds")
        whole = (int(bound) if isinstance(bound, float) else bound for bound in bounds)
        return _arange(*whole, dtype=dtype or torch.get_default_dtype())
    start, end = (0, bounds[0]) if len(bounds) == 1 else bounds[:2]
    step = bounds[2] if len(bounds) == 3 else 1
    span, stride = (end - start, step) if at_most(0, step) else (start - end, -step)
    count = whole_quotient(as_size(span + stride - 1), stride) if at_most(0, span) else 0
    return b.cast(b.iota(count) * step + start, dtype or torch.int64)


def diagonal_offset(rows: Size, columns: Size, rank: int = 2) -> Node:
    """Column minus row, over the last two axes."""
    return c.positions(columns, -1, rank) - c.positions(rows, -2, rank)


@translates("eye")
def _eye(rows: Size, columns: Size | None = None, dtype: torch.dtype | None = None) -> Node:
    offset = diagonal_offset(rows, rows if columns is None else columns)
    return b.cast(b.eq(offset, 0), dtype or torch.get_default_dtype())


@translates("tril")
def _tril(x: Node, diagonal: Size = 0) -> Node:
    kept = b.le(diagonal_offset(x.shape[-2], x.shape[-1], x.rank), diagonal)
    return b.where(kept, x, b.const(0, x.dtype))


@translates("triu")
def _triu(x: Node, diagonal: Size = 0) -> Node:
    return c.transpose(_tril(c.transpose(x), -diagonal))
