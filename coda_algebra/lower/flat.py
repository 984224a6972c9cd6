"""A step's body as matrices: every reshape, slice and broadcast becomes one of a few column moves.

Flat nodes have the shape `(tall, width)`, where `tall` says whether the value differs from row to
row. Besides elementwise ops and `rounded`, there are leaves (`load`, `index`, `product`, `const`),
the moves `pick`, `take`, `join`, `fold`, `spread` and `widen`; `total`, which reduces a whole row;
and `put`, which pairs a value per row with the column where it goes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch

from coda_algebra.ir import Node, Where, topological

LEAVES = ("load", "index", "product")  # their attrs are (source, first column, period)
_MAX_PIECES = 256  # each round of a butterfly doubles them


class Refused(Exception):
    """The kernels cannot take a step. The message says why."""


def tall(node: Node) -> bool:
    return bool(node.shape[0])


def width(node: Node) -> int:
    return int(node.shape[1])


def is_tile(node: Node) -> bool:
    """Whether the node is loaded in boxes, as it has a value for each row and column."""
    return node.op == "load" and tall(node) and width(node) > 1 and node.attrs[0].each == 1


def make(
    op: str, inputs: Sequence[Node], attrs: tuple[Any, ...], columns: int, dtype: torch.dtype
) -> Node:
    return Node(op, tuple(inputs), attrs, (int(any(map(tall, inputs))), columns), dtype)


def leaf(op: str, source: Any, is_tall: bool, columns: int, dtype: torch.dtype) -> Node:
    return Node(op, (), (source, 0, 0), (int(is_tall), columns), dtype)


def widen(x: Node, columns: int) -> Node:
    """A value per row, across `columns` columns."""
    x = _narrow(x)
    return x if width(x) == columns else make("widen", [x], (), columns, x.dtype)


def _narrow(x: Node) -> Node:
    return x.inputs[0] if x.op == "widen" else x


def _uniform(x: Node) -> bool:
    return width(_narrow(x)) == 1


def elementwise(
    op: str, inputs: Sequence[Node], attrs: tuple[Any, ...], dtype: torch.dtype
) -> Node:
    operands = [_narrow(x) for x in inputs]
    if op == "add" and any(x.op == "const" and x.attrs == (1,) for x in operands):
        operands = list(map(_beside_one, operands))
    return widen(
        make(op, operands, attrs, max(map(width, operands)), dtype), max(map(width, inputs))
    )


def _beside_one(x: Node) -> Node:
    """Added to 1, as in GELU and in tanh's gradient, a small value needs no digits of its own."""
    if x.op == "neg" or (x.op == "pow" and x.attrs == (2,)):
        return Node(x.op, (_beside_one(x.inputs[0]),), x.attrs, x.shape, x.dtype)
    return Node(f"coarse_{x.op}", x.inputs, (), x.shape, x.dtype) if x.op in ("tanh", "erf") else x


def pick(x: Node, start: int, stop: int, period: int) -> Node:
    """Columns `start:stop` of every `period` columns."""
    if period == width(x):
        return window(x, Fraction(start, period), Fraction(stop, period))
    columns = width(x) // period * (stop - start)
    if _uniform(x) or stop - start == period:
        return widen(x, columns) if _uniform(x) else x
    return make("pick", [x], (start, stop, period), columns, x.dtype)


def join(parts: Sequence[Node], groups: int) -> Node:
    """Each part cut into `groups` groups, and the parts' groups taken in turn."""
    if len(parts) == 1:
        return parts[0]
    return make("join", parts, (groups,), sum(map(width, parts)), parts[0].dtype)


