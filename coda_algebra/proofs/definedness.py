"""Signs and conditions, found on the graph before anything can cancel.

A division, root or log whose operand is not known to lie in its domain gives a condition. An output
element that needs an undefined value is itself undefined, and no claim is made about it. But a
`where` may discard the value, leaving the element defined, so under one the op is first made total.
A condition is never used as a fact, since it binds only the elements that depend on it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.constants import Value
from coda_algebra.ir.sizes import always_at_most
from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra.workspace import GaveUp
from coda_algebra.proofs.infinities import COMPARISONS, has_infinity
from coda_algebra.proofs.signs import Sign
from coda_algebra.proofs.specs import Domain

_DOMAINS = {"nonzero": signs.NONZERO, "nonnegative": signs.NONNEGATIVE, "positive": signs.POSITIVE}
RELATIONS = {signs.NONZERO: "!= 0", signs.NONNEGATIVE: ">= 0", signs.POSITIVE: "> 0"}
_SAME_SIGN = ("reshape", "permute", "expand", "slice", "gather", "detach", "max", "tanh", "erf")


def over_the_reals(roots: Iterable[Node], meanings: Mapping[Value, Value]) -> dict[Node, Node]:
    """Map each node to its value with every float exact: no rounding casts, and no detach."""
    new: dict[Node, Node] = {}
    for node in ir.topological(roots):
        dtype = torch.float64 if node.dtype.is_floating_point else node.dtype
        operands = [new[x] for x in node.inputs]
        if node.op == "const":
            new[node] = ir.const(meanings.get(node.attrs[0], node.attrs[0]), dtype)
        elif node.op in ("input", "opaque"):
            new[node] = Node(node.op, tuple(operands), node.attrs, node.shape, dtype)
        elif node.op in ("cast", "detach"):
            new[node] = ir.cast(operands[0], dtype)
        elif node.op == "max":
            new[node] = ir.max(operands[0], node.attrs[0])
        else:
            new[node] = ir.rebuild(node, operands)
    return new


def required_sign(node: Node) -> Sign:
    """What the node's first operand must be, for the node to be defined."""
    domain = ir.PRIMITIVES[node.op].domain(node)
    return _DOMAINS[domain] if domain else signs.ANY


def unproven(nodes: Iterable[Node], sign: Mapping[Node, Sign]) -> list[Node]:
    """The nodes whose operand is not known to lie in their domain."""
    return [node for node in nodes if node.inputs and sign[node.inputs[0]] - required_sign(node)]


def refuse_tests_for_non_reals(order: Sequence[Node], sign: Mapping[Node, Sign]) -> None:
    """Give up if a value that may be undefined is tested for NaN or infinity.

    The program then has a result just where the conditions say that it has none.
    """
    doubtful = set(unproven(order, sign))
    for node in order:
        if doubtful.isdisjoint(node.inputs):
            continue
        doubtful.add(node)
        if node.op in COMPARISONS and (
            node.inputs[0] is node.inputs[1] or has_infinity(node.inputs)
        ):
            raise GaveUp(f"{ir.formula(node)} tests for a value that is not a real number")


def infer_signs(order: Iterable[Node], domains: Mapping[str, Domain]) -> dict[Node, Sign]:
    """The signs that each node's elements may have, wherever they are defined."""
    sign: dict[Node, Sign] = {}
    _extend(sign, order, domains)
    return sign


def _extend(sign: dict[Node, Sign], order: Iterable[Node], domains: Mapping[str, Domain]) -> None:
    for node in order:
        if node.op == "input" and node.attrs[0] in domains:
            sign[node] = domains[node.attrs[0]].sign
        elif node not in sign:
            sign[node] = _sign(node, [sign[x] for x in node.inputs], sign)


def _sign_of_constant(value: object) -> Sign:
    if not isinstance(value, sympy.Expr):
        return signs.of_number(value)
    if value.is_positive or value.is_negative:
        return signs.POSITIVE if value.is_positive else signs.NEGATIVE
    if value.free_symbols and value.is_polynomial() and always_at_most(0, value):
        return signs.POSITIVE if always_at_most(1, value) else signs.NONNEGATIVE
    return signs.ANY


