"""Reductions: how they split into tiles, and what may leave them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import running_max
from coda_algebra.rules.kinds import Identity, law, variable
from coda_algebra.rules.matching import is_row_vector, row_sum, width


def _per_tile(reduce: Callable[[Node], Node], x: Node) -> Node:
    """One partial for each of T whole tiles of B columns, and one for the ragged rest."""
    tiles, size = ir.symbol("T"), ir.symbol("B")
    whole = ir.reshape(ir.slice(x, 1, 0, tiles * size), (x.shape[0], tiles, size))
    rest = ir.slice(x, 1, tiles * size, x.shape[1])
    return ir.cat([ir.squeeze(reduce(whole), 2), reduce(rest)], 1)


def _sum(x: Node) -> Node:
    return ir.sum(x, -1)


def _max(x: Node) -> Node:
    return ir.max(x, -1)


def _sum_exp(x: Node) -> Node:
    return _sum(ir.exp(x - _max(x)))


_TILED = {"x": "M T*B+R"}

# The executors apply these three wherever a step stores partials.
PARTIAL_SUMS = Identity(
    name="partial splitting",
    effect="a sum is the sum of its tiles' sums, so the GEMM that makes a row starts its norm",
    before=_sum,
    after=lambda x: _sum(_per_tile(_sum, x)),
    shapes=_TILED,
)

PARTIAL_MAXIMA = Identity(
    name="partial maxima",
    effect="a maximum is the maximum of its tiles' maxima",
    before=_max,
    after=lambda x: _max(_per_tile(_max, x)),
    shapes=_TILED,
)

BLOCK_LOGSUMEXP = Identity(
    name="block log-sum-exp",
    effect="per-tile pairs of maximum and sum of exponentials merge exactly",
    before=_sum_exp,
    after=lambda x: _sum(_per_tile(_sum_exp, x) * ir.exp(_per_tile(_max, x) - _max(x))),
    shapes=_TILED,
)


def splitting(reduction: Node) -> Identity:
    """The rule by which a reduction's partials merge."""
    if running_max(reduction):
        return BLOCK_LOGSUMEXP
    return PARTIAL_MAXIMA if reduction.op == "max" else PARTIAL_SUMS


def _log_sum(x: Node, m: Node) -> Node:
    return ir.log(row_sum(ir.exp(x - m)))


def steady_logsumexp(x: Node, m: Node) -> Node:
    """The log-sum-exp of `x`, shifted by an `m` that takes no gradient."""
    return ir.detach(m) + _log_sum(x, ir.detach(m))


STEADY_LOGSUMEXP = Identity(
    name="steady shift of a log-sum-exp",
    effect="the shift cancels, so no gradient has to find the maximum again",
    before=lambda x, m: m + _log_sum(x, m),
    after=steady_logsumexp,
    shapes={"x": "M N", "m": "M 1"},
)

STEADY_LOG_SOFTMAX = Identity(
    name="steady shift of a log-softmax",
    effect=STEADY_LOGSUMEXP.effect,
    before=lambda x, m: (x - m) - _log_sum(x, m),
    after=lambda x, m: (x - ir.detach(m)) - _log_sum(x, ir.detach(m)),
    shapes=STEADY_LOGSUMEXP.shapes,
)

SHIFT_CANCELS_FIRST = Identity(
    name="shift first, in a log-softmax",
    effect="a huge maximum, as in a masked row, cancels before it can absorb the log of the sum",
    before=lambda x, m, t: x - (m + t),
    after=lambda x, m, t: (x - m) - t,
)

SHIFT_CANCELS_FIRST_IN_LOSS = Identity(
    name="shift first, in a cross-entropy",
    effect=SHIFT_CANCELS_FIRST.effect,
    before=lambda x, m, t: (m + t) - x,
    after=lambda x, m, t: t + (m - x),
)

JOINED_SUMS = Identity(
    name="joined sums",
    effect="two sums over the same tiles share their partials",
    before=lambda x, y: row_sum(x) + row_sum(y),
    after=lambda x, y: row_sum(x + y),
    shapes={"x": "M N", "y": "M N"},
)


@law("rows after columns", lambda: [ir.sum(variable("x", "M H D"))])
def rows_after_columns(node: Node) -> Node | None:
    """A sum of everything is the sum of the rows' sums."""
    if node.op != "sum" or node.rank < 2 or ir.product(node.shape) != 1:
        return None
    return ir.sum(row_sum(node.inputs[0]), 0)


def _short_sums() -> list[Node]:
    return [ir.sum(variable("x", f"M {count} D"), 1) for count in (2, 3)]


@law("term by term", _short_sums)
def term_by_term(node: Node) -> Node | None:
    """A sum over a few wide groups of columns adds them one by one, which splits into tiles."""
    if node.op != "sum" or node.attrs[0] != (1,) or not isinstance(node.inputs[0].shape[1], int):
        return None
    (x,) = node.inputs
    return functools.reduce(ir.add, (ir.slice(x, 1, i, i + 1) for i in range(x.shape[1])))


def _labels() -> Node:
    return variable("y", "M 1", torch.int64)


def _picks_one(node: Node) -> bool:
    if node.op != "gather" or node.rank != 2 or node.attrs != (1,):
        return False
    source, index = node.inputs
    return is_row_vector(index) and source.shape[0] == node.shape[0] and width(source) != 1


@law("pick by comparison", lambda: [ir.gather(variable("x", "M N"), _labels(), 1)])
def pick_by_comparison(node: Node) -> Node | None:
    """Picking one column of each row is a masked sum, which splits into tiles."""
    if not _picks_one(node) or not node.dtype.is_floating_point:
        return None
    source, index = node.inputs
    return row_sum(ir.where(ir.eq(ir.positions(source.shape[1], 1, 2), index), source, 0))


def _picked_maps() -> list[Node]:
    x, t = variable("x", "M N"), variable("t", "M 1")
    return [ir.gather(y, _labels(), 1) for y in (x + t, x * t, ir.exp(x), -x)]


@law("pick before a map", _picked_maps)
def pick_before_map(node: Node) -> Node | None:
    """A map is applied to the picked column only, so the pick does not wait for statistics."""
    if not _picks_one(node) or not ir.is_elementwise(node.inputs[0].op):
        return None
    source, index = node.inputs
    wide = [x for x in source.inputs if width(x) != 1]
    if any(x.shape != source.shape or not x.dtype.is_floating_point for x in wide):
        return None
    return ir.rebuild(source, [ir.gather(x, index, 1) if x in wide else x for x in source.inputs])
