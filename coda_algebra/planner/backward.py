"""The strategy for the backward: which rules to try where, once the gradients are derived."""

from __future__ import annotations

from collections.abc import Container

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import guarded, is_over_rows, viewed
from coda_algebra.lower.waves import filled
from coda_algebra.planner.dependence import since_last_gemms
from coda_algebra.planner.derivation import Derivation, Rewriter
from coda_algebra.planner.heads import widens
from coda_algebra.planner.rearranging import broadcasts_last, chains, slices_first
from coda_algebra.planner.roles import in_rows
from coda_algebra.rules import Rewrite, layout, reductions, row_scale, row_shift
from coda_algebra.rules.row_form import Layout, row_form

_FULL_ENOUGH = 0.85  # of the GPU. With an epilogue, a GEMM of few tiles cannot split its depth.
_WIDE = 2  # a pass over the wide side of a GEMM moves three tiles, and one over the narrow four


def tidy(program: Derivation, count: int, early: int) -> Derivation:
    """Rewrite a forward, its first `count` outputs, together with its backward.

    The next `early` outputs are gradients that the forward computes.
    """
    program = program.sweep(lambda _, rebuilt: layout.value_of_detach(rebuilt))
    program = program.sweep(lambda _, rebuilt: row_shift.CANCELLATION(rebuilt))
    program = program.exhaust(lambda _: broadcasts_last).sweep(_shifts_first)
    program = program.sweep(_maps_on_rows(program, count))
    cotangents = _wide_cotangents(program, count)
    program = program.sweep(lambda _, rebuilt: row_scale.past_gemms(rebuilt, cotangents))
    program = program.sweep(_transfers(program, count))
    program = program.exhaust(lambda current: _weight_layouts(current, count))
    program = program.exhaust(lambda current: slices_first(current, through_gemms=True))
    program = program.exhaust(chains).exhaust(lambda current: _joined_sums(current, count))
    program = program.sweep(_stacked_gradients(program, count))
    return program.sweep(_gains_last(program, count + early))


def _shifts_first(node: Node, rebuilt: Node) -> Rewrite | None:
    def is_logsumexp(x: Node, m: Node, t: Node) -> bool:
        return t.op == "log" and (m.op == "max" or guarded(m) is not None)

    rules = reductions.SHIFT_CANCELS_FIRST, reductions.SHIFT_CANCELS_FIRST_IN_LOSS
    return next(filter(None, (rule(rebuilt, is_logsumexp) for rule in rules)), None)


def _forward(program: Derivation, count: int) -> set[Node]:
    return set(ir.topological(program.outputs[:count]))


def _maps_on_rows(program: Derivation, count: int) -> Rewriter:
    """The gradient of an op along each sequence starts from maps that kernels could compute."""
    forward = _forward(program, count)

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if node in forward or in_rows(rebuilt) or not ir.is_elementwise(rebuilt.op):
            return None
        whole = (x for x in rebuilt.inputs if x.op == "reshape" and x.shape == rebuilt.shape)
        for rows in filter(in_rows, (x.inputs[0] for x in whole)):
            first = rebuilt.rank - rows.rank + 1
            if first > 1 and rebuilt.shape[first:] == rows.shape[1:]:
                axes = tuple(range(rebuilt.rank))
                return row_form(rebuilt, Layout(axes[:first], axes[first:]))
        return None

    return rewrite


def _wide_cotangents(program: Derivation, count: int) -> set[Node]:
    """The cotangents of wide products with a row scale, where no sibling needs a pass anyway."""
    forward, found = _forward(program, count), set()
    for node in (x for x in program.nodes if x not in forward):
        r, d = row_scale.scaled(node) or (node, node)
        if viewed(d).op != "input" or d in forward or r not in forward or d.rank != 2:
            continue
        scaled = [x for x in program.users[r] if x in forward and row_scale.scaled(x)]
        products = [x for y in scaled for x in y.inputs if x.op == "matmul" and widens(x, _WIDE)]
        only_multiplied = all(x and x.op == "matmul" for x in program.users[node])
        if len(scaled) == len(products) == 1 and only_multiplied:
            found.add(d)
    return found


