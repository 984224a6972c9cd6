"""Laws that only move slices, transposes and broadcasts to where they are free."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.rules.kinds import Identity, law, variable


def _maps(x: Node, y: Node) -> list[Node]:
    """Elementwise ops of one, two and three operands."""
    return [ir.sigmoid(x), x * y, ir.where(ir.lt(x, 0), x, y)]


def _middle(x: Node, axis: int = 1) -> Node:
    return ir.slice(x, axis, "A", ir.symbol("A") + ir.symbol("N"))


def _sliced_maps() -> list[Node]:
    x, heads = variable("x", "M A+N+C"), variable("z", "M A*D+N*D+C*D")
    split = ir.reshape(heads, ("M", x.shape[1], "D"))
    return [*map(_middle, _maps(x, variable("r", "M 1"))), _middle(split)]


def is_column_range(node: Node) -> bool:
    """Whether the node is a slice that keeps adjacent columns of each row."""
    return node.op == "slice" and node.attrs[0] == 1 and node.attrs[3] == 1


@law("slice through a map", _sliced_maps)
def slice_through_map(node: Node) -> Node | None:
    """A range of columns is computed from the same range of the operands."""
    if not is_column_range(node):
        return None
    (source,), (_, start, stop, _) = node.inputs, node.attrs
    if ir.is_elementwise(source.op):

        def cut(x: Node) -> Node:
            return ir.slice(x, 1, start, stop) if x.rank and x.shape[1] != 1 else x

        return ir.rebuild(source, [cut(x) for x in source.inputs])
    if source.op == "reshape" and source.inputs[0].rank == 2:
        flat, inner = source.inputs[0], ir.product(source.shape[2:])
        if flat.shape[0] == source.shape[0]:
            return ir.reshape(ir.slice(flat, 1, start * inner, stop * inner), node.shape)
    return None


@law("slice through a GEMM", lambda: [_middle(variable("x", "M K") @ variable("w", "K A+N+C"))])
def slice_through_gemm(node: Node) -> Node | None:
    """Stacked weights act as separate ones, whose accumulators one epilogue can pair."""
    if not is_column_range(node) or node.inputs[0].op != "matmul" or node.rank != 2:
        return None
    x, w = node.inputs[0].inputs
    return x @ ir.slice(w, *node.attrs)


def _fewer_rows() -> list[Node]:
    x, sequence = variable("x", "B*S+B K"), ir.symbol("S") + 1
    results = [x @ variable("w", "K N"), *_maps(x, variable("r", "B*S+B 1"))]
    batches = [ir.reshape(y, ("B", sequence, y.shape[1])) for y in results]
    return [ir.reshape(ir.slice(y, 1, 0, "S"), (-1, y.shape[2])) for y in batches]


@law("rows before an op", _fewer_rows)
def rows_through_op(node: Node) -> Node | None:
    """Rows that are sliced away afterwards are never computed."""
    views, source = [], node
    while source.op in ("reshape", "slice"):
        views.append(source)
        source = source.inputs[0]
    slices = [view for view in views if view.op == "slice"]
    if not slices or node.rank != 2 or source.rank != 2:
        return None
    if any(view.shape[-1:] != source.shape[1:] or view.rank < 2 for view in views):
        return None

    def selected(x: Node) -> Node:
        if x.shape[:1] != source.shape[:1]:
            return x
        for view in reversed(views):
            shape = (*view.shape[:-1], x.shape[-1])
            x = ir.reshape(x, shape) if view.op == "reshape" else ir.slice(x, *view.attrs)
        return x

    if source.op == "matmul":
        return selected(source.inputs[0]) @ source.inputs[1]
    if ir.is_elementwise(source.op):
        return ir.rebuild(source, [selected(x) for x in source.inputs])
    return None


def _transposed_values() -> list[Node]:
    x, y = variable("x", "M N"), variable("y", "N K")
    maps = _maps(x, variable("g", "1 N"))
    return [ir.transpose(z) for z in (x @ y, ir.cat([x, x @ y], 1), *maps)]


@law("transposed operands", _transposed_values)
def transposed_operands(node: Node) -> Node | None:
    """A result is computed in the layout that it is wanted in."""
    if node.op != "permute" or node.rank != 2:
        return None
    source = node.inputs[0]
    flipped = [ir.transpose(x) if x.rank == 2 else x for x in source.inputs]
    if source.op == "matmul":
        return flipped[1] @ flipped[0]
    if source.op == "cat":
        return ir.cat(flipped, 1 - source.attrs[0])
    return ir.rebuild(source, flipped) if ir.is_elementwise(source.op) else None


TOKENS_FIRST = Identity(
    name="tokens first",
    effect="the operand that counts tokens goes on the left",
    before=lambda w, x: w @ x,
    after=lambda w, x: ir.transpose(ir.transpose(x) @ ir.transpose(w)),
    shapes={"w": "N K", "x": "K M"},
)


def _broadcast_maps() -> list[Node]:
    spread = ir.expand(variable("r", "M 1"), ("M", "N"))
    return _maps(spread, variable("y", "M N"))


@law("broadcast last", _broadcast_maps)
def broadcast_last(node: Node) -> Node | None:
    """A map sees a repeated operand once, which shows row scales for what they are."""
    if not ir.is_elementwise(node.op):
        return None
    operands = [x.inputs[0] if x.op == "expand" else x for x in node.inputs]
    return ir.expand(ir.rebuild(node, operands), node.shape)


def _stacked_products() -> list[tuple[Node, Sequence[Node]]]:
    pieces, p = [variable("a", "M A"), variable("b", "M B")], variable("p", "M K")
    return [(ir.transpose(piece) @ p, pieces) for piece in pieces]


@law("stacked GEMMs", _stacked_products)
def stacked_gemms(node: Node, pieces: Sequence[Node]) -> Node | None:
    """Weight gradients with a common operand are rows of one product."""
    left, right = node.inputs
    own = pieces.index(ir.transpose(left))
    start = sum(piece.shape[1] for piece in pieces[:own])
    return ir.slice(ir.transpose(ir.cat(pieces, 1)) @ right, 0, start, start + node.shape[0])


def terms(node: Node, opens: Callable[[Node], bool]) -> list[Node]:
    """The terms of a sum, in order. Inner sums are taken apart where `opens` allows."""
    found, stack = [], list(reversed(node.inputs))
    while stack:
        term = stack.pop()
        if term.op == "add" and opens(term):
            stack.extend(reversed(term.inputs))
        else:
            found.append(term)
    return found


def _scattered_products() -> list[tuple[Node, list[Node], list[Node]]]:
    x, a, b = (variable(name, "M N") for name in "xab")
    return [((x + a) + b, [a, b], [x]), (a + (x + b), [a, b], [x])]


@law("chained GEMMs", _scattered_products)
def chained_gemms(node: Node, products: Sequence[Node], others: Sequence[Node]) -> Node | None:
    """Products that are added together share an accumulator."""
    return functools.reduce(ir.add, [*products, *others])


@law("value of a detach", lambda: [ir.detach(variable("x", "M N"))], keeps_gradients=False)
def value_of_detach(node: Node) -> Node | None:
    """Once gradients are derived, a detached value is the value."""
    return node.inputs[0] if node.op == "detach" else None


def _scaled_values() -> list[tuple[Node, Node]]:
    x = variable("x", "M N")
    return [(x * variable("u", "1 1"), x)]


@law("zero stays zero", _scaled_values)
def zero_stays_zero(node: Node, x: Node) -> Node | None:
    """A gradient of zero ignores its scale, which is infinite for a mean of no terms."""
    return ir.where(ir.eq(x, 0), 0, node) if node.op == "mul" and x in node.inputs else None
