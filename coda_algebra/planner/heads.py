"""Heads: GEMMs that widen their rows only for them to be reduced, as an LM head does."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import sympy

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import VIEWS, viewed
from coda_algebra.planner.dependence import descendants, has_many_tokens, wide_values
from coda_algebra.planner.derivation import Derivation, Notes
from coda_algebra.planner.roles import Role, in_rows, role_of
from coda_algebra.proofs.infinities import COMPARISONS
from coda_algebra.rules.layout import is_column_range

AGAIN = ("again",)
"""The attrs of a product that the backward computes a second time."""

_LEAST_SHARE = 2**-24


def widens(product: Node, times: float = 1) -> bool:
    """Whether a product has more than so many `times` the columns of its left operand."""
    depth = product.inputs[0].shape[1]
    fixed = product.rank == 2 and in_rows(product) and isinstance(depth, int)
    return fixed and product.shape[1] > times * depth


def find_heads(outputs: Sequence[Node], seeded: Collection[Node]) -> list[Node]:
    """The widening products of which no further GEMM and no seeded output needs more than sums."""
    nodes = ir.topological(outputs)
    feeding = set(ir.topological(x for node in nodes if node.op == "matmul" for x in node.inputs))
    products = [node for node in nodes if node.op == "matmul" and node not in feeding]
    tall, used = has_many_tokens(nodes), set(ir.topological(seeded))

    def is_head(node: Node) -> bool:
        if not widens(node) or node not in used or (tall and node.shape[0] == 1):
            return False
        return wide_values([node], nodes).isdisjoint(seeded)

    return list(filter(is_head, products))


def find_pivot(heads: Collection[Node], seeded: Sequence[Node]) -> Node | None:
    """The first scalar through which alone the heads reach the seeded outputs.

    There is none if a row's gradient would depend on the heads' other rows.
    """
    nodes = ir.topological(seeded)
    after = descendants(heads, nodes)
    scalars = (x for x in nodes if ir.product(x.shape) == 1 and x.dtype.is_floating_point)
    for node in scalars:
        if node in after and set(heads).isdisjoint(ir.topological(seeded, stop={node})):
            return node if _adds_up_rows(ir.topological([node]), after) else None
    return None


def as_mean(pivot: Node, seeded: Sequence[Node]) -> Node:
    """The loss, if it is the pivot divided by a count. The forward's gradients are then final.

    Any other factor stays in the backward, since a tiny one would underflow the stored gradients.
    """
    nodes, node, mean = ir.topological(seeded), pivot, pivot
    while node not in seeded and len(users := [x for x in nodes if node in x.inputs]) == 1:
        (user,) = users
        divides = user.op == "mul" and any(map(_is_share, user.inputs))
        if not (divides or user.op == "reshape") or ir.product(user.shape) != 1:
            break
        node, mean = user, user if divides else mean
    return mean if node in seeded else pivot


def _is_share(node: Node) -> bool:
    """Whether it is a modest fraction, or one over a size, a count of rows or a given integer."""
    node = viewed(node)
    if node.op == "const":
        (number,) = node.attrs
        if isinstance(number, sympy.Expr):
            return bool((1 / number).is_integer)
        return bool(_LEAST_SHARE <= abs(number) <= 1)
    if node.op != "pow" or node.attrs[0] != -1:
        return False
    count = node.inputs[0]
    while count.dtype.is_floating_point and count.op in ("sum", "cast", *VIEWS):
        count = count.inputs[0]
    is_size = count.op == "const" and getattr(count.attrs[0], "is_integer", None) is True
    return is_size or not count.dtype.is_floating_point


def _adds_up_rows(nodes: Sequence[Node], after: Collection[Node]) -> bool:
    """Whether the nodes `after` the heads are linear from where they first mix rows."""
    inner = [node for node in nodes if node in after]
    rowwise = (Role.ACCUMULATOR, Role.LOCAL, Role.ROW_STATISTIC, Role.JOIN)
    mixing = [x for x in inner if role_of(x) not in rowwise and not is_column_range(x)]

    def is_linear(node: Node) -> bool:
        if node.op == "mul":
            return any(x not in after for x in node.inputs)
        if node.op == "where":
            return node.inputs[0] not in after
        return node.op in ("add", "neg", "sum", "cat", *VIEWS)

    return all(map(is_linear, descendants(mixing, inner)))


def recomputed(program: Derivation, count: int, heads: Collection[Node]) -> Derivation | None:
    """Let the outputs after the first `count` compute the heads again, but not their statistics.

    None if they would compare the two, as the gradient of a maximum does. A library may round the
    product of a chunk otherwise, and then no element would equal the maximum.
    """
    forward = ir.topological(program.outputs[:count])
    shared = set(forward) - wide_values(heads, forward)
    new: dict[Node, Node] = {}
    notes = Notes(program.notes)
    for node in ir.topological(program.outputs[count:], stop=shared):
        operands = node.inputs if node in shared else tuple(new[x] for x in node.inputs)
        attrs = AGAIN if node in heads else node.attrs
        new[node] = Node(node.op, operands, attrs, node.shape, node.dtype)
        notes[new[node]] = program.notes[node]
    outputs = program.outputs[:count] + tuple(new[node] for node in program.outputs[count:])
    nodes = ir.topological(outputs)
    both = descendants(heads, nodes) & wide_values([new[x] for x in heads if x in new], nodes)
    if any(node.op in COMPARISONS for node in both):
        return None
    return replace(program, outputs=outputs, notes=notes)
