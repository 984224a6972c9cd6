"""A schedule's steps as formulas in the user's names."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from fractions import Fraction

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Step, viewed
from coda_algebra.planner import Schedule
from coda_algebra.rules.matching import is_row_vector

_LONG_DECIMAL = re.compile(r"\d+\.\d{7,}(e-?\d+)?")


def is_shown(node: Node) -> bool:
    """Whether a formula has the op. Roundings, broadcasts and reshapes are left out."""
    if node.op == "cast":
        return not (node.dtype.is_floating_point and node.inputs[0].dtype.is_floating_point)
    if node.op == "permute":  # of an input's heads and tokens, into rows
        return node.rank <= 2 or viewed(node).op != "input"
    return node.op not in ("reshape", "expand", "detach")


def formulas(schedule: Schedule) -> dict[Step, list[str]]:
    """For each step, a line for each output, and for each value that the schedule uses twice."""
    writer = _Writer(schedule)
    return {step: list(writer.lines(step)) for step in schedule.steps}


class _Writer:
    def __init__(self, schedule: Schedule) -> None:
        self.labels = schedule.names
        self.stored = {node: schedule.names[node] for node in schedule.stored}
        self.shown = {step: _shown(step, self.stored) for step in schedule.steps}
        results = [shown[x] for step, shown in self.shown.items() for x in step.outputs]
        self.uses = _uses(results)
        self.temporaries: dict[str, str] = {}  # by formula, so that all steps agree on a name

    def lines(self, step: Step) -> Iterator[str]:
        shown = self.shown[step]
        labels = {shown[x]: self.labels[x] for x in reversed(shown) if x in self.labels}
        outputs: dict[Node, list[Node]] = {}
        for output in step.outputs:
            outputs.setdefault(shown[output], []).append(output)
        defined: dict[Node, str] = {}
        for node in ir.topological(outputs):
            if node in outputs:
                names = [self.stored[x] for x in outputs[node]]
                note = "  (partials)" if outputs[node][0] in step.partials else ""
                yield " = ".join([*names, _formula(node, defined)]) + note
                defined[node] = names[0]
            elif self.uses[node] > 1 and not _is_slight(node):
                formula = _formula(node, defined)
                defined[node] = self._temporary(node, formula, labels.get(node))
                yield f"{defined[node]} = {formula}"

    def _temporary(self, node: Node, formula: str, label: str | None) -> str:
        """The user's name if it is free; or r0, r1, ... for a value per row; or u0, u1, ..."""
        if formula not in self.temporaries:
            taken = {*self.stored.values(), *self.temporaries.values()}
            stem = "r" if is_row_vector(node) else "u"
            numbered = (f"{stem}{i}" for i in itertools.count())
            choices = itertools.chain([label] if label else [], numbered)
            self.temporaries[formula] = next(name for name in choices if name not in taken)
        return self.temporaries[formula]


def _formula(node: Node, names: Mapping[Node, str]) -> str:
    return _LONG_DECIMAL.sub(lambda number: f"{float(number[0]):.6g}", ir.formula(node, names))


def _shown(step: Step, names: Mapping[Node, str]) -> dict[Node, Node]:
    """For each node of a step, a node that prints as the reader should see it."""
    sources = {viewed(x, names) for x in step.inputs}
    shown: dict[Node, Node] = {}
    for node in ir.topological(step.outputs, stop=sources):
        if node in sources:
            shown[node] = Node("input", (), (names.get(node, "?"),), node.shape, node.dtype)
        elif not is_shown(node):
            shown[node] = shown[node.inputs[0]]
        else:
            operands = tuple(shown[x] for x in node.inputs)
            if not ir.is_elementwise(node.op):
                operands = tuple(map(_regrouped, operands, node.inputs))
            shown[node] = _as_written(Node(node.op, operands, node.attrs, node.shape, node.dtype))
    return shown


def _regrouped(shown: Node, node: Node) -> Node:
    """Bring back a reshape that an op depends on: `groups(x, 64)` has columns in groups of 64."""
    if shown.rank == node.rank:
        return shown
    if shown.op == "input" and node.rank == 2:
        return Node("input", (), shown.attrs, node.shape, node.dtype)
    if node.rank > 2:
        return ir.opaque("groups", [shown, *map(ir.const, node.shape[2:])], node.shape, node.dtype)
    return ir.opaque("flat", [shown], node.shape, node.dtype)


def _as_written(node: Node) -> Node:
    """`x / 768` for `x * (1/768)`, `1 - x` for `-x + 1`, and `x - a * b` for `x + -a * b`."""

    def made(op: str, *operands: Node) -> Node:
        return Node(op, operands, (), node.shape, node.dtype)

    if node.op not in ("add", "mul"):
        return node
    left, right = node.inputs
    if node.op == "mul" and right.op == "const":
        factor = right.attrs[0]
        if isinstance(factor, Fraction) and factor.numerator == 1 and factor.denominator > 2:
            divisor = ir.const(factor.denominator)
            return made("mul", left, Node("pow", (divisor,), (Fraction(-1),), (), node.dtype))
    if node.op == "add" and left.op == "neg" and right.op != "neg":
        return made("add", right, left)
    if node.op == "add" and right.op == "mul" and right.inputs[0].op == "neg":
        negated, other = right.inputs
        return made("add", left, made("neg", made("mul", negated.inputs[0], other)))
    return node


def _uses(results: list[Node]) -> Counter[Node]:
    """How often each node would be written out, if all but the slight ones had names."""
    uses: Counter[Node] = Counter()
    for node in reversed(ir.topological(results)):
        for operand in node.inputs:
            uses[operand] += max(uses[node], 1) if _is_slight(node) else 1
    return uses


def _is_slight(node: Node) -> bool:
    """Whether writing the node out is about as short as naming it."""
    is_reciprocal = node.op == "pow" and node.attrs[0] == -1
    return not node.inputs or node.op in ("permute", "slice", "neg", "cast") or is_reciprocal
