"""ATen operators that sort elements, or pick them by their order."""

from __future__ import annotations

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten.layout import flatten, narrow
from coda_algebra.ir.aten.reductions import reversed_order
from coda_algebra.ir.aten.registry import Unsupported, arbitrary, verifier_only
from coda_algebra.ir.evaluation import evaluate
from coda_algebra.ir.node import Node, topological
from coda_algebra.ir.sizes import Size, as_size, symbols_in, whole_quotient

_MAX_NETWORK = 4
_TIE_BREAKS: WeakKeyDictionary[Node, dict[Any, Node]] = WeakKeyDictionary()
"""The same call on the same values breaks its ties in the same way."""


def _pairs(x: Node, axis: int) -> tuple[Node, Node, Node, Node]:
    """Values and positions along `axis`, then both again along a new axis after it."""
    here, there = (c.positions(x.shape[axis], a, x.rank + 1) for a in (axis, axis + 1))
    return c.unsqueeze(x, axis + 1), here, c.unsqueeze(x, axis), there


def _by_exchanges(x: Node, axis: int, size: int) -> Node:
    """A short axis in descending order, by maxima and minima, which the prover knows well."""
    parts = [narrow(x, axis, i, 1) for i in range(size)]
    for end in range(1, size):
        for i in reversed(range(end)):
            parts[i : i + 2] = b.maximum(*parts[i : i + 2]), b.minimum(*parts[i : i + 2])
    return b.cat(parts, axis)


def _largest(x: Node, dim: int, count: Size) -> tuple[Node, Node]:
    """The `count` largest elements in order, and their positions. Of equals, the first leads."""
    axis = b.axis_of(x, dim)
    narrow(x, axis, 0, count)  # raises unless there are that many
    if count == 1:
        values = b.max(x, axis, first=True)
        positions = c.first_position(b.eq(x, values), axis)
    else:
        own, here, other, there = _pairs(x, axis)
        ahead = b.logical_or(b.gt(other, own), b.logical_and(b.eq(other, own), b.lt(there, here)))
        chosen = b.eq(b.sum(ahead, axis + 1), c.positions(count, axis + 1, x.rank + 1))
        values, positions = (
            c.squeeze(b.sum(b.where(chosen, y, 0), axis), axis) for y in (own, here)
        )
        values = b.cast(values, x.dtype)
        if isinstance(size := x.shape[axis], int) and size <= _MAX_NETWORK:
            values = narrow(_by_exchanges(x, axis, size), axis, 0, count)
    return values, positions


def _first(x: Node, dim: int, count: Size, largest: bool, op: str | None) -> tuple[Node, Node]:
    """Unless `op` is None, as for a stable sort, it may break ties in any way of its own."""
    axis = b.axis_of(x, dim)
    values, positions = _largest(x if largest else reversed_order(x), axis, count)
    values = values if largest else reversed_order(values)
    if op is None:
        return values, positions
    equals = b.sum(b.eq(c.unsqueeze(x, axis + 1), c.unsqueeze(values, axis)), axis)
    choice = _TIE_BREAKS.setdefault(x, {}).setdefault(
        (op, axis, count, largest), arbitrary("position at a tie", positions)
    )
    return values, b.where(b.gt(c.squeeze(equals, axis), 1), choice, positions)


@verifier_only("topk")
def _topk(
    x: Node, count: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Node, Node]:
    if not sorted and count != 1:
        raise Unsupported("topk with sorted=False leaves the order open")
    return _first(x, dim, count, largest, "topk")


@verifier_only("sort")
def _sort(
    x: Node, dim: int = -1, descending: bool = False, stable: bool | None = False
) -> tuple[Node, Node]:
    return _first(x, dim, x.shape[dim], descending, None if stable else "sort")


def _kth(op: str, x: Node, k: Size, dim: int = -1, keepdim: bool = False) -> tuple[Node, ...]:
    picked = (narrow(y, dim, as_size(k - 1), 1) for y in _first(x, dim, k, False, op))
    return tuple(y if keepdim else c.squeeze(y, dim) for y in picked)


verifier_only("kthvalue")(functools.partial(_kth, "kthvalue"))


@verifier_only("median.dim")
def _median(x: Node, dim: int, keepdim: bool = False) -> tuple[Node, ...]:
    return _kth("median", x, whole_quotient(as_size(x.shape[dim] + 1), 2), dim, keepdim)


verifier_only("median.default")(lambda x: _median(flatten(x), 0)[0])


@verifier_only("cummax")
def _cummax(x: Node, dim: int) -> tuple[Node, Node]:
    """The position is that of the latest maximum."""
    axis = b.axis_of(x, dim)
    own, here, other, there = _pairs(x, axis)
    seen = b.le(there, here)
    values = b.max(b.where(seen, other, own), axis + 1)
    positions = b.max(b.where(b.logical_and(seen, b.eq(other, values)), there, 0), axis + 1)
    return c.squeeze(values, axis + 1), c.squeeze(positions, axis + 1)


@verifier_only("cummin")
def _cummin(x: Node, dim: int) -> tuple[Node, Node]:
    values, positions = _cummax(reversed_order(x), dim)
    return reversed_order(values), positions


@verifier_only("bucketize.Tensor")
def _bucketize(x: Node, boundaries: Node, out_int32: bool = False, right: bool = False) -> Node:
    """The count of boundaries below each element, which is the result only if they are sorted."""
    nodes = topological([boundaries])
    sizes = symbols_in(value for node in nodes for value in (*node.shape, *node.attrs))
    is_constant = not sizes and all(node.op != "input" for node in nodes)
    if not is_constant or (evaluate([boundaries], {})[0].diff() < 0).any():
        raise Unsupported("the boundaries of buckets must be constants, in order")
    below = (b.le if right else b.lt)(c.with_rank(boundaries, x.rank + 1), c.unsqueeze(x, -1))
    return b.cast(c.squeeze(b.sum(below, -1), -1), torch.int32 if out_int32 else torch.int64)


@verifier_only("isin.Tensor_Tensor")
def _isin(x: Node, among: Node, assume_unique: bool = False, invert: bool = False) -> Node:
    if assume_unique:
        raise Unsupported("isin with assume_unique has no stated result for repeated elements")
    hits = b.sum(b.eq(c.unsqueeze(x, -1), c.with_rank(flatten(among), x.rank + 1)), -1)
    found = b.cast(c.squeeze(hits, -1), torch.bool)
    return b.logical_not(found) if invert else found
