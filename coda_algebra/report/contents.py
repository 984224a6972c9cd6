"""What a schedule holds, both passes together: its steps, products and stored values."""

from __future__ import annotations

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Step, unrolled
from coda_algebra.planner import Schedule
from coda_algebra.rules.matching import is_row_vector


def steps_of(schedule: Schedule) -> list[Step]:
    """The forward's steps, and then the backward's."""
    backward = schedule.backward.steps if schedule.backward else ()
    return list(unrolled([*schedule.forward.steps, *backward]))


def products(schedule: Schedule) -> list[Node]:
    return [node for step in steps_of(schedule) for node in step.body if node.op == "matmul"]


def stored_names(schedule: Schedule) -> dict[Node, str]:
    """A distinct name for every value that a schedule keeps in memory."""
    given = [*schedule.forward.inputs, *(schedule.backward.inputs if schedule.backward else ())]
    made = [x for step in steps_of(schedule) for x in step.outputs]
    return ir.name_nodes([*(x for x in given if not x.inputs), *made], schedule.names)


def is_vector(node: Node) -> bool:
    """Whether the node has one value for each row, or one for each column, or only one."""
    return is_row_vector(node) or node.shape[:1] in ((), (1,))
