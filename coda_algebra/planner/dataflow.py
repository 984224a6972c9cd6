"""Whether a pass can run as written: every step finds what it reads, in a form that it can read."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import (
    Loop,
    Pass,
    Step,
    guarded,
    is_row_statistic,
    is_sum_of_rows,
    running_max,
    unrolled,
    viewed,
)
from coda_algebra.planner.loops import as_loop, vanish
from coda_algebra.planner.schedule import Schedule


def faults(schedule: Schedule) -> Iterator[str]:
    """Yield what is wrong with the way in which a schedule's steps fit together."""
    graph, forward, saved = schedule.region.graph, schedule.forward, schedule.saved
    if forward.inputs != graph.inputs or forward.outputs != schedule.results + saved:
        yield "the forward does not take the region's inputs, or does not give what is saved"
    partials = {x for step in unrolled(forward.steps) for x in step.partials}
    yield from (f"forward: {fault}" for fault in _in_pass(forward, set(), schedule.results))
    if (backward := schedule.backward) is not None:
        if backward.inputs[: len(saved)] != saved:
            yield "the backward does not take what the forward saves"
        found = _in_pass(backward, partials.intersection(saved), backward.outputs)
        yield from (f"backward: {fault}" for fault in found)


def _in_pass(pass_: Pass, partials: set[Node], results: Collection[Node]) -> Iterator[str]:
    stored, number = set(pass_.inputs), 0
    for position, part in enumerate(pass_.steps):
        before = set(stored)
        for step in unrolled([part]):
            number += 1
            yield from (f"step {number} {fault}" for fault in _in_step(step, stored, partials))
            stored.update(step.outputs)
            partials.update(step.partials)
        if isinstance(part, Loop):
            later = [x for step in unrolled(pass_.steps[position + 1 :]) for x in step.inputs]
            yield from _in_loop(part, before, {viewed(x, stored) for x in (*later, *pass_.outputs)})
            stored = before | {*part.stacked, *part.summed}
    for node in pass_.outputs:
        base = viewed(node, stored)
        if base not in stored or (node in results and base in partials):
            yield f"no step finishes the result {node}"


def _in_step(step: Step, stored: Collection[Node], partials: Collection[Node]) -> Iterator[str]:
    for node in step.inputs:
        base = viewed(node, stored)
        if base not in stored:
            yield f"reads {node}, which nothing has stored"
        elif base in partials:
            unmerged = is_sum_of_rows(base) and step.kind != "merge"
            if base is not node or step.kind == "torch" or unmerged:
                yield f"reads the partials of {base} as if they were merged"
            if (top := running_max(base)) and not (top in step.inputs and top in partials):
                yield f"merges {base} without the maxima of its tiles"
    body = step.body
    if any(node.op == "input" for node in body) or not set(step.outputs) <= set(body):
        yield "needs a value that it does not read, or stores one that it does not compute"
    if any(top and top not in step.partials for top in map(running_max, step.partials)):
        yield "stores sums of exponentials without their maxima"
    if step.kind == "torch":
        return
    products = [node for node in body if node.op == "matmul"]
    if bool(products) != (step.kind == "gemm"):
        yield "is not of the kind that it says"
    if any(x in body for node in products for x in node.inputs):
        yield "multiplies matrices that are not in memory"
    if any(node.op in ("permute", "gather") for node in body):
        yield "moves elements between tiles"
    pairs = {x: running_max(x) for x in step.partials}
    waiting = {x for x in body if is_sum_of_rows(x, step.inputs)}
    waiting |= {x for x in body if products and is_row_statistic(x)}
    for output in step.outputs:
        operands = guarded(output) if output in step.guards else output.inputs
        needed = set(ir.topological(operands or (), stop=[*step.inputs, *step.guards])) & waiting
        if needed - {pairs.get(output)}:
            yield "uses a reduction before all of its tiles are done"


def _in_loop(loop: Loop, before: Collection[Node], later: Collection[Node]) -> Iterator[str]:
    expected = None
    if loop.sliced:
        expected = as_loop(loop.steps, loop.sliced[0].shape[0], loop.rows, later)
    if expected is None or _edges(expected) != _edges(loop):
        yield "a loop's chunks do not add up to its steps"
    elif loop.live and not (viewed(loop.live, before) in before and vanish(loop, loop.live)):
        yield "a loop skips rows that add to its results"


def _edges(loop: Loop) -> tuple[set[Node], ...]:
    return set(loop.sliced), set(loop.stacked), set(loop.summed)
