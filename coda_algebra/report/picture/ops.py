"""A region's ops as a graph to draw, each with the step that took it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import VIEWS
from coda_algebra.planner import Schedule, Step, unrolled
from coda_algebra.rules.reals import without_casts

_SILENT = (*(op for op in VIEWS if op != "slice"), "cast", "detach")
_SIGNS = {"add": "+", "mul": "×", "neg": "−", "matmul": "GEMM"}
_POWERS = {"2": "square", "-1": "1/x", "1/2": "sqrt", "-1/2": "rsqrt"}


class Op(NamedTuple):
    label: str
    note: str
    step: int | None
    """The position of its step in the pass. None for a value that the pass is given."""
    operands: tuple[int, ...]


def forward_ops(schedule: Schedule) -> list[Op]:
    """The ops as the user wrote them."""
    graph, steps = schedule.region.graph, list(unrolled(schedule.forward.steps))
    order = ir.topological(graph.outputs)
    taken = _followed(schedule, order, steps)
    # An op that a rewrite dissolved happens where its operands and its first user both are.
    for node in reversed(order):
        user = taken.setdefault(node, len(steps) - 1)
        for operand in node.inputs:
            sources = [taken[x] for x in operand.inputs if x in taken]
            taken.setdefault(operand, max([user, *sources]))
    drawn = _Drawn(graph.names, graph.origins)
    for node in order:
        drawn.add(node, taken[node] if node.inputs and steps else None)
    return drawn.ops


def backward_ops(schedule: Schedule) -> list[Op]:
    """The ops of the derived gradient. What a step recomputes is drawn once, where it is first."""
    drawn = _Drawn(schedule.names, schedule.origins)
    if schedule.backward:
        given = set(schedule.backward.inputs)
        for i, step in enumerate(unrolled(schedule.backward.steps)):
            for node in ir.topological(step.outputs, stop=given):
                merges = step.kind == "merge" and node in step.outputs and node.op == "cast"
                drawn.add(node, None if node in given else i, "merge" if merges else "")
    return drawn.ops


def _followed(schedule: Schedule, order: Sequence[Node], steps: Sequence[Step]) -> dict[Node, int]:
    """Follow each traced op through the rewrites, to the first step that computes part of it."""
    real = without_casts(order)
    images = {node: real[node] for node in order}
    history = schedule.history
    for stage in (*history.forward, *history.joint) if history else ():
        new: dict[Node, Node] = {}
        for node in ir.topological(images.values()):
            if rewrite := stage.get(node):
                new[node] = rewrite.result
            else:
                new[node] = ir.rebuild(node, [new[x] for x in node.inputs])
        images = {node: new[image] for node, image in images.items()}
    planned = without_casts([x for step in steps for x in step.outputs])
    home: dict[Node, int] = {}
    for i, step in reversed(list(enumerate(steps))):
        home |= {planned[x]: i for x in step.body if x.inputs and x.op not in _SILENT}
    taken: dict[Node, int] = {}
    claimed: set[Node] = set()
    for node in order:
        own = [x for x in ir.topological([images[node]], stop=claimed) if x not in claimed]
        claimed.update(own)
        if found := [home[x] for x in own if x in home]:
            taken[node] = max(found)
    return taken


class _Drawn:
    """Collects ops. Views, casts and constants are left out, and edges pass through them."""

    def __init__(self, names: Mapping[Node, str], origins: Mapping[Node, str]) -> None:
        self.names, self.origins = names, origins
        self.ops: list[Op] = []
        self.places: dict[Node, tuple[int, ...]] = {}

    def add(self, node: Node, step: int | None, label: str = "") -> None:
        if node in self.places:
            return
        operands = tuple(dict.fromkeys(i for x in node.inputs for i in self.places.get(x, ())))
        if node.op in ("const", "iota") or (step is not None and not operands):
            self.places[node] = ()
        elif step is not None and node.op in _SILENT and not label:
            self.places[node] = operands
        else:
            name = self.names.get(node) or (node.attrs[0] if node.op == "input" else "")
            if step is None:
                label, operands = name or "saved", ()
            notes = [name, ir.format_shape(node.shape), self.origins.get(node, "")]
            self.places[node] = (len(self.ops),)
            self.ops.append(
                Op(label or _label(node), "  ".join(filter(None, notes)), step, operands)
            )


def _label(node: Node) -> str:
    if node.op == "pow":
        return _POWERS.get(str(node.attrs[0]), "pow")
    return _SIGNS.get(node.op, node.op)
