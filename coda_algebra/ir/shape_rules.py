"""The shape of each primitive's result, with the checks that its operands fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from coda_algebra.ir.sizes import (
    Shape,
    ShapeError,
    as_size,
    floor_quotient,
    format_shape,
    product,
)

Attrs = tuple[Any, ...]


def _mismatch(problem: str, shapes: Sequence[Shape]) -> ShapeError:
    return ShapeError(f"{problem}: {' and '.join(map(format_shape, shapes))}")


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """Return the common shape of operands that have equal rank or rank 0."""
    result: Shape = ()
    for shape in shapes:
        if not result:
            result = shape
        elif shape and shape != result:
            if len(shape) != len(result):
                raise _mismatch("operands need equal rank or rank 0", shapes)
            if any(a != b and a != 1 and b != 1 for a, b in zip(result, shape, strict=True)):
                raise _mismatch("shapes do not broadcast", shapes)
            result = tuple(b if a == 1 else a for a, b in zip(result, shape, strict=True))
    return result


def with_size[Entry](shape: tuple[Entry, ...], axis: int, *sizes: Entry) -> tuple[Entry, ...]:
    """Return a shape, or an index, with one axis replaced by `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def declared(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    return shape


def elementwise(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    return broadcast(shapes)


def reduction(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    return tuple(1 if axis in attrs[0] else size for axis, size in enumerate(shapes[0]))


def matmul(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    left, right = shapes
    if len(left) != len(right) or len(left) < 2:
        raise _mismatch("matmul needs operands of equal rank, at least 2", shapes)
    if left[-1] != right[-2]:
        raise _mismatch("the inner sizes of a matmul differ", shapes)
    return (*broadcast([left[:-2], right[:-2]]), left[-2], right[-1])


def reshape(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    if product(shapes[0]) != product(shape):
        raise _mismatch("a reshape changes the number of elements", [shapes[0], shape])
    return shape


def permute(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    if sorted(attrs[0]) != list(range(len(shapes[0]))):
        raise _mismatch(f"{attrs[0]} does not permute the axes", shapes)
    return tuple(shapes[0][axis] for axis in attrs[0])


def expand(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    if broadcast([shapes[0], shape]) != shape:
        raise _mismatch("only axes of size 1 expand", [shapes[0], shape])
    return shape


def sliced(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    axis, start, stop, step = attrs
    bounds = (start, as_size(stop - start), as_size(shapes[0][axis] - stop))
    if any(isinstance(bound, int) and bound < 0 for bound in bounds):
        raise _mismatch(f"the slice {start}:{stop} leaves axis {axis}", shapes)
    return with_size(shapes[0], axis, floor_quotient(as_size(stop - start + step - 1), step))


def cat(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    (axis,) = attrs
    if len({with_size(part, axis, 1) for part in shapes}) != 1:
        raise _mismatch(f"the parts of a cat differ off axis {axis}", shapes)
    return with_size(shapes[0], axis, as_size(sum(part[axis] for part in shapes)))


def gather(shapes: Sequence[Shape], attrs: Attrs, shape: Shape) -> Shape:
    source, index = shapes
    if len(source) != len(index):
        raise _mismatch("gather needs a source and an index of equal rank", shapes)
    return broadcast([with_size(source, attrs[0], 1), index])
