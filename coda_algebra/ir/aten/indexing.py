"""ATen operators that read or write elements by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten import layout
from coda_algebra.ir.aten.registry import Unsupported, arbitrary, translates, verifier_only, where
from coda_algebra.ir.node import Node, Operand
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import ShapeError, Size, as_size, at_most, whole_quotient
from coda_algebra.ir.transposes import of_slice

Indices = Sequence[Node | None]


@translates("gather")
def _gather(x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    for axis, size in enumerate(index.shape):
        if axis != b.axis_of(x, dim):
            x = layout.narrow(x, axis, 0, size)
    return b.gather(x, index, dim)


@translates("take_along_dim")
def _take_along_dim(x: Node, index: Node, dim: int | None = None) -> Node:
    if dim is None:
        x, index, dim = layout.flatten(x), layout.flatten(index), 0
    return b.gather(x, _wrapped(index, x.shape[dim]), dim)


@verifier_only("index_select")
def index_select(x: Node, dim: int, index: Node) -> Node:
    return b.gather(x, _laid(index, x, dim), dim)


@verifier_only("embedding")
def _embedding(table: Node, index: Node, *options: Any) -> Node:
    return b.reshape(index_select(table, 0, index), (*index.shape, table.shape[1]))


def _wrapped(index: Node, size: Size) -> Node:
    """Negative indices count from the end. An `arange` has none."""
    source = index.inputs[0] if index.op == "reshape" else index
    return index if source.op == "iota" else b.where(b.lt(index, 0), index + size, index)


def _given(indices: Indices) -> tuple[int, list[Node]]:
    """Return the first indexed axis and the index tensors, which must be adjacent."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if any(index.dtype == torch.bool for index in given):
        raise Unsupported("indexing by a mask gives a shape that depends on the data")
    if axes[-1] - axes[0] >= len(axes):
        raise Unsupported("index tensors that are separated by a slice")
    return axes[0], given


def _is_pick(x: Node, indices: Indices) -> bool:
    """Whether this is `x[arange(len(x)), labels]`."""
    if x.rank != 2 or len(indices) != 2 or indices[1] is None:
        return False
    labels = indices[1]
    return indices[0] is b.iota(x.shape[0]) and labels.shape == x.shape[:1]


@translates("index.Tensor")
def _pick(x: Node, indices: Indices) -> Node:
    if not _is_pick(x, indices):
        raise Unsupported("indexing other than one label per row")
    _, (_, labels) = _given(indices)
    return c.squeeze(b.gather(x, c.unsqueeze(_wrapped(labels, x.shape[1]), 1), 1), 1)


