"""The strategy for the forward: which rules to try where, so that every op finds a GEMM."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Container, Sequence

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import is_row_statistic, viewed
from coda_algebra.planner.dependence import AT_ONCE, Levels, since_last_gemms
from coda_algebra.planner.derivation import Derivation, Rewriter
from coda_algebra.planner.heads import find_heads, widens
from coda_algebra.planner.rearranging import broadcasts_last, chains, slices_first, unscaled
from coda_algebra.planner.roles import Role, in_rows, role_of
from coda_algebra.planner.schedule import IndexCheck
from coda_algebra.rules import Rewrite, layout, reductions, row_scale, row_shift
from coda_algebra.rules.matching import is_row_vector, width

_MOST_TERMS = 10  # a row kernel that adds many more runs out of registers
_NARROW = 4096  # columns; up to there, the launch that a delayed scale saves counts for more


def reparameterized(program: Derivation, seeded: Sequence[int]) -> list[Derivation]:
    """Forms of the same forward. The first waits for statistics as late as possible.

    A scale that is applied to a `seeded` output costs the backward a pass over that output's
    cotangent. So where that is wider than the scaled row, a second form leaves the scale in place.
    """
    program = program.exhaust(lambda _: broadcasts_last).sweep(_short_sums)
    program = program.exhaust(chains).exhaust(slices_first)
    forms: dict[tuple[Node, ...], Derivation] = {}
    for spared in ((), seeded) if _widened(program, seeded) else ((),):
        form = program.exhaust(functools.partial(_earlier_reductions, spared=spared))
        form = form.exhaust(functools.partial(_delayed_scales, spared=spared))
        form = form.exhaust(slices_first).exhaust(_rows_first).exhaust(chains)
        forms.setdefault(form.outputs, form)
    return list(forms.values())


def _widened(program: Derivation, positions: Sequence[int]) -> set[Node]:
    """The GEMMs that these outputs come from, where they are together wider than their operand."""
    tiles = (x for x in (program.outputs[i] for i in positions) if not is_row_vector(viewed(x)))
    last = {x for tile in tiles if tile.rank for x in since_last_gemms(tile) if x.op == "matmul"}
    products = [x for x in last if in_rows(x) and in_rows(x.inputs[0])]
    columns: Counter[Node] = Counter()
    for x in products:
        columns[x.inputs[0]] += width(x)
    return {x for x in products if columns[x.inputs[0]] > max(width(x.inputs[0]), _NARROW)}


def _short_sums(node: Node, rebuilt: Node) -> Rewrite | None:
    """Groups that no tile holds together, such as weighted experts, are added as they are made.

    PyTorch sums a value in memory as well. A GEMM's result would need an accumulator per term.
    """
    if node.op != "sum" or role_of(node) is not Role.FOREIGN or not in_rows(x := node.inputs[0]):
        return None
    products = (y for y in since_last_gemms(x) if y.op == "matmul" and in_rows(y))
    multiplied = any(width(y) >= width(x) for y in products)
    pays = viewed(x).inputs and not multiplied and x.shape[1] <= _MOST_TERMS
    return reductions.term_by_term(rebuilt) if pays else None


def _rows_first(program: Derivation) -> Rewriter:
    """Rows that are dropped after a widening GEMM, as shifted logits are, are dropped first."""

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        source = node
        while source.op in ("reshape", "slice") and len(program.users[source.inputs[0]]) == 1:
            source = source.inputs[0]
        if source is node or source is not viewed(node):
            return None
        widened = any(x.op == "matmul" and widens(x) for x in since_last_gemms(source))
        return layout.rows_through_op(rebuilt) if widened else None

    return rewrite


def _earlier_reductions(program: Derivation, spared: Sequence[int]) -> Rewriter:
    """Free a reduction from waiting for another, so that one epilogue starts both."""
    levels, shifts = Levels(), _Shifts(program, _widened(program, spared))

    def waits(x: Node, t: Node) -> bool:
        return levels[t] > levels[x] and levels[t].late and not levels[x].late

    def splits(x: Node, t: Node) -> bool:
        """A masked row is huge throughout, and only its maximum can cancel that."""
        if not waits(x, t):
            return False
        is_maximum = any(node.op == "max" for node in since_last_gemms(t))
        return not (is_maximum and _may_be_masked(x, levels))

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if rebuilt.op == "gather":
            return reductions.pick_before_map(rebuilt) if levels[rebuilt.inputs[0]].late else None
        if rebuilt.op == "add":
            steady = reductions.STEADY_LOGSUMEXP(rebuilt, lambda x, m: m.op == "max")
            return steady or reductions.STEADY_LOG_SOFTMAX(rebuilt, lambda x, m: m.op == "max")
        if not is_row_statistic(rebuilt):
            return None
        if rewritten := row_shift.SHIFTED_SUM(rebuilt, splits):
            return rewritten
        split = row_shift.SHIFTED_SQUARES(rebuilt, waits)
        if split is None or not shifts.allows(node):
            return None
        clamped = all(user and user.op == "maximum" for user in program.users[node])
        return split if clamped else row_shift.NONNEGATIVE_SQUARES(rebuilt)

    return rewrite


def _may_be_masked(x: Node, levels: Levels) -> bool:
    """Whether a row can be replaced, or get a term of its own that no GEMM has made."""
    nodes = since_last_gemms(x)
    terms = (term for node in nodes if node.op == "add" for term in node.inputs)
    own = any(term.shape[:1] == x.shape[:1] and not levels[term].gemms for term in terms)
    return own or any(node.op == "where" for node in nodes)


def picks(program: Derivation) -> tuple[Derivation, tuple[IndexCheck, ...]]:
    """Turn picks of a label's column into masked sums. Return the indices, which need checking."""
    checks = []

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if rebuilt.op != "gather" or not isinstance(size := rebuilt.inputs[0].shape[-1], int):
            return None
        index = rebuilt.inputs[1]
        if any(x.dtype.is_floating_point for x in ir.topological([index])):
            return None
        reduced = any(x and is_row_statistic(x) for x in program.users[node.inputs[0]])
        if not viewed(rebuilt.inputs[0]).inputs and not reduced:
            return None  # no kernel has to read the whole row
        if rewritten := reductions.pick_by_comparison(rebuilt):
            checks.append(IndexCheck(index, size))
        return rewritten

    return program.sweep(rewrite), tuple(dict.fromkeys(checks))


