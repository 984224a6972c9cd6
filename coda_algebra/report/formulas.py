"""A step as formulas in the user's names, and the epilogue primitives that it is made of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Step, running_max, unrolled, viewed
from coda_algebra.planner.region import Schedule
from coda_algebra.rules.matching import is_row_vector

_UNSHOWN = ("reshape", "expand", "detach")


def stored_names(schedule: Schedule) -> dict[Node, str]:
    """A distinct name for every value that a schedule keeps in memory."""
    passes = [p for p in (schedule.forward, schedule.backward) if p]
    given = [x for p in passes for x in p.inputs if not x.inputs]
    made = [x for p in passes for step in unrolled(p.steps) for x in step.outputs]
    return ir.name_nodes([*given, *made], schedule.names)


def _is_unshown(node: Node) -> bool:
    if node.op == "cast":
        return node.dtype.is_floating_point and node.inputs[0].dtype.is_floating_point
    if node.op == "permute":  # of an input's heads and tokens, into rows
        return node.rank > 2 and viewed(node).op == "input"
    return node.op in _UNSHOWN


def formulas(step: Step, stored: Mapping[Node, str], names: Mapping[Node, str]) -> list[str]:
    """One line for each output, and for each value that is used twice.

    Roundings and broadcasts are left out, and so are reshapes until an op depends on one:
    `groups(x, 64)` is `x` with its columns in groups of 64.
    """
    sources = {viewed(x, stored) for x in step.inputs}
    shown: dict[Node, Node] = {}
    labels: dict[Node, str] = {}
    for node in ir.topological(step.outputs, stop=sources):
        if node in sources:
            shown[node] = Node("input", (), (stored.get(node, "?"),), node.shape, node.dtype)
        elif _is_unshown(node):
            shown[node] = shown[node.inputs[0]]
        else:
            operands = tuple(shown[x] for x in node.inputs)
            if not ir.is_elementwise(node.op):
                operands = tuple(map(_regrouped, operands, node.inputs))
            shown[node] = Node(node.op, operands, node.attrs, node.shape, node.dtype)
        if node in names and node not in sources:
            labels.setdefault(shown[node], names[node])
    results: dict[Node, list[Node]] = {}
    for output in step.outputs:
        results.setdefault(shown[output], []).append(output)
    order = ir.topological(results)
    uses = Counter(x for node in order for x in node.inputs)
    table: dict[Node, str] = {}
    taken, lines = set(stored.values()), []
    for node in order:
        text = ir.formula(node, table)
        if node in results:
            notes = "  (partials)" * (results[node][0] in step.partials)
            lines.append(" = ".join([*(stored.get(x, "?") for x in results[node]), text]) + notes)
            table[node] = stored.get(results[node][0], "?")
        elif uses[node] > 1 and node.inputs and node.op not in ("permute", "slice"):
            fresh = (f"u{i}" for i in range(len(order)))
            table[node] = next(x for x in (labels.get(node), *fresh) if x and x not in taken)
            taken.add(table[node])
            lines.append(f"{table[node]} = {text}")
    return lines


def _regrouped(shown: Node, node: Node) -> Node:
    if shown.rank == node.rank:
        return shown
    if shown.op == "input" and node.rank == 2:
        return Node("input", (), shown.attrs, node.shape, node.dtype)
    if node.rank > 2:
        size = ir.const(ir.product(node.shape[2:]))
        return ir.opaque("groups", [shown, size], node.shape, node.dtype, node.rank)
    return ir.opaque("flat", [shown], node.shape, node.dtype)


def operations(step: Step) -> list[str]:
    """The distinct ops that a step computes, in order."""
    ops = [node.op for node in step.body if node.inputs and not _is_unshown(node)]
    return list(dict.fromkeys(ops or [node.op for node in step.outputs]))


def primitives(step: Step) -> list[str]:
    """Which of the five kinds of epilogue primitive a kernel uses."""
    body = [node for node in step.body if node.inputs and not _is_unshown(node)]
    loaded = {x for node in step.body if node.op != "matmul" for x in node.inputs} & {*step.inputs}
    moved = [*loaded, *(x for x in step.outputs if x not in step.partials)]
    vectors = [x for x in moved if is_row_vector(x) or x.shape[:1] in ((), (1,))]
    running = {x for node in step.outputs if (top := running_max(node)) for x in (node, top)}
    reductions = [node for node in body if node.op in ("sum", "max")]
    used = {
        "maps": any(node.op != "matmul" and node not in reductions for node in body),
        "vectors": bool(vectors),
        "tiles": len(moved) > len(vectors),
        "tile reductions": not running.issuperset(reductions),
        "running state": bool(running),
    }
    return [name for name, flag in used.items() if flag]