def fold(how: str, x: Node, size: int) -> Node:
    """The sum or maximum of every `size` columns."""
    if x.op == "fold" and x.attrs[0] == how:
        x, size = x.inputs[0], size * x.attrs[1]
    if size < width(x):
        return make("fold", [x], (how, size), width(x) // size, x.dtype)
    shifted = x.inputs[0] if how == "sum" and x.op == "exp" else None
    for value, shift in (
        itertools.permutations(shifted.inputs) if shifted and shifted.op == "add" else ()
    ):
        if shift.op == "neg" and shift.inputs[0] is make("total", [value], ("max",), 1, x.dtype):
            return make("total", [value], ("sumexp",), 1, x.dtype)
    return make("total", [x], (how,), 1, x.dtype)


def spread(x: Node, size: int) -> Node:
    """Each column `size` times."""
    if _uniform(x):
        return widen(x, width(x) * size)
    if x.op == "spread":
        x, size = x.inputs[0], size * x.attrs[0]
    return make("spread", [x], (size,), width(x) * size, x.dtype)


def _wide(root: Node) -> list[Node]:
    """The nodes that differ from column to column, down to the leaves."""
    return [node for node in topological([root], stop=Where(_uniform)) if not _uniform(node)]


def repeat(x: Node, times: int) -> Node:
    """The whole row `times` times. The repetition moves down to the leaves, as their period."""
    new: dict[Node, Node] = {}

    def get(node: Node) -> Node:
        return new.get(node) or widen(node, width(node) * times)

    for node in _wide(x):
        attrs, shape = node.attrs, (node.shape[0], width(node) * times)
        if node.op == "product":
            raise Refused("one head of a GEMM's output is shared by several others")
        if node.op in LEAVES:
            attrs = (*attrs[:2], attrs[2] or width(node))
        elif node.op == "join":
            attrs = (attrs[0] * times,)
        operands = [
            x if width(x) == 1 and is_elementwise_flat(node) else get(x) for x in node.inputs
        ]
        new[node] = Node(node.op, tuple(operands), attrs, shape, node.dtype)
    return get(x)


def parts(node: Node) -> list[int]:
    """The columns that make one group of a move, part by part."""
    match node.op:
        case "pick":
            start, stop, period = node.attrs
            return [start, stop - start, period - stop]
        case "join":
            return [width(part) // node.attrs[0] for part in node.inputs]
        case "fold" | "spread" | "take":
            return [node.attrs[-1]]
    return []


def is_elementwise_flat(node: Node) -> bool:
    moves = ("pick", "take", "join", "fold", "spread", "widen", "total", "put", *LEAVES)
    return node.op not in (*moves, "const")


def _whole(value: Fraction) -> int:
    if value.denominator != 1:
        raise Refused("a slice cuts through a group of columns that belong together")
    return int(value)


@functools.lru_cache(maxsize=4096)
def window(x: Node, start: Fraction, stop: Fraction) -> Node:
    """The columns between two fractions of the width. The slice moves down to the leaves."""
    first, last = _whole(start * width(x)), _whole(stop * width(x))
    columns = last - first
    if columns == width(x) or _uniform(x):
        return widen(x, columns) if _uniform(x) else x
    if x.op in LEAVES:
        source, column, period = x.attrs
        if period and first // period == (last - 1) // period:
            column, period = column + first % period, 0
        elif period:
            _whole(Fraction(first, period)), _whole(Fraction(last, period))
        else:
            column += first
        return Node(x.op, (), (source, column, period), (x.shape[0], columns), x.dtype)
    if x.op == "join" and x.attrs[0] == 1:
        kept, offset = [], 0
        for part in x.inputs:
            low, high = max(first - offset, 0), min(last - offset, width(part))
            if low < high:
                kept.append(window(part, Fraction(low, width(part)), Fraction(high, width(part))))
            offset += width(part)
        return join(kept, 1)
    operands = [part if width(part) == 1 else window(part, start, stop) for part in x.inputs]
    match x.op:
        case "join":
            return join(operands, _whole(x.attrs[0] * (stop - start)))
        case "pick":
            _whole(Fraction(first, x.attrs[1] - x.attrs[0]))
            return pick(operands[0], *x.attrs)
        case "fold":
            return fold(x.attrs[0], operands[0], x.attrs[1])
        case "spread":
            return spread(operands[0], *x.attrs)
    return elementwise(x.op, operands, x.attrs, x.dtype)


def leaves(roots: Iterable[Node]) -> list[Node]:
    """The leaves that move along with the roots' columns."""
    found = (node for root in roots for node in _wide(root))
    return list(dict.fromkeys(node for node in found if node.op in LEAVES and not node.attrs[2]))


def pieces(x: Node, edges: Mapping[Any, set[int]]) -> list[tuple[int, Node]]:
    """Cut `x` wherever wide parts meet or a leaf crosses one of its source's `edges`.

    Returns each piece with its first column.
    """
    cuts: dict[Node, set[Fraction]] = {}
    for node in _wide(x):
        found = cuts[node] = set()
        if node.op in LEAVES and not node.attrs[2]:
            inside = (edge - node.attrs[1] for edge in edges.get(node.attrs[0], ()))
            found.update(Fraction(edge, width(node)) for edge in inside if 0 < edge < width(node))
        offset = 0
        for part in node.inputs:
            own = cuts.get(part, set())
            if node.op == "join" and node.attrs[0] == 1:
                own = {(offset + cut * width(part)) / width(node) for cut in (Fraction(0), *own)}
            found |= own
            offset += width(part)
        if len(found) > _MAX_PIECES:
            raise Refused(f"its columns fall into more than {_MAX_PIECES} pieces")
    marks = sorted({Fraction(0), Fraction(1), *cuts.get(x, ())})
    return [(_whole(a * width(x)), window(x, a, b)) for a, b in itertools.pairwise(marks)]
