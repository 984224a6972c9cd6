"""Common functions, written in primitives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir.build import Axes
from coda_algebra.ir.node import Node, Operand
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import Shape, Size, product


def full(shape: Iterable[Any], value: Any, dtype: torch.dtype) -> Node:
    """A tensor filled with one constant."""
    return b.expand(b.const(value, dtype), shape)


def sqrt(x: Operand) -> Node:
    return b.pow(x, Fraction(1, 2))


def rsqrt(x: Operand) -> Node:
    return b.pow(x, Fraction(-1, 2))


def silu(x: Node) -> Node:
    return x * b.sigmoid(x)


def relu(x: Node) -> Node:
    """`max(x, 0)`, with gradient 0 at 0."""
    return b.where(b.le(x, 0), 0, x)


def sign(x: Node) -> Node:
    if x.dtype == torch.bool:
        return x
    return b.cast(b.gt(x, 0), x.dtype) - b.cast(b.lt(x, 0), x.dtype)


def mean(x: Node, axes: Axes = None) -> Node:
    """The mean over `axes`, which stay with size 1."""
    return b.sum(x, axes) / product(x.shape[axis] for axis in b.axes_of(x, axes))


def _shift_and_sum(x: Node, axes: Axes) -> tuple[Node, Node]:
    shift = b.detach(b.max(x, axes))
    return shift, b.sum(b.exp(x - shift), axes)


def logsumexp(x: Node, axes: Axes) -> Node:
    """`m + log(sum(exp(x - m)))` with `m = detach(max(x))`. The axes stay with size 1."""
    shift, total = _shift_and_sum(x, axes)
    return shift + b.log(total)


def softmax(x: Node, axes: Axes) -> Node:
    """`exp(x - m) / sum(exp(x - m))` with `m = detach(max(x))`."""
    shift, total = _shift_and_sum(x, axes)
    return b.exp(x - shift) / total


def log_softmax(x: Node, axes: Axes) -> Node:
    """`x - logsumexp(x)`."""
    return x - logsumexp(x, axes)


def transpose(x: Node, first: int = -2, second: int = -1) -> Node:
    """Swap two axes, by default the last two."""
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return b.permute(x, order)


def unsqueeze(x: Node, axis: int) -> Node:
    """Insert an axis of size 1."""
    axis %= x.rank + 1
    return b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Node, axes: Axes) -> Node:
    """Drop `axes`, which have size 1."""
    dropped = b.axes_of(x, axes)
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def with_rank(x: Node, rank: int) -> Node:
    """Add leading axes of size 1, as PyTorch does to broadcast."""
    return b.reshape(x, (1,) * (rank - x.rank) + x.shape)


def positions(size: Size, axis: int, rank: int) -> Node:
    """`iota(size)` laid along one axis of a tensor of the given rank."""
    return b.reshape(b.iota(size), with_size((1,) * rank, axis % rank, size))


def interleave(parts: Sequence[Node], axis: int) -> Node:
    """Take elements from the equal-shaped `parts` in turn along `axis`."""
    axis = b.axis_of(parts[0], axis)
    stacked = b.cat([unsqueeze(part, axis + 1) for part in parts], axis + 1)
    return b.reshape(stacked, with_size(parts[0].shape, axis, parts[0].shape[axis] * len(parts)))


def pad(x: Node, axis: int, before: Size, after: Size, value: Any = 0) -> Node:
    """Extend `axis` with a constant at both ends."""
    axis = b.axis_of(x, axis)
    head, tail = (full(with_size(x.shape, axis, n), value, x.dtype) for n in (before, after))
    return b.cat([head, x, tail], axis)


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo broadcasting: sum over the axes that have size 1 in `shape`, or all if it is `()`."""
    if not shape:
        return b.reshape(b.sum(x), ())
    return b.sum(x, [axis for axis, size in enumerate(shape) if size == 1]) if x.shape else x


def first_position(mask: Node, axis: int) -> Node:
    """The position of the first true element along `axis`, which stays with size 1."""
    size = mask.shape[axis]
    return -b.max(-b.where(mask, positions(size, axis, mask.rank), size), axis)


def position_of_max(x: Node, top: Node, axis: int) -> Node:
    """Where `x` first reaches its maximum `top`. As in PyTorch, a NaN is that maximum."""
    return first_position(b.logical_or(b.eq(x, top), b.ne(x, x)), axis)


def scatter_sum(values: Node, index: Node, axis: int, size: Size) -> Node:
    """Add each value at its index along `axis`, into zeros of that `size`: gather's transpose."""
    if index.shape[axis] == 1:
        return b.where(b.eq(positions(size, axis, index.rank), index), values, 0)
    hit = b.eq(positions(size, axis + 1, index.rank + 1), unsqueeze(index, axis + 1))
    return squeeze(b.sum(b.where(hit, unsqueeze(values, axis + 1), 0), axis), axis)
