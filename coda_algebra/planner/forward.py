"""The strategy for the forward: which rules to try where, so that every op finds a GEMM."""

from __future__ import annotations

import functools
from collections.abc import Container

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import is_row_statistic, viewed
from coda_algebra.planner.dependence import Levels, has_many_tokens, since_last_gemms
from coda_algebra.planner.derivation import Derivation, Rewriter
from coda_algebra.planner.heads import find_heads, widens
from coda_algebra.rules import Rewrite, layout, reductions, row_scale, row_shift
from coda_algebra.rules.matching import is_row_vector, width


def reparameterize(program: Derivation) -> Derivation:
    """Return the same forward, with statistics waited for as late as possible."""
    program = program.exhaust(lambda _: broadcasts_last).exhaust(slices_first)
    program = program.exhaust(_earlier_reductions)
    return (
        program.exhaust(_delayed_scales).exhaust(slices_first).exhaust(_rows_first).exhaust(chains)
    )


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
        spans = sorted({user.attrs[1:3] for user in users if user}, key=str)
        if not all(isinstance(bound, int) for span in spans for bound in span):
            return None
        overlap = any(a < d and c < b for a, b in spans for c, d in spans if (a, b) != (c, d))
        return None if overlap else layout.slice_through_gemm(rebuilt)

    return rewrite


def _rows_first(program: Derivation) -> Rewriter:
    """Rows that are dropped after a widening GEMM, as shifted logits are, are dropped first."""

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        source = node
        while source.op in ("reshape", "slice") and len(program.users[source.inputs[0]]) == 1:
            source = source.inputs[0]
        if source is node or not any(
            x.op == "matmul" and widens(x) for x in since_last_gemms(source)
        ):
            return None
        return layout.rows_through_op(rebuilt) if source is viewed(node) else None

    return rewrite


def chains(program: Derivation) -> Rewriter:
    """Bring together the products in a sum, so that they become one longer GEMM."""

    def once(node: Node) -> bool:
        return len(program.users[node]) == 1

    def product(term: Node) -> Node | None:
        inner = term.inputs[0] if term.op == "mul" and term.inputs[1].op == "const" else term
        return inner if inner.op == "matmul" and once(inner) and once(term) else None

    def partners(term: Node) -> list[Node]:
        """The products of the sum that `term` is in, which can share its accumulator."""
        root, own = term, product(term)
        while once(root) and (user := program.users[root][0]) and user.op == "add":
            root = user
        if own is None or root is term or term.shape != root.shape:
            return []
        alike = (own.shape, program.notes[own].dtype)
        found = ((x, product(x)) for x in layout.terms(root, once))
        return [x for x, p in found if p and (p.shape, program.notes[p].dtype) == alike]

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if node.op == "mul" and len(partners(node)) > 1:
            computed = viewed(node.inputs[0].inputs[0]).inputs
            return row_scale.OPERAND_SCALAR(rebuilt) if computed else None
        if node.op != "add" or rebuilt.op != "add":
            return None
        if once(node) and (user := program.users[node][0]) and user.op == "add":
            return None
        old = layout.terms(node, once)
        products = max((partners(x) for x in old if x.op == "matmul"), key=len, default=[])
        products = [x for x in products if x.op == "matmul"]
        if len(products) < 2 or rebuilt is not node:
            return None
        return layout.chained_gemms(node, products, [x for x in old if x not in products])

    return rewrite


def _earlier_reductions(program: Derivation) -> Rewriter:
    """Free a reduction from waiting for another, so that one epilogue starts both."""
    levels, shifts = Levels(), _Shifts(program)

    def waits(x: Node, t: Node) -> bool:
        return levels[t] > levels[x] and levels[t].late and not levels[x].late

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if rebuilt.op == "gather":
            return reductions.pick_before_map(rebuilt) if levels[rebuilt.inputs[0]].late else None
        if rebuilt.op == "add":
            steady = reductions.STEADY_LOGSUMEXP(rebuilt, lambda x, m: m.op == "max")
            return steady or reductions.STEADY_LOG_SOFTMAX(rebuilt, lambda x, m: m.op == "max")
        if not is_row_statistic(rebuilt):
            return None
        if rewritten := row_shift.SHIFTED_SUM(rebuilt, waits):
            return rewritten
        split = row_shift.SHIFTED_SQUARES(rebuilt, waits)
        if split is None or not shifts.allows(node):
            return None
        clamped = all(user and user.op == "maximum" for user in program.users[node])
        return split if clamped else row_shift.NONNEGATIVE_SQUARES(rebuilt)

    return rewrite