def _sign(node: Node, operands: list[Sign], sign: Mapping[Node, Sign]) -> Sign:
    if node.dtype == torch.bool or node.op == "iota":
        return signs.NONNEGATIVE
    match node.op:
        case "abs":
            return signs.raised(operands[0], 2)
        case "const":
            return _sign_of_constant(node.attrs[0])
        case "exp" | "sigmoid":
            return signs.POSITIVE
        case "add":
            return signs.plus(*operands)
        case "mul":
            return signs.times(*operands)
        case "neg":
            return signs.negated(operands[0])
        case "pow":
            return signs.raised(operands[0], node.attrs[0])
        case "maximum":
            return signs.larger(*operands)
        case "minimum":
            return signs.negated(signs.larger(*map(signs.negated, operands)))
        case "cat":
            return frozenset().union(*operands)
        case "cast":
            return operands[0] if node.dtype.is_floating_point else operands[0] | signs.ZERO
        case "where":
            return (_branch_sign(node, True, sign) | _branch_sign(node, False, sign)) or signs.ANY
        case "sum" | "matmul":
            term = functools.reduce(signs.times, operands)
            filled = all(always_at_most(1, size) for size in node.inputs[0].shape)
            return signs.plus(term, term) | (term if filled else signs.ZERO)
    return operands[0] if node.op in _SAME_SIGN else signs.ANY


def _branch_sign(node: Node, taken: bool, sign: Mapping[Node, Sign]) -> Sign:
    """The sign of one branch of a `where`, given that a comparison of it chose that branch."""
    test, branch = node.inputs[0], node.inputs[1 if taken else 2]
    if test.op not in COMPARISONS or branch not in test.inputs:
        return sign[branch]
    gap = {"lt": signs.NEGATIVE, "le": signs.NONPOSITIVE, "eq": signs.ZERO, "ne": signs.NONZERO}
    first_minus_second = gap[test.op] if taken else signs.ANY - gap[test.op]
    if branch is test.inputs[0]:
        return sign[branch] & signs.plus(first_minus_second, sign[test.inputs[1]])
    return sign[branch] & signs.plus(signs.negated(first_minus_second), sign[test.inputs[0]])


class Condition(NamedTuple):
    """`operand` must have a sign in `required`."""

    operand: Node
    required: Sign
    guarded: bool
    """Whether that is so only at the elements that a `where` selects."""


class Prepared(NamedTuple):
    """Graphs in which every value that a defined output element asks for is defined."""

    roots: tuple[Node, ...]
    sign: dict[Node, Sign]
    conditions: list[Condition]
    partial: frozenset[Node]
    """The nodes that may have undefined elements. Their signs say nothing about their operands."""


def _guarded(order: Sequence[Node]) -> set[Node]:
    """The nodes whose values a choice may discard: a `where`, or a gather from a `cat`."""
    guarded, picked = set(), set()
    for node in reversed(order):
        for which, operand in enumerate(node.inputs):
            if node in picked or node.op == "gather":
                picked.add(operand)
            chosen = (node.op == "where" and which > 0) or (node.op == "cat" and node in picked)
            if node in guarded or chosen:
                guarded.add(operand)
    return guarded


def prepare(roots: Sequence[Node], domains: Mapping[str, Domain]) -> Prepared:
    """Collect the conditions of graphs over the reals, and make guarded partial ops total."""
    order = ir.topological(roots)
    guarded = _guarded(order)
    new: dict[Node, Node] = {}
    sign: dict[Node, Sign] = {}
    conditions: list[Condition] = []
    partial: set[Node] = set()
    for node in order:
        operands, required = [new[x] for x in node.inputs], required_sign(node)
        doubtful = bool(operands and sign[operands[0]] - required)
        if doubtful:
            conditions.append(Condition(node.inputs[0], required, node in guarded))
            if node in guarded:
                operands[0] = _into_domain(operands[0], required)
            elif not sign[operands[0]] & required:
                raise GaveUp(f"{ir.formula(node)} is not defined for any input")
        new[node] = ir.rebuild(node, operands)
        _extend(sign, ir.topological([new[node]], sign), domains)
        if (doubtful and node not in guarded) or not partial.isdisjoint(operands):
            partial.add(new[node])
    return Prepared(tuple(new[root] for root in roots), sign, conditions, frozenset(partial))


def _into_domain(x: Node, required: Sign) -> Node:
    if required == signs.NONNEGATIVE:
        return ir.relu(x)
    return ir.where(ir.eq(x, 0) if required == signs.NONZERO else ir.le(x, 0), 1, x)
