"""The backward: the gradients of the rewritten forward, rewritten in their turn."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from coda_algebra import ir
from coda_algebra.ir import Node, transposes
from coda_algebra.ir.steps import rearranged, viewed
from coda_algebra.lower.tiling import filled
from coda_algebra.planner.dependence import descendants, since_last_gemms
from coda_algebra.planner.derivation import Derivation, Note, Notes, Rewriter, widest
from coda_algebra.planner.forward import broadcasts_last, chains, slices_first
from coda_algebra.planner.roles import in_rows
from coda_algebra.rules import Rewrite, layout, reductions, row_scale, row_shift


@dataclass(frozen=True)
class Request:
    """Which gradients to derive.

    With a `pivot`, a scalar, the chain rule is split there. Its gradient with respect to the
    values on the `frontier` needs no cotangent, so the forward can compute it.
    """

    cotangents: tuple[Node | None, ...]
    wrt: tuple[Node, ...]
    pivot: Node | None = None
    frontier: tuple[Node, ...] = ()


def varying(nodes: Sequence[Node], wrt: Sequence[Node]) -> set[Node]:
    """The nodes through which a gradient reaches any of `wrt`."""
    smooth = (x for x in nodes if x.dtype.is_floating_point and x.op != "detach")
    return descendants(wrt, smooth)


def frontier(pivot: Node, heads: Sequence[Node], wrt: Sequence[Node]) -> tuple[Node, ...]:
    """The varying values from which the pivot is computed by way of the heads."""
    nodes = ir.topological([pivot])
    inner, active = descendants(heads, nodes), varying(nodes, wrt)
    edge = (x for node in nodes if node in inner for x in node.inputs if x not in inner)
    return tuple(
        dict.fromkeys(x.inputs[0] if x.op == "permute" else x for x in edge if x in active)
    )


def differentiate(program: Derivation, request: Request) -> tuple[Derivation, int, list[int]]:
    """Append the pivot's gradients, then those of `wrt`, to the outputs.

    Also return how many the former are, and which of `wrt` have one.
    """
    notes, active = Notes(program.notes), varying(program.nodes, request.wrt)

    def pull_back(
        outputs: Sequence[Node], seeds: Sequence[Node | None], stop: Container[Node]
    ) -> dict[Node, Node]:
        nodes = [node for node in ir.topological(outputs, stop=stop) if node in active]
        totals = zip(nodes, ir.gradients(outputs, seeds, nodes, stop=stop), strict=True)
        found = {node: total for node, total in totals if total is not None}
        _annotate(notes, found, program)
        return found

    outputs, seeds = list(program.outputs), list(request.cotangents)
    early: dict[Node, Node] = {}
    stop: Container[Node] = ()
    if (pivot := request.pivot) is not None:
        stop = {pivot}
        upstream = pull_back(outputs, seeds, stop).get(pivot)
        unit = pull_back([pivot], [ir.full(pivot.shape, 1, pivot.dtype)], set(request.frontier))
        early = {x: unit[x] for x in request.frontier if x in unit} if upstream else {}
        for node, gradient in early.items():
            assert upstream is not None
            scaled = gradient * ir.reshape(upstream, (1,) * gradient.rank)
            guarded = layout.zero_stays_zero(scaled, gradient)
            outputs.append(node)
            seeds.append(guarded.result if guarded else scaled)
    totals = pull_back(outputs, seeds, stop)
    reached = [i for i, node in enumerate(request.wrt) if node in totals]
    gradients = (totals[request.wrt[i]] for i in reached)
    joint = replace(program, outputs=(*program.outputs, *early.values(), *gradients), notes=notes)
    return joint, len(early), reached


def _annotate(notes: Notes, totals: dict[Node, Node], forward: Derivation) -> None:
    """A gradient takes the name, the line and the dtype of its value."""
    for node, total in totals.items():
        note = forward.notes[node]
        for which in range(2) if node.op == "matmul" else ():
            product = transposes.of_matmul(node, total, which)
            notes[product] = notes[product]._replace(dtype=note.dtype)
    for node, total in reversed(totals.items()):
        note, known = forward.notes[node], notes[total]
        for made in ir.topological([total], stop=notes):
            notes.add(made, Note(origin=note.origin))
        for holder in (total, rearranged(total)):
            if holder.op != "input" and holder not in forward.users:
                notes.add(holder, Note(name=note.name and f"d{note.name}"))
        if note.dtype and total.inputs and total.op != "matmul" and total not in forward.users:
            notes[total] = notes[total]._replace(
                dtype=widest([known.dtype or note.dtype, note.dtype])
            )


def tidy(program: Derivation, count: int, early: int) -> Derivation:
    """Rewrite a forward, its first `count` outputs, together with its backward.

    The next `early` outputs are gradients that the forward computes.
    """
    program = program.sweep(lambda _, rebuilt: layout.value_of_detach(rebuilt))
    program = program.sweep(lambda _, rebuilt: row_shift.CANCELLATION(rebuilt))
    program = program.exhaust(lambda _: broadcasts_last)
    program = program.sweep(_transfers(program, count))
    program = program.exhaust(lambda current: _weight_layouts(current, count))
    program = program.exhaust(lambda current: slices_first(current, through_gemms=True))
    program = program.exhaust(chains).exhaust(lambda current: _joined_sums(current, count))
    program = program.sweep(_stacked_gradients(program, count))
    return program.sweep(_gains_last(program, count + early))


def _forward(program: Derivation, count: int) -> set[Node]:
    return set(ir.topological(program.outputs[:count]))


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
        if is_result and node.op == "matmul" and node.inputs[0].op == "permute":
            (piece,) = node.inputs[0].inputs
            source = viewed(piece)
            joinable = source.op == "input" or source.shape[:1] == piece.shape[:1]
            joinable &= (
                node.rank == 2 and in_rows(piece) and source.op != "matmul" and piece.op != "cat"
            )
            if joinable and piece not in forward:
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
        return (
            layout.stacked_gemms(rebuilt, pieces[node])
            if node in pieces and rebuilt is node
            else None
        )

    return rewrite


def _gains_last(program: Derivation, count: int) -> Rewriter:
    """Where the backward reads `x` anyway, it need not have `x * g` saved as well."""
    forward = _forward(program, count)

    def is_read(x: Node) -> bool:
        return any(user and user not in forward for user in program.users[x])

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        if node.op != "matmul" or node in forward or node.inputs[0].op != "permute":
            return None
        dtype, operand = program.notes[node].dtype, node.inputs[1]
        fixed = node.rank == 2 and all(isinstance(size, int) for size in node.shape)
        if not (fixed and dtype and dtype.itemsize == 2 and operand in forward):
            return None

        def pays(x: Node, **_: Node) -> bool:
            # With an epilogue, a GEMM that has too few tiles can no longer split its depth.
            return is_read(x) and program.notes[x].dtype == dtype and filled(*node.shape) > 0.85

        return row_scale.COLUMN_SCALE(rebuilt, pays)

    return rewrite
