"""Visiting a graph one symbolic element at a time, through any layout ops.

Each rule is a generator that yields `(operand, index)` and is sent that element's value, so the
depth of a graph never reaches Python's stack.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Generator, Sequence
from fractions import Fraction
from typing import Any

import sympy

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.proofs.algebra import indices
from coda_algebra.proofs.algebra.functions import FUNCTIONS, log, power
from coda_algebra.proofs.algebra.indices import Region, Split
from coda_algebra.proofs.algebra.terms import ONE, ZERO, Atom, Poly, atom, constant, product, total
from coda_algebra.proofs.algebra.workspace import GaveUp, check_time, memoized

Index = tuple[Poly, ...]
Steps = Generator[tuple[Node, Index], Any, Any]
Pieces = list[tuple[Region, Any]]

MAX_REGIONS = 4096


@memoized
def from_sympy(value: Any) -> Poly:
    """A size or a constant as a polynomial."""
    if isinstance(value, (int, Fraction)):
        return constant(value)
    if value.is_Rational:
        return constant(Fraction(value.p, value.q))
    if value.is_Symbol and value.is_positive and value.is_integer:
        return atom("size", label=value.name).poly
    if value is sympy.pi:
        return atom("constant", label="pi").poly
    if value is sympy.E:
        return FUNCTIONS["exp"](ONE)
    if value.is_Add or value.is_Mul:
        return (total if value.is_Add else product)(map(from_sympy, value.args))
    if value.is_Pow and value.exp.is_Rational:
        return power(from_sympy(value.base), Fraction(value.exp.p, value.exp.q))
    if isinstance(value, sympy.log):
        return log(from_sympy(value.args[0]))
    raise GaveUp(f"{value} is not a polynomial in positive integer sizes")


class Walk(abc.ABC):
    """The index arithmetic of every op. A subclass says what the value of an element is."""

    def __init__(self) -> None:
        self.memo: dict[tuple[Node, Index], Any] = {}

    def run(self, steps: Steps) -> Any:
        """Answer each request of a rule. A Split is passed up to the rules that are waiting."""
        stack: list[tuple[Any, Steps]] = [(None, steps)]
        value: Any = None
        error: Split | None = None
        while True:
            key, rule = stack[-1]
            try:
                request = rule.throw(error) if error else rule.send(value)
            except (StopIteration, Split) as outcome:
                stack.pop()
                error = outcome if isinstance(outcome, Split) else None
                value = getattr(outcome, "value", None)
                if not stack:
                    return value
                if error is None:
                    self.memo[key] = value
            else:
                error, value = None, self.memo.get(request)
                if value is None:
                    check_time()
                    stack.append((request, self._element(*request)))

    def over(
        self, shape: Sequence[ir.Size], context: Index, body: Callable[[Index], Steps]
    ) -> Steps:
        """Evaluate `body` on all indices of `shape`, split into as few regions as it needs."""
        taken = variables_of(context)
        pending = [] if 0 in shape else [Region.whole(map(from_sympy, shape), taken)]
        pieces: Pieces = []
        while pending:
            region = pending.pop(0)
            try:
                pieces.append((region, (yield from body(region.position))))
            except Split as request:
                if request.variable not in region.variables:
                    raise
                pending += region.split(request, taken)
                if len(pending) + len(pieces) > MAX_REGIONS:
                    raise GaveUp(f"an axis splits into over {MAX_REGIONS} ranges") from None
        return pieces

    def _reduction(self, node: Node, index: Index) -> Steps:
        (operand,), axes = node.inputs, node.attrs[0]

        def term(inner: Index) -> Steps:
            chosen = dict(zip(axes, inner, strict=True))
            return (yield operand, tuple(chosen.get(axis, i) for axis, i in enumerate(index)))

        return (yield from self.over([operand.shape[axis] for axis in axes], index, term))

    def _products(self, node: Node, index: Index, times: Callable[[Any, Any], Any]) -> Steps:
        """The terms of one element of a matmul."""
        left, right = node.inputs

        def term(inner: Index) -> Steps:
            row = yield left, broadcast_index((*index[:-1], *inner), left.shape)
            column = yield right, broadcast_index((*index[:-2], *inner, index[-1]), right.shape)
            return times(row, column)

        return (yield from self.over(left.shape[-1:], index, term))

    def _reshape(self, node: Node, index: Index) -> Steps:
        (operand,) = node.inputs
        inner = [ZERO] * operand.rank
        for outer_axes, inner_axes in _matching_axes(node.shape, operand.shape):
            flat = ZERO
            for axis in outer_axes:
                flat = flat * from_sympy(node.shape[axis]) + index[axis]
            for axis in reversed(inner_axes[1:]):
                flat, inner[axis] = indices.divide(flat, from_sympy(operand.shape[axis]))
            inner[inner_axes[0]] = flat
        return (yield operand, tuple(inner))

    def _permute(self, node: Node, index: Index) -> Steps:
        return (
            yield node.inputs[0], tuple(index[node.attrs[0].index(a)] for a in range(node.rank))
        )

    def _expand(self, node: Node, index: Index) -> Steps:
        return (yield node.inputs[0], broadcast_index(index, node.inputs[0].shape))

    def _slice(self, node: Node, index: Index) -> Steps:
        axis, start, _, step = node.attrs
        position = index[axis] * from_sympy(step) + from_sympy(start)
        return (yield node.inputs[0], with_size(index, axis, position))

    def _cat(self, node: Node, index: Index) -> Steps:
        (axis,) = node.attrs
        position = index[axis]
        for count, part in enumerate(node.inputs[:-1]):
            size = from_sympy(part.shape[axis])
            inside = indices.is_negative(position - size)
            if inside is None:
                rest = with_size(index, axis, position)
                return (yield from self._any_part(node.inputs[count:], axis, rest))
            if inside:
                return (yield part, with_size(index, axis, position))
            position = position - size
        return (yield node.inputs[-1], with_size(index, axis, position))

    @abc.abstractmethod
    def _any_part(self, parts: Sequence[Node], axis: int, index: Index) -> Steps:
        """The element of a `cat` at a position that depends on data."""

    @abc.abstractmethod
    def _element(self, node: Node, index: Index) -> Steps:
        """The rule for any node. That for a layout op is the method named after it."""


def variables_of(index: Index) -> frozenset[Atom]:
    """The free variables of an index."""
    return frozenset().union(*(position.free for position in index))


def broadcast_index(index: Index, shape: ir.Shape) -> Index:
    """The element of a broadcast operand that an element of the result reads."""
    return tuple(ZERO if size == 1 else i for i, size in zip(index, shape, strict=False))


def _matching_axes(a: ir.Shape, b: ir.Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two shapes, leaving out size 1."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (a, b))
    groups = []
    while left:
        m, n = next(
            (m, n)
            for m, n in itertools.product(range(1, len(left) + 1), range(1, len(right) + 1))
            if ir.product(a[axis] for axis in left[:m]) == ir.product(b[axis] for axis in right[:n])
        )
        groups.append((left[:m], right[:n]))
        left, right = left[m:], right[n:]
    return groups
