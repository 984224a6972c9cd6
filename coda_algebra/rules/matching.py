"""Match a pattern, an expression over variables, against a node in row form."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from coda_algebra import ir
from coda_algebra.ir import Node

Bindings = dict[Any, Any]
"""The value of each of the pattern's variables and size symbols."""

_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "eq", "ne", "and", "or")


def width(node: Node) -> ir.Size:
    """The number of columns in each row."""
    return ir.product(node.shape[1:])


def is_row_vector(node: Node) -> bool:
    """Whether the node is constant along each row, because it has one column."""
    return node.rank >= 2 and all(size == 1 for size in node.shape[1:])


def row_sum(x: Node) -> Node:
    """The sum of all the columns of each row."""
    return ir.sum(x, range(1, x.rank))


def matches(pattern: Node, node: Node, bindings: Bindings, *, shaped: bool) -> Iterator[Bindings]:
    """Yield every way to extend `bindings` so that the pattern becomes the node.

    With `shaped`, rows and widths must fit too. A pattern has one column axis, which stands for
    all of the node's.
    """
    if shaped and pattern.rank:
        if node.rank < 2 or (pattern.op == "matmul" and node.rank != 2):
            return
        bindings = dict(bindings)
        for size, actual in zip(pattern.shape, (node.shape[0], width(node)), strict=True):
            if (size if isinstance(size, int) else bindings.setdefault(size, actual)) != actual:
                return
    if pattern.op == "input":
        if bindings.get(pattern, node) is node and pattern.dtype == node.dtype:
            yield bindings | {pattern: node}
    elif pattern.op == node.op and _same_attrs(pattern, node, bindings):
        yield from _all_match(pattern.inputs, node.inputs, bindings, shaped)
        if node.op in _COMMUTATIVE:
            yield from _all_match(pattern.inputs, node.inputs[::-1], bindings, shaped)


def _same_attrs(pattern: Node, node: Node, bindings: Bindings) -> bool:
    if node.op in ("sum", "max") and pattern.attrs[0] == (1,):
        return 0 not in node.attrs[0] and is_row_vector(node) and pattern.attrs[1:] == node.attrs[1:]
    if node.op == "const" and hasattr(pattern.attrs[0], "xreplace"):
        return ir.const(pattern.attrs[0].subs(_sizes(bindings))).attrs == node.attrs
    return pattern.attrs == node.attrs and len(pattern.inputs) == len(node.inputs)


def _sizes(bindings: Bindings) -> Bindings:
    return {key: value for key, value in bindings.items() if not isinstance(key, Node)}


def _all_match(
    patterns: Sequence[Node], nodes: Sequence[Node], bindings: Bindings, shaped: bool
) -> Iterator[Bindings]:
    if not patterns:
        yield bindings
        return
    for extended in matches(patterns[0], nodes[0], bindings, shaped=shaped):
        yield from _all_match(patterns[1:], nodes[1:], extended, shaped)
