"""The gradients of a rewritten forward, from its primitives' own."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from coda_algebra import ir
from coda_algebra.ir import Node, transposes
from coda_algebra.ir.steps import rearranged
from coda_algebra.planner.dependence import descendants
from coda_algebra.planner.derivation import Derivation, Note, Notes, widest
from coda_algebra.rules import layout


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
    operands = (x for node in nodes if node in inner for x in node.inputs)
    edge = (x for x in operands if x not in inner and x in active)
    return tuple(dict.fromkeys(x.inputs[0] if x.op == "permute" else x for x in edge))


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
        if upstream is not None:
            early = {x: unit[x] for x in request.frontier if x in unit}
            outputs += early
            seeds += [_scaled(gradient, upstream) for gradient in early.values()]
    totals = pull_back(outputs, seeds, stop)
    reached = [i for i, node in enumerate(request.wrt) if node in totals]
    gradients = (totals[request.wrt[i]] for i in reached)
    joint = replace(program, outputs=(*program.outputs, *early.values(), *gradients), notes=notes)
    return joint, len(early), reached


def _scaled(gradient: Node, upstream: Node) -> Node:
    scaled = gradient * ir.reshape(upstream, (1,) * gradient.rank)
    rewrite = layout.zero_stays_zero(scaled, gradient)
    return rewrite.result if rewrite else scaled


def _annotate(notes: Notes, totals: dict[Node, Node], forward: Derivation) -> None:
    """A gradient takes the name, the line and the dtype of its value."""
    for node in (x for x in totals if x.op == "matmul"):
        for operand in (0, 1):
            product = transposes.of_matmul(node, totals[node], operand)
            notes[product] = notes[product]._replace(dtype=forward.notes[node].dtype)
    for node, total in reversed(totals.items()):
        note, known = forward.notes[node], notes[total]
        for made in ir.topological([total], stop=notes):
            notes.add(made, Note(origin=note.origin))
        for holder in (total, rearranged(total)):
            if holder.op != "input" and holder not in forward.users:
                notes.add(holder, Note(name=note.name and f"d{note.name}"))
        if note.dtype and total.inputs and total.op != "matmul" and total not in forward.users:
            dtype = widest([known.dtype or note.dtype, note.dtype])
            notes[total] = notes[total]._replace(dtype=dtype)
