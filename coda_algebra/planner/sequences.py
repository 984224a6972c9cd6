"""Let the kernel that makes a tile also start its sums over each sequence."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from coda_algebra import ir
from coda_algebra.ir import Node, Sizes
from coda_algebra.ir.steps import Loop, Pass, Step, summed_by_sequence, unrolled, viewed
from coda_algebra.planner.schedule import Schedule

_SHORTEST = 32  # tokens; the partials of shorter sequences are nearly as large as the tile

Steps = list[Step | Loop]


def summed_early(schedule: Schedule) -> Schedule:
    """Where a kernel has its terms, a sum over each sequence becomes partials and a merge."""
    sizes, backward = schedule.region.example_sizes, schedule.backward
    forward = _in_pass(schedule.forward, sizes)
    return replace(schedule, forward=forward, backward=backward and _in_pass(backward, sizes))


def _in_pass(work: Pass, sizes: Sizes) -> Pass:
    steps: Steps = []
    spared: set[Node] = set()
    for step in work.steps:
        if isinstance(step, Loop) or step.kind != "torch":
            steps.append(step)
            continue
        merges: dict[ir.Shape, list[Node]] = {}
        for output in step.outputs:
            if (found := _maker(output, steps, sizes)) is not None:
                (i, maker, terms), total = found, output.inputs[0]
                steps[i] = replace(maker, outputs=tuple(dict.fromkeys((*maker.outputs, total))))
                merges.setdefault(total.shape[:1], []).append(output)
                spared.add(terms)
        steps += [
            Step("merge", tuple(dict.fromkeys(x.inputs[0] for x in outputs)), tuple(outputs))
            for outputs in merges.values()
        ]
        merged = [x for outputs in merges.values() for x in outputs]
        steps += _without(step, merged)
    return replace(work, steps=tuple(_without_unread(steps, spared, work.outputs)))


def _maker(output: Node, steps: Steps, sizes: Sizes) -> tuple[int, Step, Node] | None:
    """For a sum over long sequences: where the kernel is that stores its terms, it, and those."""
    total = output.inputs[0] if output.op == "cast" else output
    terms = summed_by_sequence(total) if total is not output else None
    if terms is None or ir.size_value(total.inputs[0].shape[1], sizes) < _SHORTEST:
        return None
    for i, step in reversed([*enumerate(steps)]):
        if any(terms in x.outputs for x in unrolled([step])):
            if isinstance(step, Loop) or step.kind not in ("gemm", "rows"):
                return None
            return None if step.guards or step.patches else (i, step, terms)
    return None


def _without(step: Step, outputs: Collection[Node]) -> list[Step]:
    """The step without some outputs and what only they read, unless that leaves nothing."""
    left = tuple(x for x in step.outputs if x not in outputs)
    if len(left) == len(step.outputs):
        return [step]
    given = {*step.inputs, *outputs}
    inputs = tuple(x for x in ir.topological(left, stop=given) if x in given)
    return [replace(step, inputs=inputs, outputs=left)] if left else []


def _without_unread(steps: Steps, spared: set[Node], results: Sequence[Node]) -> Steps:
    stored = {x for step in unrolled(steps) for x in step.outputs}
    reads = [*results, *(x for step in unrolled(steps) for x in (*step.inputs, *step.rounded))]
    unread = spared - {viewed(x, stored) for x in reads}
    return [
        replace(x, outputs=tuple(y for y in x.outputs if y not in unread))
        if isinstance(x, Step)
        else x
        for x in steps
    ]
