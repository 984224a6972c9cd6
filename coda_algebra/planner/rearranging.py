"""Sweeps for the forward and the backward alike, which move broadcasts, slices and terms."""

from __future__ import annotations

import itertools

from coda_algebra.ir import Node
from coda_algebra.ir.steps import viewed
from coda_algebra.planner.dependence import has_many_tokens
from coda_algebra.planner.derivation import Derivation, Rewriter
from coda_algebra.rules import Rewrite, layout, reductions, row_scale


def broadcasts_last(node: Node, rebuilt: Node) -> Rewrite | None:
    """Also gives a sum of everything the two stages that kernels have."""
    if node.op == "sum":
        return reductions.rows_after_columns(rebuilt)
    return layout.broadcast_last(rebuilt) if any(x.op == "expand" for x in rebuilt.inputs) else None


def slices_first(program: Derivation, *, through_gemms: bool = False) -> Rewriter:
    """A value that is only used in ranges of columns is computed range by range.

    Before differentiation the ranges stop at a GEMM's result, so that it has a single gradient.
    """
    tall = has_many_tokens(program.nodes)

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if not layout.is_column_range(node) or not viewed(source := node.inputs[0]).inputs:
            return None
        users = program.users[source]
        if not all(user and layout.is_column_range(user) for user in users):
            return None
        if source.op != "matmul":
            return layout.slice_through_map(rebuilt)
        if not through_gemms or (tall and source.shape[0] == 1):
            return None
        spans = {user.attrs[1:3] for user in users if user}
        if not all(isinstance(bound, int) for span in spans for bound in span):
            return None
        overlap = any(a < d and c < b for (a, b), (c, d) in itertools.combinations(spans, 2))
        return None if overlap else layout.slice_through_gemm(rebuilt)

    return rewrite


def unscaled(node: Node) -> Node:
    """The node without a constant factor."""
    return node.inputs[0] if node.op == "mul" and node.inputs[1].op == "const" else node


def chains(program: Derivation) -> Rewriter:
    """Bring together the products in a sum, so that they become one longer GEMM."""

    def once(node: Node) -> bool:
        return len(program.users[node]) == 1

    def enclosing_sum(node: Node) -> Node | None:
        user = program.users[node][0] if once(node) else None
        return user if user and user.op == "add" else None

    def product(term: Node) -> Node | None:
        inner = unscaled(term)
        return inner if inner.op == "matmul" and once(inner) and once(term) else None

    def partners(term: Node) -> list[Node]:
        """The products of the sum that `term` is in, which can share its accumulator."""
        root, own = term, product(term)
        while outer := enclosing_sum(root):
            root = outer
        if own is None or root is term or term.shape != root.shape:
            return []
        alike = (own.shape, program.notes[own].dtype)
        found = ((x, product(x)) for x in layout.terms(root, once))
        return [x for x, p in found if p and (p.shape, program.notes[p].dtype) == alike]

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if node.op == "mul" and len(partners(node)) > 1:
            computed = viewed(node.inputs[0].inputs[0]).inputs
            return row_scale.OPERAND_SCALAR(rebuilt) if computed else None
        if node.op != "add" or rebuilt is not node or enclosing_sum(node):
            return None
        old = layout.terms(node, once)
        products = max((partners(x) for x in old if x.op == "matmul"), key=len, default=[])
        products = [x for x in products if x.op == "matmul"]
        if len(products) < 2:
            return None
        return layout.chained_gemms(node, products, [x for x in old if x not in products])

    return rewrite