def _transfers(program: Derivation, count: int) -> Rewriter:
    """Where `r * x` is an output, the gradient of `r` does not need `x` stored as well."""
    scales = {}
    for output in map(viewed, program.outputs[:count]):
        if (parts := row_scale.scaled(output)) and parts == output.inputs:
            r, x = parts
            if row_scale.is_divisor(r) and any(node.op == "matmul" for node in since_last_gemms(x)):
                scales[x] = r
    forward = _forward(program, count)

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if node.op != "sum" or node in forward:
            return None
        x = next((x for x in rebuilt.inputs[0].inputs if x in scales), None)
        return row_scale.STATISTIC_TRANSFER(rebuilt, x=x, r=scales[x]) if x else None

    return rewrite


def _weight_layouts(program: Derivation, count: int) -> Rewriter:
    """Compute each weight's gradient in the weight's own layout."""
    forward = _forward(program, count)

    def of_products(node: Node) -> bool:
        if node.op in ("add", "cat"):
            return len(program.users[node]) == 1 and any(map(of_products, node.inputs))
        return node.op == "matmul" and len(program.users[node]) == 1

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if node.op != "permute" or node in forward or not of_products(node.inputs[0]):
            return None
        is_operand = any(user and user.op == "matmul" for user in program.users[node])
        return None if is_operand else layout.transposed_operands(rebuilt)

    return rewrite


def _backward_gemms(node: Node, forward: Container[Node]) -> frozenset[Node]:
    return frozenset(x for x in since_last_gemms(node) if x.op == "matmul" and x not in forward)


def _joined_sums(program: Derivation, count: int) -> Rewriter:
    forward = _forward(program, count)

    def together(x: Node, y: Node) -> bool:
        gemms = _backward_gemms(x, forward)
        return x.shape == y.shape and bool(gemms) and gemms == _backward_gemms(y, forward)

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        alone = all(len(program.users[x]) == 1 for x in node.inputs)
        return reductions.JOINED_SUMS(rebuilt, together) if alone else None

    return rewrite


def _stacked_gradients(program: Derivation, count: int) -> Rewriter:
    """Weight gradients whose left operands one step computes become one GEMM."""
    forward = _forward(program, count)
    groups: dict[object, list[Node]] = {}
    for node in program.nodes:
        is_result = node not in forward and not any(program.users[node])
        if is_result and is_over_rows(node) and node.rank == 2:
            (piece,) = node.inputs[0].inputs
            if piece not in forward and _can_be_joined(piece):
                key = node.inputs[1], program.notes[node].dtype, _backward_gemms(piece, forward)
                groups.setdefault(key, []).append(node)
    pieces: dict[Node, list[Node]] = {}
    for group in groups.values():
        parts = [node.inputs[0].inputs[0] for node in group]
        # A piece that is in memory already has to be copied, which pays only for a small share.
        copied = sum(x.shape[1] for x in parts if viewed(x).op == "input")
        if len(parts) > 1 and 2 * copied <= sum(x.shape[1] for x in parts):
            pieces |= dict.fromkeys(group, parts)

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if node not in pieces or rebuilt is not node:
            return None
        return layout.stacked_gemms(node, pieces[node])

    return rewrite


def _can_be_joined(piece: Node) -> bool:
    """Whether a kernel can write it as some of the columns of a wider matrix."""
    source = viewed(piece)
    same_rows = source.op == "input" or source.shape[:1] == piece.shape[:1]
    is_aligned = in_rows(piece) and piece.shape[1] % 8 == 0
    return same_rows and is_aligned and source.op != "matmul" and piece.op != "cat"


def _gains_last(program: Derivation, count: int) -> Rewriter:
    """Where the backward reads `x` anyway, it need not have `x * g` saved as well."""
    forward = _forward(program, count)

    def is_read(x: Node) -> bool:
        return any(user and user not in forward for user in program.users[x])

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if node in forward or not is_over_rows(node):
            return None
        dtype, operand = program.notes[node].dtype, node.inputs[1]
        fixed = node.rank == 2 and all(isinstance(size, int) for size in node.shape)
        if not (fixed and dtype and dtype.itemsize == 2 and operand in forward):
            return None

        if filled(*node.shape) <= _FULL_ENOUGH:
            return None

        def pays(x: Node, **_: Node) -> bool:
            return is_read(x) and program.notes[x].dtype == dtype

        return row_scale.COLUMN_SCALE(rebuilt, pays)

    return rewrite
