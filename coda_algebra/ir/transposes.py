"""Gradients of the primitives that move or reduce elements."""

from __future__ import annotations

from collections.abc import Mapping

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.node import Node
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import Size, as_size


def of_max(node: Node, grad: Node, which: int) -> Node:
    (x,), axes = node.inputs, node.attrs[0]
    if "first" in node.attrs:
        (axis,) = axes
        return c.scatter_sum(grad, c.position_of_max(x, node, axis), axis, x.shape[axis])
    at_top = b.eq(x, node)
    return b.where(at_top, grad / b.sum(b.cast(at_top, grad.dtype), axes), 0)


def of_matmul(node: Node, grad: Node, which: int) -> Node:
    left, right = node.inputs
    return c.transpose(left) @ grad if which else grad @ c.transpose(right)


def of_permute(node: Node, grad: Node, which: int) -> Node:
    return b.permute(grad, map(node.attrs[0].index, range(node.rank)))


def of_slice(node: Node, grad: Node, which: int) -> Node:
    axis, start, stop, step = node.attrs
    size, count = node.inputs[0].shape[axis], node.shape[axis]
    if step == 1:
        return c.pad(grad, axis, start, as_size(size - stop))
    # Pad each element to a whole stride, flatten, and then fit the two ends to the source.
    within_stride = isinstance(start, int) and isinstance(step, int) and start < step
    lead = start if within_stride and as_size(count * step) == size else 0
    strides = c.pad(c.unsqueeze(grad, axis + 1), axis + 1, lead, as_size(step - 1 - lead))
    spread = b.reshape(strides, with_size(grad.shape, axis, count * step))
    if lead:
        return spread
    used = as_size((count - 1) * step + 1)
    if as_size(count * step) == as_size(size - start):
        return c.pad(spread, axis, start, 0)
    return c.pad(b.slice(spread, axis, 0, used), axis, start, as_size(size - start - used))


def of_slices(grads: Mapping[Node, Node]) -> Node | None:
    """Join the gradients of slices that cover their source exactly once, or return None."""
    some = next(iter(grads))
    axis, _, _, step = some.attrs
    size = some.inputs[0].shape[axis]
    alike = (piece for piece in grads if (piece.attrs[0], piece.attrs[3]) == (axis, step))
    by_start = {piece.attrs[1]: piece for piece in alike}
    if len(by_start) != len(grads):
        return None
    if step != 1:
        even = all(as_size(piece.shape[axis] * step) == size for piece in grads)
        if not even or step != len(grads) or by_start.keys() != set(range(step)):
            return None
        return c.interleave([grads[by_start[start]] for start in range(step)], axis)
    parts = []
    offset: Size = 0
    while (piece := by_start.pop(offset, None)) is not None:
        parts.append(grads[piece])
        offset = piece.attrs[2]
    return b.cat(parts, axis) if offset == size and not by_start else None


def of_cat(node: Node, grad: Node, which: int) -> Node:
    (axis,) = node.attrs
    start = sum(part.shape[axis] for part in node.inputs[:which])
    return b.slice(grad, axis, start, start + node.inputs[which].shape[axis])


def of_gather(node: Node, grad: Node, which: int) -> Node:
    (source, index), (axis,) = node.inputs, node.attrs
    return c.scatter_sum(grad, index, axis, source.shape[axis])
