"""Row form: an op on N-d tensors is the same op on rows of tokens, between two views."""

from __future__ import annotations

from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Shape
from coda_algebra.rules.kinds import law, variable


class Layout(NamedTuple):
    """Which axes of a tensor count rows and which count columns, each from slowest to fastest."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return self.rows + self.columns


def is_constant(node: Node) -> bool:
    """Whether the node is a number that does not depend on any tensor."""
    return not node.rank and node.op != "input" and all(map(is_constant, node.inputs))


def permuted(x: Node, order: tuple[int, ...]) -> Node:
    """A permutation, written as a reshape if it moves only axes of size 1."""
    y = ir.permute(x, order)
    if y.op == "permute":
        moved = [axis for axis in y.attrs[0] if y.inputs[0].shape[axis] != 1]
        if moved == sorted(moved):
            return ir.reshape(y.inputs[0], y.shape)
    return y


def to_rows(x: Node, layout: Layout, shape: Shape) -> Node:
    """View `x`, an operand of something of the given shape, with its rows on axis 0."""
    if is_constant(x):
        return x
    y, count = permuted(ir.with_rank(x, len(shape)), layout.order), len(layout.rows)
    if ir.product(y.shape[:count]) != 1:  # a table that some of the row axes share is repeated
        y = ir.expand(y, (*(shape[axis] for axis in layout.rows), *y.shape[count:]))
    return ir.reshape(y, (ir.product(y.shape[:count]), *(y.shape[count:] or (1,))))


def from_rows(x: Node, layout: Layout, shape: Shape) -> Node:
    """Undo `to_rows`."""
    order = layout.order
    arranged = ir.reshape(x, [shape[axis] for axis in order])
    return permuted(arranged, tuple(map(order.index, range(len(order)))))


def _tensor_ops() -> list[tuple[Node, Layout]]:
    x, heads = variable("x", "B H S 2*D"), Layout((0, 2), (1, 3))
    picked = ir.gather(variable("z", "B S N"), variable("y", "B S 1", torch.int64), 2)
    ops = [x * variable("c", "1 1 S 2*D"), ir.sum(x, 3), ir.slice(x, 3, 0, "D"), ir.cat([x, x], 3)]
    return [*((op, heads) for op in ops), (picked, Layout((0, 1), (2,)))]


@law("row form", _tensor_ops)
def row_form(node: Node, layout: Layout, source: Layout | None = None) -> Node | None:
    """Tokens are flattened to rows, so that views cancel and all spellings meet.

    `source` is the layout of the operand of a reshape.
    """
    shape, position = node.shape, {axis: 1 + i for i, axis in enumerate(layout.columns)}
    target = (ir.product(shape[a] for a in layout.rows), *(shape[a] for a in layout.columns))
    if not layout.columns:
        target += (1,)
    if source is not None:
        x = node.inputs[0]
        return from_rows(ir.reshape(to_rows(x, source, x.shape), target), layout, shape)
    if node.op in ("sum", "max"):
        x, axes = node.inputs[0], set(node.attrs[0])
        tokens = {axis for axis in layout.rows if x.shape[axis] != 1}
        if axes & tokens and not tokens <= axes:
            return None
        reduced, rows = {position.get(axis, 0) for axis in axes}, to_rows(x, layout, x.shape)
        if node.op == "sum":
            return from_rows(ir.sum(rows, reduced), layout, shape)
        return from_rows(ir.max(rows, reduced, first="first" in node.attrs), layout, shape)
    axis = position.get(node.attrs[0], 0) if node.op in ("cat", "slice", "gather") else -1
    if axis == 0:
        return None  # it mixes rows
    operands = [to_rows(x, layout, shape) for x in node.inputs]
    if ir.is_elementwise(node.op):
        result = ir.rebuild(node, operands)
    elif node.op == "expand":
        result = ir.expand(operands[0], target)
    elif node.op == "cat":
        result = ir.cat(operands, axis)
    elif node.op == "slice":
        result = ir.slice(operands[0], axis, *node.attrs[1:])
    else:
        result = ir.gather(operands[0], operands[1], axis)
    return from_rows(result, layout, shape)
