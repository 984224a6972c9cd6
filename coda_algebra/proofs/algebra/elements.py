"""The meaning of a node at an index, as a polynomial.

Each rule is a generator that yields `(operand, index)` and is sent that element's value, so the
depth of a graph never reaches Python's stack.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import UndecidedSize
from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra import binders, cases, indices
from coda_algebra.proofs.algebra.factoring import assume, reduced
from coda_algebra.proofs.algebra.functions import FUNCTIONS, log, power
from coda_algebra.proofs.algebra.indices import Region, Split
from coda_algebra.proofs.algebra.terms import (
    ONE,
    ZERO,
    GaveUp,
    Poly,
    Source,
    atom,
    check_time,
    constant,
    memoized,
    product,
    total,
)
from coda_algebra.proofs.readings import reading
from coda_algebra.proofs.specs import IGNORE_INDEX, Domain

Index = tuple[Poly, ...]
Steps = Generator[tuple[Node, Index], Poly, Any]
Pieces = list[tuple[Region, Poly]]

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


class Elements:
    """Evaluates nodes at symbolic indices. The nodes in `unknowns` are not looked into."""

    def __init__(
        self,
        unknowns: Mapping[Node, str],
        domains: Mapping[str, Domain],
        sign: Mapping[Node, signs.Sign],
    ) -> None:
        self.unknowns, self.domains, self.sign = unknowns, domains, sign
        self.patterns: defaultdict[tuple[str, int], dict[Poly, None]] = defaultdict(dict)
        """Indices into (tensor, axis) that every other index into it must line up with."""
        self.unchecked: dict[Node, None] = {}
        """Gathers whose index is not known to be in range."""
        self.memo: dict[tuple[Node, Index], Poly] = {}

    def side_by_side(self, left: Node, right: Node) -> list[tuple[Region, tuple[Poly, Poly]]]:
        """The values of two nodes of one shape, on regions that cover it."""

        def both(index: Index) -> Steps:
            return (yield left, index), (yield right, index)

        return list(self.run(self.over(left.shape, (), both)))

    def run(self, steps: Steps) -> Any:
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
        taken = [variable for index in context for variable in index.free]
        pending = [] if 0 in shape else [Region.whole(map(from_sympy, shape), taken)]
        pieces: Pieces = []
        while pending:
            region = pending.pop(0)
            try:
                pieces.append((region, (yield from body(region.index))))
            except Split as request:
                if request.variable not in region.variables:
                    raise
                pending += region.split(request, taken)
                if len(pending) + len(pieces) > MAX_REGIONS:
                    raise GaveUp(f"an axis splits into over {MAX_REGIONS} ranges") from None
        return pieces

    def _element(self, node: Node, index: Index) -> Steps:
        if node in self.unknowns:
            return self._unknown(node, index)
        if ir.is_elementwise(node.op):
            return (yield from self._elementwise(node, index))
        if node.op == "const":
            return from_sympy(reading(node.attrs[0]))
        if node.op == "iota":
            return index[0]
        return (yield from getattr(self, f"_{node.op}")(node, index))

    def _unknown(self, node: Node, index: Index) -> Poly:
        name, index = self.unknowns[node], tuple(map(reduced, index))
        for axis, position in enumerate(index):
            for pattern in self.patterns.get((name, axis), ()):
                indices.align(position, pattern)
        domain = self.domains.get(name, Domain()) if node.op == "input" else Domain()
        if domain.limit is None:
            integer, boolean = not node.dtype.is_floating_point, node.dtype == torch.bool
            source = Source(name, self.sign[node], integer, boolean)
            return atom("element", *index, label=source).poly
        source = Source(name, signs.NONNEGATIVE, True, limit=from_sympy(domain.limit))
        label = atom("element", *index, label=source).poly
        if not domain.ignorable:
            return label
        ignored = atom("element", *index, label=Source(f"{name}_is_ignored", boolean=True))
        return cases.select(ignored.poly, constant(IGNORE_INDEX), label)

    def _elementwise(self, node: Node, index: Index) -> Steps:
        values: list[Poly] = []
        for operand in node.inputs:
            values.append((yield operand, _broadcast(index, operand.shape)))
            if node.op == "where" and len(values) == 1 and values[0].is_constant:
                taken = node.inputs[1 if values[0] else 2]
                return (yield taken, _broadcast(index, taken.shape))
            if node.op not in ("add", "mul", "neg", "where") and not _is_polynomial(node):
                assume(values[-1], self.sign[operand])
        if node.op in FUNCTIONS:
            return FUNCTIONS[node.op](*values)
        if node.op == "pow":
            return power(values[0], node.attrs[0])
        if node.op == "cast":
            rounds = node.inputs[0].dtype.is_floating_point and not node.dtype.is_floating_point
            return FUNCTIONS["trunc"](*values) if rounds else values[0]
        return _ARITHMETIC[node.op](*values)

    def _reduction(self, node: Node, index: Index) -> Steps:
        (operand,), axes = node.inputs, node.attrs[0]

        def term(inner: Index) -> Steps:
            chosen = dict(zip(axes, inner, strict=True))
            return (yield operand, tuple(chosen.get(axis, i) for axis, i in enumerate(index)))

        return (yield from self.over([operand.shape[axis] for axis in axes], index, term))

    def _sum(self, node: Node, index: Index) -> Steps:
        return _total((yield from self._reduction(node, index)))

    def _max(self, node: Node, index: Index) -> Steps:
        pieces = yield from self._reduction(node, index)
        if not pieces:
            raise GaveUp("a maximum is taken over an empty axis")
        return binders.maximum([binders.greatest(r.variables, value) for r, value in pieces])

    def _matmul(self, node: Node, index: Index) -> Steps:
        left, right = node.inputs

        def term(inner: Index) -> Steps:
            row = yield left, _broadcast((*index[:-1], *inner), left.shape)
            return row * (yield right, _broadcast((*index[:-2], *inner, index[-1]), right.shape))

        return _total((yield from self.over(left.shape[-1:], index, term)))

    def _reshape(self, node: Node, index: Index) -> Steps:
        (operand,) = node.inputs
        inner = [ZERO] * operand.rank
        for outer_axes, inner_axes in matching_axes(node.shape, operand.shape):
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
        return (yield node.inputs[0], _broadcast(index, node.inputs[0].shape))

    def _slice(self, node: Node, index: Index) -> Steps:
        axis, start, _, step = node.attrs
        position = index[axis] * from_sympy(step) + from_sympy(start)
        return (yield node.inputs[0], with_size(index, axis, position))

    def _cat(self, node: Node, index: Index) -> Steps:
        (axis,) = node.attrs
        position, certain, terms = index[axis], True, []
        for count, part in enumerate(node.inputs, 1):
            size, last = from_sympy(part.shape[axis]), count == len(node.inputs)
            inside = (last or indices.is_negative(position - size)) if certain else None
            if inside:
                return (yield part, with_size(index, axis, position))
            if inside is None:  # the position depends on data
                certain, here = False, cases.within(position, size)
                terms.append(here * (yield part, with_size(index, axis, position * here)))
            position = position - size
        return total(terms)

    def _gather(self, node: Node, index: Index) -> Steps:
        (source, selector), (axis,) = node.inputs, node.attrs
        position = reduced((yield selector, _broadcast(index, selector.shape)))
        if cases.within(position, from_sympy(source.shape[axis])) != ONE:
            self.unchecked[node] = None
        return (yield source, _broadcast(with_size(index, axis, position), source.shape))


def _is_polynomial(node: Node) -> bool:
    return node.op == "pow" and node.attrs[0] >= 0 and node.attrs[0].denominator == 1


def _broadcast(index: Index, shape: ir.Shape) -> Index:
    return tuple(ZERO if size == 1 else i for i, size in zip(index, shape, strict=False))


def _total(pieces: Iterable[tuple[Region, Poly]]) -> Poly:
    return total(binders.summed(region.variables, value) for region, value in pieces)


def matching_axes(a: ir.Shape, b: ir.Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in two shapes, leaving out size 1."""
    rest = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (a, b)]
    groups = []
    while rest[0]:
        prefixes = {
            ir.product(b[axis] for axis in rest[1][:n]): n for n in range(len(rest[1]), 0, -1)
        }
        totals = [ir.product(a[axis] for axis in rest[0][: n + 1]) for n in range(len(rest[0]))]
        m, n = next((m, prefixes[size]) for m, size in enumerate(totals, 1) if size in prefixes)
        groups.append((rest[0][:m], rest[1][:n]))
        rest = [rest[0][m:], rest[1][n:]]
    return groups