@verifier_only("index.Tensor _unsafe_index")
def _index(x: Node, indices: Indices) -> Node:
    if _is_pick(x, indices):
        return _pick(x, indices)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if axes[-1] - axes[0] >= len(axes):  # separated by a slice, the indexed axes come first
        x = b.permute(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
        indices = [indices[axis] for axis in axes]
    first, given = _given(indices)
    rank = max(index.rank for index in given)
    x = b.reshape(x, (*x.shape[:first], *(1,) * rank, *x.shape[first:]))
    for index in given:
        index = c.with_rank(_wrapped(index, x.shape[first + rank]), first + rank)
        index = b.reshape(index, (*index.shape, *(1,) * (x.rank - first - rank)))
        x = c.squeeze(b.gather(x, index, first + rank), first + rank)
    return x


@translates("one_hot")
def _one_hot(labels: Node, classes: Size = -1) -> Node:
    if classes == -1:
        raise Unsupported("one_hot without num_classes has a shape that depends on the data")
    hit = b.eq(c.positions(classes, -1, labels.rank + 1), c.unsqueeze(labels, -1))
    return b.cast(hit, torch.int64)


def bincount(labels: Node, weights: Node | None = None, minlength: Size = 0) -> Node:
    """The meaning of `bincount` for labels that are known to be in `range(minlength)`."""
    return c.scatter_sum(weights or c.full(labels.shape, 1, torch.int64), labels, 0, minlength)


def _fitted(values: Operand, index: Node, x: Node, axis: int) -> Node:
    """The part of a scatter's source that its index covers."""
    if with_size(index.shape, axis) != with_size(x.shape, axis):
        raise Unsupported("a scatter whose index covers only part of the other axes")
    if not isinstance(values, Node) or not values.rank:
        return b.expand(b.cast(values, x.dtype), index.shape)
    for dim, size in enumerate(index.shape):
        values = layout.narrow(values, dim, 0, size)
    return values


@verifier_only("scatter_add")
def _scatter_add(x: Node, dim: int, index: Node, values: Operand) -> Node:
    axis = b.axis_of(x, dim)
    return x + c.scatter_sum(_fitted(values, index, x, axis), index, axis, x.shape[axis])


@verifier_only("scatter")
def _scatter(x: Node, dim: int, index: Node, values: Operand, reduce: str | None = None) -> Node:
    axis = b.axis_of(x, dim)
    if reduce == "add":
        return _scatter_add(x, dim, index, values)
    if reduce is not None:
        raise Unsupported(f"a scatter with reduce={reduce!r}")
    return _overwritten(x, axis, index, _fitted(values, index, x, axis))


def _writes(x: Node, axis: int, index: Node) -> Node:
    """How often each element of `x` is named by the index."""
    return c.scatter_sum(c.full(index.shape, 1, torch.int64), index, axis, x.shape[axis])


def _overwritten(x: Node, axis: int, index: Node, values: Node) -> Node:
    """Where several values go to one element, PyTorch leaves open which of them stays."""
    if index.shape[axis] == 1:
        return b.where(b.eq(c.positions(x.shape[axis], axis, x.rank), index), values, x)
    writes = _writes(x, axis, index)
    source = values.inputs[0] if values.op == "expand" else values
    if not source.rank or source.shape[axis] == 1:
        return b.where(b.eq(writes, 0), x, source)
    written = b.cast(c.scatter_sum(values, index, axis, x.shape[axis]), x.dtype)
    written = b.where(b.le(writes, 1), written, arbitrary("last write", x))
    return b.where(b.eq(writes, 0), x, written)


def _laid(index: Node, x: Node, dim: int) -> Node:
    """A vector of positions, along that axis of `x`."""
    return b.reshape(index, with_size((1,) * x.rank, b.axis_of(x, dim), -1))


@verifier_only("index_copy")
def _index_copy(x: Node, dim: int, index: Node, values: Node) -> Node:
    return _overwritten(x, b.axis_of(x, dim), _laid(index, x, dim), values)


@verifier_only("index_fill")
def _index_fill(x: Node, dim: int, index: Node, value: Operand) -> Node:
    filling = b.cast(value, x.dtype) if isinstance(value, Node) else b.const(value, x.dtype)
    return _index_copy(x, dim, _wrapped(index, x.shape[dim]), filling)


def _scatter_max(x: Node, axis: int, index: Node, values: Node, include_self: bool) -> Node:
    hit = b.eq(c.positions(x.shape[axis], axis + 1, x.rank + 1), c.unsqueeze(index, axis + 1))
    floor = c.unsqueeze(x if include_self else -b.max(-values, axis), axis)
    top = c.squeeze(b.max(b.where(hit, c.unsqueeze(values, axis + 1), floor), axis), axis)
    return b.maximum(top, x) if include_self else b.where(b.eq(_writes(x, axis, index), 0), x, top)


def _reduced_into(
    x: Node, axis: int, index: Node, values: Node, reduce: str, include_self: bool
) -> Node:
    if not x.dtype.is_floating_point or reduce not in ("sum", "mean", "amax", "amin"):
        raise Unsupported(f"scattering {x.dtype} with reduce={reduce!r}")
    if reduce == "amax":
        return _scatter_max(x, axis, index, values, include_self)
    if reduce == "amin":
        return -_scatter_max(-x, axis, index, -values, include_self)
    writes = _writes(x, axis, index)
    own = x if include_self else b.where(b.eq(writes, 0), x, 0)
    total = own + c.scatter_sum(values, index, axis, x.shape[axis])
    count = writes + 1 if include_self else b.maximum(writes, 1)
    return total / b.cast(count, x.dtype) if reduce == "mean" else total


@verifier_only("scatter_reduce")
def _scatter_reduce(
    x: Node, dim: int, index: Node, values: Node, reduce: str, include_self: bool = True
) -> Node:
    axis = b.axis_of(x, dim)
    return _reduced_into(x, axis, index, _fitted(values, index, x, axis), reduce, include_self)


@verifier_only("index_reduce")
def _index_reduce(
    x: Node, dim: int, index: Node, values: Node, reduce: str, include_self: bool = True
) -> Node:
    return _reduced_into(x, b.axis_of(x, dim), _laid(index, x, dim), values, reduce, include_self)


@verifier_only("index_add")
def _index_add(x: Node, dim: int, index: Node, values: Node, alpha: Any = 1) -> Node:
    axis = b.axis_of(x, dim)
    return x + c.scatter_sum(values * alpha, _laid(index, x, axis), axis, x.shape[axis])


@verifier_only("index_put _index_put_impl _unsafe_index_put")
def _index_put(
    x: Node, indices: Indices, values: Node, accumulate: bool = False, unsafe: bool = False
) -> Node:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and not values.rank:
        mask = b.reshape(mask, (*mask.shape, *(1,) * (x.rank - mask.rank)))
        return where(mask, x + values if accumulate else b.cast(values, x.dtype), x)
    first, given = _given(indices)
    if _is_pick(x, indices):
        labels = c.unsqueeze(_wrapped(given[1], x.shape[1]), 1)
        column = c.unsqueeze(layout.expand(values, x.shape[:1]), 1)
        return _scatter(x, 1, labels, column, "add" if accumulate else None)
    if len(given) != 1:
        raise Unsupported("an indexed write with several index tensors")
    labels = _wrapped(layout.flatten(given[0]), x.shape[first])
    if accumulate or values.rank:
        values = layout.expand(values, with_size(x.shape, first, *given[0].shape))
        values = b.reshape(values, with_size(x.shape, first, -1))
    return (_index_add if accumulate else _index_copy)(x, first, labels, b.cast(values, x.dtype))


@translates("slice_scatter")
def slice_scatter(
    x: Node,
    values: Node,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Node:
    axis, values = b.axis_of(x, dim), b.cast(values, x.dtype)
    size = x.shape[axis]
    start, end = layout.slice_bounds(size, start, end)
    if step == 1:
        return b.cat([b.slice(x, axis, 0, start), values, b.slice(x, axis, end, size)], axis)
    window = b.make("slice", [x], (axis, start, end, step))
    ones = c.full(with_size((1,) * x.rank, axis, window.shape[axis]), 1, x.dtype)
    written = of_slice(window, ones, 0)
    return b.where(b.eq(written, 1), of_slice(window, values, 0), x)


@translates("select_scatter")
def select_scatter(x: Node, values: Node, dim: int, index: Size) -> Node:
    end = None if index == -1 else as_size(index + 1)
    return slice_scatter(x, c.unsqueeze(values, dim), dim, index, end)


@verifier_only("diag_embed")
def _diag_embed(x: Node, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Node:
    if (dim1 % (x.rank + 1), dim2 % (x.rank + 1)) != (x.rank - 1, x.rank):
        raise Unsupported("diag_embed into other axes than the last two")
    x = c.pad(x, -1, max(-offset, 0), max(offset, 0))
    on_diagonal = b.eq(layout.diagonal_offset(x.shape[-1], x.shape[-1], x.rank + 1), offset)
    return b.where(on_diagonal, c.unsqueeze(x, -1), b.const(0, x.dtype))


@verifier_only("diagonal diagonal_copy")
def _diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    axes = b.axis_of(x, dim1), b.axis_of(x, dim2)
    x = b.permute(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    x = layout.sliced(x, -1 if offset > 0 else -2, abs(offset))
    length = x.shape[-1] if at_most(x.shape[-1], x.shape[-2]) else x.shape[-2]
    x = b.slice(b.slice(x, -1, 0, length), -2, 0, length)
    return c.squeeze(b.gather(x, c.positions(length, -2, x.rank), -1), -1)


verifier_only("trace")(lambda x: b.reshape(b.sum(_diagonal(x)), ()))


@verifier_only("diagonal_scatter")
def _diagonal_scatter(x: Node, values: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    if x.shape[dim1] != x.shape[dim2]:
        raise Unsupported("a write to a diagonal of a matrix that is not square")
    written = _diag_embed(c.full(values.shape, True, torch.bool), offset, dim1, dim2)
    return b.where(written, _diag_embed(values, offset, dim1, dim2), x)


@verifier_only("unfold")
def unfold(x: Node, dim: int, width: Size, step: Size) -> Node:
    axis = b.axis_of(x, dim)
    if not at_most(width, x.shape[axis]):
        raise ShapeError(f"a window of {width} does not fit axis {dim} of {x}")
    count = as_size(whole_quotient(as_size(x.shape[axis] - width), step) + 1)
    index = c.positions(count, axis, x.rank + 1) * step + c.positions(width, -1, x.rank + 1)
    return b.gather(c.unsqueeze(x, -1), index, axis)
