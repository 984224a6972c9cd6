"""Match a pattern, an expression over variables, against a node in row form."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.constants import exact
from coda_algebra.ir.sizes import exact_quotient

Bindings = dict[Any, Any]
"""The value of each of the pattern's variables and size symbols."""

Fit = Callable[[Node, Node, Bindings], Bindings | None]
"""(pattern, node, bindings) -> the bindings under which their shapes and attrs agree, if any."""

_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "eq", "ne", "and", "or")


def width(node: Node) -> ir.Size:
    """The number of columns in each row."""
    return ir.product(node.shape[1:])


def is_row_vector(node: Node) -> bool:
    """Whether the node is constant along each row, because it has one column."""
    return node.rank >= 2 and all(size == 1 for size in node.shape[1:])


def is_vector(node: Node) -> bool:
    """Whether the node has one value for each row, or one for each column, or only one."""
    return is_row_vector(node) or node.shape[:1] in ((), (1,))


def row_sum(x: Node) -> Node:
    """The sum of all the columns of each row."""
    return ir.sum(x, range(1, x.rank))


def by_distance(root: Node) -> Iterator[tuple[Node, int]]:
    """Yield the root and what it is computed from, nearest first, each with its distance."""
    queue, seen = [(root, 0)], {root}
    for node, distance in queue:
        yield node, distance
        for operand in node.inputs:
            if operand not in seen:
                seen.add(operand)
                queue.append((operand, distance + 1))


def matches(pattern: Node, node: Node, bindings: Bindings, fit: Fit) -> Iterator[Bindings]:
    """Yield every way to extend `bindings` so that the pattern becomes the node."""
    is_variable = pattern.op == "input"
    is_view = _is_view_of_variable(pattern)
    same_op = (pattern.op, len(pattern.inputs)) == (node.op, len(node.inputs))
    if not (is_variable or is_view or same_op):
        return
    fitted = fit(pattern, node, bindings)
    if fitted is None:
        return
    if is_view:
        if (value := _undone(pattern, node, fitted)) is not None:
            yield from matches(pattern.inputs[0], value, fitted, fit)
    elif is_variable:
        if fitted.get(pattern, node) is node and pattern.dtype == node.dtype:
            yield fitted | {pattern: node}
    else:
        yield from _all_match(pattern.inputs, node.inputs, fitted, fit)
        if node.op in _COMMUTATIVE:
            yield from _all_match(pattern.inputs, node.inputs[::-1], fitted, fit)


def _is_view_of_variable(pattern: Node) -> bool:
    return pattern.op in ("reshape", "permute") and pattern.inputs[0].op == "input"


def _undone(view: Node, node: Node, bindings: Bindings) -> Node | None:
    """Any node is a reshape or a permutation of something: return that."""
    if view.op == "permute":
        return ir.permute(node, map(view.attrs[0].index, range(view.rank)))
    shape = [_value(size, bindings) for size in view.inputs[0].shape]
    return None if None in shape else ir.reshape(node, shape)


def _all_match(
    patterns: Sequence[Node], nodes: Sequence[Node], bindings: Bindings, fit: Fit
) -> Iterator[Bindings]:
    if not patterns:
        yield bindings
        return
    for extended in matches(patterns[0], nodes[0], bindings, fit):
        yield from _all_match(patterns[1:], nodes[1:], extended, fit)


# ---- Three ways for shapes to agree -------------------------------------------------------------


def pointwise(pattern: Node, node: Node, bindings: Bindings) -> Bindings | None:
    """Any shapes will do, since the pattern acts on each element alone."""
    return bindings if pattern.op == "input" or pattern.attrs == node.attrs else None


def by_rows(pattern: Node, node: Node, bindings: Bindings) -> Bindings | None:
    """The pattern's one column axis stands for all of the node's."""
    if not pattern.rank:
        return None if node.rank else pointwise(pattern, node, bindings)
    if node.rank < 2 or (pattern.op == "matmul" and node.rank != 2):
        return None
    if pattern.op == "sum" and pattern.attrs == ((1,),):
        agree = 0 not in node.attrs[0]
    else:
        agree = pattern.op == "input" or pattern.attrs == node.attrs
    sizes = zip(pattern.shape, (node.shape[0], width(node)), strict=True)
    return _unified(sizes, bindings) if agree else None


def exactly(pattern: Node, node: Node, bindings: Bindings) -> Bindings | None:
    """Axis for axis, and with the sizes in slices and constants too."""
    fitted = _unified(zip(pattern.shape, node.shape, strict=False), bindings)
    if fitted is None or pattern.rank != node.rank:
        return None
    if pattern.op == "input" or _is_view_of_variable(pattern):
        return fitted
    if len(pattern.attrs) != len(node.attrs):
        return None
    if pattern.op == "slice":
        return _unified(zip(pattern.attrs, node.attrs, strict=True), fitted)
    if pattern.op == "const" and isinstance(value := pattern.attrs[0], sympy.Expr):
        return fitted if exact(value.subs(sizes_of(fitted))) == node.attrs[0] else None
    return fitted if pattern.attrs == node.attrs else None


def sizes_of(bindings: Bindings) -> Bindings:
    """The size symbols among the bindings."""
    return {key: value for key, value in bindings.items() if not isinstance(key, Node)}


def _value(size: ir.Size, bindings: Bindings) -> ir.Size | None:
    if isinstance(size, int):
        return size
    known = all(symbol in bindings for symbol in size.free_symbols)
    return ir.as_size(size.xreplace(sizes_of(bindings))) if known else None


def _unified(pairs: Iterable[tuple[ir.Size, ir.Size]], bindings: Bindings) -> Bindings | None:
    """Solve each size of the pattern for its one new symbol, of which it must be a multiple."""
    bindings = dict(bindings)
    for size, actual in pairs:
        new = [] if isinstance(size, int) else [s for s in size.free_symbols if s not in bindings]
        if len(new) == 1:
            factor = 1 if size == new[0] else _value(size, bindings | {new[0]: 1})
            bindings[new[0]] = exact_quotient(actual, factor) or 1  # type: ignore[arg-type]
        if _value(size, bindings) != actual:
            return None
    return bindings
