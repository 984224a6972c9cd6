"""The value of a node at an index, as a polynomial."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.primitives import is_natural_power
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import UndecidedSize
from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra import binders, cases, indices
from coda_algebra.proofs.algebra.factoring import assume, common_powers, content, reduced
from coda_algebra.proofs.algebra.functions import FUNCTIONS, element, magnitude, power
from coda_algebra.proofs.algebra.indices import Region
from coda_algebra.proofs.algebra.ranges import is_integer, sign_of
from coda_algebra.proofs.algebra.terms import ONE, Poly, Source, constant, monomial, total
from coda_algebra.proofs.algebra.walk import Index, Steps, Walk, broadcast_index, from_sympy
from coda_algebra.proofs.algebra.workspace import Effort, GaveUp, workspace
from coda_algebra.proofs.specs import IGNORE_INDEX, Domain


class Elements(Walk):
    """Evaluates nodes at symbolic indices. The nodes in `unknowns` are not looked into."""

    def __init__(
        self,
        unknowns: Mapping[Node, str],
        domains: Mapping[str, Domain],
        sign: Mapping[Node, signs.Sign],
        partial: Container[Node],
    ) -> None:
        super().__init__()
        self.partial = partial
        self.unknowns, self.domains, self.sign = unknowns, domains, sign
        self.patterns: defaultdict[tuple[str, int], dict[Poly, None]] = defaultdict(dict)
        """Indices into (tensor, axis) that every other index into it must line up with."""
        self.unchecked: dict[Node, None] = {}
        """Gathers whose index is not known to be in range."""

    def side_by_side(self, left: Node, right: Node) -> list[tuple[Region, tuple[Poly, Poly]]]:
        """The values of two nodes of one shape, on regions that cover it."""

        def both(index: Index) -> Steps:
            return (yield left, index), (yield right, index)

        return list(self.run(self.over(left.shape, (), both)))

    def _element(self, node: Node, index: Index) -> Steps:
        if node in self.unknowns:
            return self._unknown(node, index)
        if ir.is_elementwise(node.op):
            return (yield from self._elementwise(node, index))
        if node.op == "const":
            return from_sympy(node.attrs[0])
        if node.op == "iota":
            return index[0]
        return (yield from getattr(self, f"_{node.op}")(node, index))

    def _unknown(self, node: Node, index: Index) -> Poly:
        name = self.unknowns[node]
        for axis, position in enumerate(index):
            for pattern in self.patterns.get((name, axis), ()):
                indices.align(position, pattern)
        domain = self.domains.get(node.attrs[0], Domain()) if node.op == "input" else Domain()
        if domain.limit is None:
            integer, boolean = not node.dtype.is_floating_point, node.dtype == torch.bool
            source = Source(name, self.sign[node], integer, boolean)
            return element(source, *index)
        source = Source(name, signs.NONNEGATIVE, True, limit=from_sympy(domain.limit))
        label = element(source, *index)
        if not domain.ignorable:
            return label
        ignored = element(Source(f"{name}_is_ignored", boolean=True), *index)
        return cases.select(ignored, constant(IGNORE_INDEX), label)

    def _elementwise(self, node: Node, index: Index) -> Steps:
        values: list[Poly] = []
        if _is_extremum(node):
            node = _as_extremum(node) if workspace().effort == Effort.WHOLE else _strictly(node)
        for operand in node.inputs:
            values.append((yield operand, broadcast_index(index, operand.shape)))
            if node.op == "where" and len(values) == 1 and values[0].is_constant:
                taken = node.inputs[1 if values[0] else 2]
                return (yield taken, broadcast_index(index, taken.shape))
            if operand not in self.partial and not _is_polynomial(node):
                assume(values[-1], self.sign[operand])
        if node.op in FUNCTIONS:
            return FUNCTIONS[node.op](*values)
        if node.op == "pow":
            return power(values[0], node.attrs[0])
        if node.op == "cast":
            rounds = node.inputs[0].dtype.is_floating_point and not node.dtype.is_floating_point
            return _truncated(*values) if rounds else values[0]
        return _ARITHMETIC[node.op](*values)

    def _sum(self, node: Node, index: Index) -> Steps:
        return _total((yield from self._reduction(node, index)))

    def _max(self, node: Node, index: Index) -> Steps:
        pieces = yield from self._reduction(node, index)
        if not pieces:
            raise GaveUp("a maximum is taken over an empty axis")
        return binders.maximum([binders.greatest(r.variables, value) for r, value in pieces])

    def _matmul(self, node: Node, index: Index) -> Steps:
        return _total((yield from self._products(node, index, Poly.__mul__)))

    def _any_part(self, parts: Sequence[Node], axis: int, index: Index) -> Steps:
        position, terms = index[axis], []
        for part in parts:
            size = from_sympy(part.shape[axis])
            here = cases.within(position, size)
            terms.append(here * (yield part, with_size(index, axis, position * here)))
            position = position - size
        return total(terms)

    def _gather(self, node: Node, index: Index) -> Steps:
        (source, selector), (axis,) = node.inputs, node.attrs
        position = reduced((yield selector, broadcast_index(index, selector.shape)))
        if cases.within(position, from_sympy(source.shape[axis])) != ONE:
            self.unchecked[node] = None
        return (yield source, broadcast_index(with_size(index, axis, position), source.shape))


def _is_polynomial(node: Node) -> bool:
    """Whether the node's normal form does not depend on its operands' signs."""
    return is_natural_power(node) or node.op in ("add", "mul", "neg", "where")


def _total(pieces: Iterable[tuple[Region, Poly]]) -> Poly:
    return total(binders.summed(region.variables, value) for region, value in pieces)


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


def _is_extremum(node: Node) -> bool:
    """Whether it is like `where(a < b, b, a)`, as a clamp or a ReLU is written."""
    test = node.inputs[0]
    return node.op == "where" and test.op in ("lt", "le") and {*test.inputs} == {*node.inputs[1:]}


def _strictly(node: Node) -> Node:
    """Both branches of an extremum are equal at a tie, so `<=` needs no case for it."""
    test, *branches = node.inputs
    strict = Node("lt", test.inputs, (), test.shape, test.dtype)
    return Node("where", (strict, *branches), (), node.shape, node.dtype)


def _as_extremum(node: Node) -> Node:
    test = node.inputs[0]
    op = "minimum" if node.inputs[1] is test.inputs[0] else "maximum"
    return Node(op, test.inputs, (), node.shape, node.dtype)


def _absolute(value: Poly) -> Poly:
    match workspace().effort:
        case Effort.WHOLE:
            return magnitude(value)
        case Effort.EXPANDED:
            return binders.maximum([value, -value])
    return reduced(value * cases.signum(value))


def _truncated(value: Poly) -> Poly:
    """Rounding a ratio of positions and sizes is index arithmetic."""
    if value and all(factor.kind in ("variable", "size") for factor in value.atoms):
        divisor = monomial((a, -e) for a, e in common_powers(value) if e < 0 and a.kind == "size")
        divisor *= content(value.terms.values()).denominator
        if is_integer(value * divisor) and sign_of(value * divisor) <= signs.NONNEGATIVE:
            return indices.divide(value * divisor, divisor)[0]
    return FUNCTIONS["trunc"](value)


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
    "abs": _absolute,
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
