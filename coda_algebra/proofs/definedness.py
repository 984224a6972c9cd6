"""Signs and conditions, found on the graph before anything can cancel.

A division, root or log whose operand is not known to lie in its domain gives a condition. Where
its value always reaches an output, the condition may be assumed. Where a `where` may discard the
value, the program is defined even if the op is not, so the op is first made total.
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
from coda_algebra.proofs.algebra.terms import GaveUp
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
        elif node.op == "cast" and _may_wrap(node):
            raise GaveUp(f"a cast to {node.dtype} may wrap around")
        elif node.op in ("cast", "detach"):
            new[node] = ir.cast(operands[0], dtype)
        elif node.op == "max":
            new[node] = ir.max(operands[0], node.attrs[0])
        else:
            new[node] = ir.rebuild(node, operands)
    return new


def _may_wrap(cast: Node) -> bool:
    narrow = not cast.dtype.is_floating_point and cast.dtype.itemsize < 4
    return narrow and cast.inputs[0].dtype != torch.bool


def required_sign(node: Node) -> Sign:
    """What the node's first operand must be, for the node to be defined."""
    domain = ir.PRIMITIVES[node.op].domain(node)
    return _DOMAINS[domain] if domain else signs.ANY


def infer_signs(
    order: Sequence[Node], domains: Mapping[str, Domain], assumed: Mapping[Node, Sign] | None = None
) -> dict[Node, Sign]:
    """The signs that each node's elements may have, wherever they are defined."""
    sign: dict[Node, Sign] = {}
    for node in order:
        if node.op == "input" and node.attrs[0] in domains:
            found = domains[node.attrs[0]].sign
        else:
            found = _sign(node, [sign[x] for x in node.inputs], sign)
        sign[node] = found & (assumed or {}).get(node, signs.ANY) or found
    return sign


def _sign_of_constant(value: object) -> Sign:
    if not isinstance(value, sympy.Expr):
        return signs.of_number(value)
    if value.is_positive or value.is_negative:
        return signs.POSITIVE if value.is_positive else signs.NEGATIVE
    if value.free_symbols and value.is_polynomial() and always_at_most(0, value):
        return signs.POSITIVE if always_at_most(1, value) else signs.NONNEGATIVE
    return signs.ANY


def _sign(node: Node, operands: list[Sign], sign: Mapping[Node, Sign]) -> Sign:
    if node.dtype == torch.bool or node.op in ("iota", "abs"):
        return signs.raised(operands[0], 2) if node.op == "abs" else signs.NONNEGATIVE
    match node.op:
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
            return _branch_sign(node, True, sign) | _branch_sign(node, False, sign) or signs.ANY
        case "sum" | "matmul":
            term = functools.reduce(signs.times, operands)
            return signs.plus(term, term) | (signs.ZERO if 0 in node.inputs[0].shape else term)
    return operands[0] if node.op in _SAME_SIGN else signs.ANY


def _branch_sign(node: Node, taken: bool, sign: Mapping[Node, Sign]) -> Sign:
    """The sign of one branch of a `where`, given that a comparison of it chose that branch."""
    test, branch = node.inputs[0], node.inputs[1 if taken else 2]
    if test.op not in ("lt", "le", "eq", "ne") or branch not in test.inputs:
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
    everywhere: bool
    """Otherwise only at the elements whose results are used."""


class Prepared(NamedTuple):
    """Graphs in which every element that the normal form will ask for is defined."""

    roots: tuple[Node, ...]
    sign: dict[Node, Sign]
    conditions: list[Condition]
    wholly_defined: bool
    """Whether the elements that no output needs are defined too."""


def _reach(roots: Sequence[Node], order: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes all of whose elements reach a root, and those that a choice may discard."""
    covered, guarded, picked = set(roots), set(), set()
    for node in reversed(order):
        for which, operand in enumerate(node.inputs):
            selects = node.op in ("where", "slice", "gather", "opaque") or node.dtype == torch.bool
            if node in covered and not selects and 0 not in node.shape:
                covered.add(operand)
            if node in picked or node.op == "gather":
                picked.add(operand)
            chosen = (node.op == "where" and which) or (node.op == "cat" and node in picked)
            if node in guarded or chosen:
                guarded.add(operand)
    return covered, guarded


def prepare(roots: Sequence[Node], domains: Mapping[str, Domain]) -> Prepared:
    """Collect the conditions of graphs over the reals, and make guarded partial ops total."""
    order = ir.topological(roots)
    sign = infer_signs(order, domains)
    covered, guarded = _reach(roots, order)
    partial = [node for node in order if node.inputs and sign[node.inputs[0]] - required_sign(node)]
    strict: dict[Node, Sign] = {}
    for node in partial:
        operand = node.inputs[0]
        if node in covered:
            strict[operand] = strict.get(operand, signs.ANY) & required_sign(node)
            if not strict[operand] & sign[operand]:
                raise GaveUp(f"{ir.formula(node)} is not defined for any input")
    sign = infer_signs(order, domains, strict)
    loose = {node for node in partial if sign[node.inputs[0]] - required_sign(node)}
    conditions = [Condition(operand, required, True) for operand, required in strict.items()]
    new: dict[Node, Node] = {}
    for node in order:
        operands = [new[x] for x in node.inputs]
        if node in loose:
            conditions.append(Condition(node.inputs[0], required_sign(node), False))
            if node in guarded:
                operands[0] = _into_domain(operands[0], required_sign(node))
        new[node] = ir.rebuild(node, operands)
    outputs = tuple(new[root] for root in roots)
    assumed = {new[x]: required for x, required in strict.items()}
    sign = infer_signs(ir.topological(outputs), domains, assumed)
    return Prepared(outputs, sign, conditions, loose <= guarded)


def _into_domain(x: Node, required: Sign) -> Node:
    if required == signs.NONNEGATIVE:
        return ir.relu(x)
    return ir.where(ir.eq(x, 0) if required == signs.NONZERO else ir.le(x, 0), 1, x)