class _Shifts:
    """Where a mean may be subtracted after a GEMM instead of before it.

    The operand is then rounded with its mean still in it. That is like the user's program only if
    a GEMM made the value, and the program rounds it as coarsely. A head is left alone: its weight
    is too large to read twice more for the rank-one terms.
    """

    def __init__(self, program: Derivation, spared: set[Node]) -> None:
        self.notes, self.levels = program.notes, Levels()
        products = [node for node in program.nodes if node.op == "matmul"]
        dtypes = (self.notes[node].dtype for node in products)
        self.operand_bytes = min((dtype.itemsize for dtype in dtypes if dtype), default=0)
        self.products = set(products) - set(find_heads(program.outputs, program.outputs)) - spared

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


def _delayed_scales(program: Derivation, spared: Sequence[int]) -> Rewriter:
    """Apply each row scale as late as possible, and past a GEMM where it would hold that up."""
    unscaled_products = _widened(program, spared)
    levels, shifts = Levels(), _Shifts(program, unscaled_products)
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
        bottleneck = unscaled(x).op == "matmul" and widens(x @ w)  # as in a low-rank adapter
        return not levels[x].late and (levels[r] >= levels[x] or bottleneck)

    def deferrable(x: Node, w: Node, **parts: Node) -> bool:
        t, g, r, b = row_shift.affine_parts(parts)
        if not all(levels[y].late and not _is_detached(y) for y in (t, r) if y):
            return False
        if levels[x].late or any(y and levels[y] != AT_ONCE for y in (g, b)):
            return False
        if r and b and not row_scale.is_divisor(r):
            return False
        return not t or shifts.tolerated(x)

    def shifted_last(r: Node, x: Node, t: Node) -> bool:
        divides = _is_scale(r, x) and row_scale.is_divisor(r)
        return divides and levels[t].late and shifts.tolerated(x)

    def past_gemm(node: Node, rebuilt: Node) -> Rewrite | None:
        if node.inputs[0] in returned or node in unscaled_products:
            return None
        delayed = row_scale.ROW_SCALE(rebuilt, delayable)
        if delayed or node not in shifts.products:
            return delayed
        return row_shift.ROW_SHIFT(rebuilt, deferrable)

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


def _is_detached(statistic: Node) -> bool:
    """So are those of the term that the row shift leaves behind, which must stay as it is."""
    return any(x.op == "detach" for x in (statistic, *statistic.inputs))
