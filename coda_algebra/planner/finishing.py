"""Let a loop's results become gradients where they lie, so that the backward need not copy them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import torch

from coda_algebra import ir
from coda_algebra.ir.steps import Finish, Loop, Step, viewed
from coda_algebra.planner.schedule import Schedule
from coda_algebra.rules.layout import zero_stays_zero

_REASONS = {
    True: "it scales a finished gradient in place by the loss's own gradient, and returns at once"
    " if that is 1; there is nothing more to fuse",
    False: "it scales a finished gradient in place; that is spared for a plain sum, and for a mean"
    " whose head makes no pass over its logits",
}


def finished_in_place(schedule: Schedule) -> Schedule:
    """Mark the steps that only scale a loop's result, and the totals that they would round."""
    forward, backward = schedule.forward, schedule.backward
    loop = next((x for x in forward.steps if isinstance(x, Loop)), None)
    if loop is None or backward is None:
        return schedule
    left = {*loop.stacked, *loop.summed}
    reads = [x for step in schedule.steps for x in step.inputs]
    uses = Counter(viewed(x, left) for x in (*reads, *schedule.results, *schedule.gradients))
    steps, split = list(backward.steps), []
    for i, step in enumerate(steps):
        if isinstance(step, Loop) or not (finish := _scaling(step)):
            continue
        value, dtype = finish.value, step.outputs[0].dtype
        rounds = value in loop.summed and dtype == torch.bfloat16
        if value in left and uses[value] == 1 and (rounds or dtype == value.dtype):
            steps[i] = replace(step, finish=finish, reason=_REASONS[finish.scale is not None])
            split += [value] * rounds
    parts = tuple(replace(x, split=tuple(split)) if x is loop else x for x in forward.steps)
    return replace(
        schedule,
        forward=replace(forward, steps=parts),
        backward=replace(backward, steps=tuple(steps)),
    )


def _scaling(step: Step) -> Finish | None:
    """What the step multiplies, if it multiplies a matrix by a number and does nothing else."""
    matrices = [x for x in step.inputs if ir.product(x.shape) != 1]
    if step.kind != "rows" or len(matrices) != 1 or len(step.outputs) != 1:
        return None
    (value,), (output,) = matrices, step.outputs
    columns = value.shape[1] if value.rank == 2 and value.shape[0] != 1 else None
    if not isinstance(columns, int) or columns % 8:
        return None
    wide = ir.cast(value, torch.float32)
    for node in (x for x in step.body if x.op == "mul" and x.inputs[0] is wide):
        scaled, scale = zero_stays_zero(node, wide), node.inputs[1]
        if scaled and output is ir.cast(scaled.result, output.dtype) and scale.shape == (1, 1):
            given = (x for x in step.inputs if ir.cast(x, torch.float32) is scale)
            return Finish(value, next(given, None))
    return None