def _less(a: Poly, b: Poly, margin: int = 0) -> Poly | None:
    """`[a < b + margin]` for positions, as a constant, by splitting their ranges if that helps."""
    gap = a - b - margin
    if not all(factor.kind in ("variable", "size") for factor in gap.atoms):
        return None
    if not all(isinstance(c, int) for c in gap.terms.values()):
        return None
    try:
        answer = indices.is_negative(gap)
    except UndecidedSize:
        return None
    return None if answer is None else constant(answer)


def _lt(a: Poly, b: Poly) -> Poly:
    decided = _less(a, b)
    return cases.above(b - a) if decided is None else decided


def _eq(a: Poly, b: Poly) -> Poly:
    below, at_most = _less(a, b), _less(a, b, 1)
    return cases.zero(a - b) if below is None or at_most is None else at_most - below


_ARITHMETIC: dict[str, Callable[..., Poly]] = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "detach": lambda a: a,
    "maximum": lambda a, b: binders.maximum([a, b]),
    "minimum": lambda a, b: -binders.maximum([-a, -b]),
    "lt": _lt,
    "le": lambda a, b: ONE - _lt(b, a),
    "eq": _eq,
    "ne": lambda a, b: ONE - _eq(a, b),
    "and": lambda a, b: a * b,
    "or": lambda a, b: a + b - a * b,
    "not": lambda a: ONE - a,
    "where": lambda condition, a, b: reduced(cases.select(condition, a, b)),
}