def picks(program: Derivation) -> tuple[Derivation, list[tuple[Node, int]]]:
    """Turn picks of a label's column into masked sums. Return the indices, which need checking."""
    checks = []

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if rebuilt.op != "gather" or not isinstance(size := rebuilt.inputs[0].shape[-1], int):
            return None
        index = rebuilt.inputs[1]
        if any(x.dtype.is_floating_point for x in ir.topological([index])):
            return None
        if not viewed(rebuilt.inputs[0]).inputs:
            return None
        if rewritten := reductions.pick_by_comparison(rebuilt):
            checks.append((index, size))
        return rewritten

    return program.sweep(rewrite), list(dict.fromkeys(checks))


class _Shifts:
    """Where a mean may be subtracted after a GEMM instead of before it.

    The operand is then rounded with its mean still in it. That is like the user's program only if
    a GEMM made the value, and the program rounds it as coarsely. A head is left alone: its weight
    is too large to read twice more for the rank-one terms.
    """

    def __init__(self, program: Derivation) -> None:
        self.notes, self.levels = program.notes, Levels()
        products = [node for node in program.nodes if node.op == "matmul"]
        dtypes = (self.notes[node].dtype for node in products)
        self.operand_bytes = min((dtype.itemsize for dtype in dtypes if dtype), default=0)
        self.products = set(products) - set(find_heads(program.outputs, program.outputs))

    @functools.cached_property
    def before_a_gemm(self) -> Container[Node]:
        return {x for product in self.products for x in since_last_gemms(product.inputs[0])}

    def allows(self, variance: Node) -> bool:
        """Whether to expand `sum((x + t) ** 2)`."""
        shifted = variance.inputs[0].inputs[0]
        x = next((x for x in shifted.inputs if not is_row_vector(x)), None)
        return x is not None and variance in self.before_a_gemm and self.tolerated(x)

    def tolerated(self, x: Node) -> bool:
        held = self.notes[x].dtype
        return bool(held and held.itemsize <= self.operand_bytes and self.levels[x].gemms)


def _delayed_scales(program: Derivation) -> Rewriter:
    """Apply each row scale as late as possible, and past a GEMM where it would hold that up."""
    levels, shifts = Levels(), _Shifts(program)
    returned = {viewed(node) for node in program.outputs}

    def independent(r: Node, x: Node, y: Node) -> bool:
        if not _is_scale(r, x) or (is_row_vector(y) and y.shape[0] == r.shape[0]):
            return False
        return y.shape[:1] in ((), (1,), r.shape[:1]) and viewed(r) not in since_last_gemms(y)

    def no_later(r: Node, x: Node, q: Node) -> bool:
        return _is_scale(r, x) and q.shape == r.shape and levels[q] <= levels[r]

    def shared(r: Node, x: Node, y: Node) -> bool:
        return _is_scale(r, x) and _is_scale(r, y)

    def delayable(r: Node, x: Node, w: Node) -> bool:
        bottleneck = x.op == "matmul" and widens(x @ w)  # as in a low-rank adapter
        return not levels[x].late and (levels[r] >= levels[x] or bottleneck)

    def deferrable(x: Node, w: Node, **parts: Node) -> bool:
        t, g, r, b = map(parts.get, "tgrb")
        # What this rule leaves behind to carry gradients has its statistics detached.
        statistics = [y for y in (t, r) if y]
        if any(
            not levels[y].late or "detach" in (z.op for z in (y, *y.inputs)) for y in statistics
        ):
            return False
        if levels[x].late or any(y and levels[y] != (0, False) for y in (g, b)):
            return False
        return (not t or shifts.tolerated(x)) and not (r and b and not row_scale.is_divisor(r))

    def shifted_last(r: Node, x: Node, t: Node) -> bool:
        return (
            _is_scale(r, x) and row_scale.is_divisor(r) and levels[t].late and shifts.tolerated(x)
        )

    def past_gemm(node: Node, rebuilt: Node) -> Rewrite | None:
        if node.inputs[0] in returned:
            return None
        delayed = row_scale.ROW_SCALE(rebuilt, delayable)
        return delayed or (
            row_shift.ROW_SHIFT(rebuilt, deferrable) if node in shifts.products else None
        )

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        match rebuilt.op:
            case "matmul":
                return past_gemm(node, rebuilt)
            case "mul":
                outermost = row_scale.SCALE_OF_PRODUCT(rebuilt, independent)
                return outermost or row_scale.MERGE_SCALES(rebuilt, no_later)
            case "add":
                common = row_scale.SCALE_OF_SUM(rebuilt, shared)
                if common or node not in shifts.before_a_gemm:
                    return common
                return row_shift.SHIFT_BEFORE_SCALE(rebuilt, shifted_last)
        return row_scale.scale_of_move(rebuilt)

    return rewrite


def _is_scale(r: Node, x: Node) -> bool:
    return is_row_vector(r) and width(x) != 1 and x.shape[0] in (1, r.shape[0])
