"""A plan as data: one entry for each step, ready for JSON."""

from __future__ import annotations

from typing import Any, NamedTuple

from coda_algebra import ir, lower
from coda_algebra.ir.steps import Loop, Step, running_max
from coda_algebra.planner import Schedule, Unfused, costs
from coda_algebra.planner.costs import Cost
from coda_algebra.report.formulas import formulas, is_shown
from coda_algebra.rules.matching import is_vector

Part = Schedule | Unfused
Entry = dict[str, Any]


class Entries(NamedTuple):
    forward: list[Entry]
    backward: list[Entry]


def entries(part: Part) -> Entries:
    if isinstance(part, Unfused):
        # An op's backward reads what its forward read and wrote, and has two products for each.
        return Entries([_outside(part, 1)], [_outside(part, 2)] if part.has_backward else [])
    lines = formulas(part)
    forward, backward = (
        [_entry(step, loop, part, lines[step]) for step, loop in costs.steps_with_loops(work)]
        for work in (part.forward, part.backward)
    )
    return Entries(forward, backward)


def _figures(fused: Cost, unfused: Cost) -> Entry:
    return {
        "bytes": fused.bytes,
        "flops": fused.flops,
        "seconds": fused.seconds,
        "unfused_bytes": unfused.bytes,
        "unfused_seconds": unfused.seconds,
    }


def _outside(op: Unfused, times: int) -> Entry:
    cost = costs.kernel(op.bytes * times, op.flops * times)
    what = {"kind": "torch", "ops": [op.name], "reason": op.reason, "origin": op.origin}
    return what | _figures(cost, cost)


def _entry(step: Step, loop: Loop | None, schedule: Schedule, lines: list[str]) -> Entry:
    sizes = schedule.region.example_sizes
    origins = (schedule.origins.get(node) for node in (*step.outputs, *reversed(step.body)))
    cost = costs.step_cost(step, sizes, loop)
    entry: Entry = {
        "kind": step.kind,
        "ops": _operations(step),
        "outputs": [schedule.names[node] for node in step.outputs],
        "formulas": lines,
        "primitives": _primitives(step) if step.kind != "torch" else [],
        "rules": list(step.rules),
        "origin": next(filter(None, origins), ""),
        **_figures(cost, cost if step.kind == "merge" else costs.unfused_cost(step, sizes)),
    }
    if step.kind == "gemm":
        shapes = [(*x.shape, x.inputs[0].shape[1]) for x in step.body if x.op == "matmul"]
        entry["products"] = [[ir.size_value(size, sizes) for size in shape] for shape in shapes]
    if step.reason:
        entry["reason"] = step.reason
    if loop:
        entry["loop_rows"] = loop.rows
    if step.kind != "torch" and (refusal := lower.refusal(step, loop is not None)):
        entry["divided_on_gpu" if refusal.is_fused else "unfused_on_gpu"] = refusal.reason
    return entry


def _operations(step: Step) -> list[str]:
    """The distinct ops that a step computes, in order."""
    ops = [node.op for node in step.body if node.inputs and is_shown(node)]
    return list(dict.fromkeys(ops or [node.op for node in step.outputs]))


def _primitives(step: Step) -> list[str]:
    """Which of the five kinds of epilogue primitive a kernel uses."""
    epilogue = [node for node in step.body if node.op != "matmul"]
    computed = [node for node in epilogue if node.inputs and is_shown(node)]
    loaded = {x for node in epilogue for x in node.inputs if x in step.inputs}
    moved = [*loaded, *(x for x in step.outputs if x not in step.partials)]
    reductions = [node for node in computed if node.op in ("sum", "max")]
    running = {x for node in step.outputs if (top := running_max(node)) for x in (node, top)}
    used = {
        "maps": len(computed) > len(reductions),
        "vectors": any(map(is_vector, moved)),
        "tiles": not all(map(is_vector, moved)),
        "tile reductions": not running.issuperset(reductions),
        "running state": bool(running),
    }
    return [name for name, flag in used.items() if flag]
