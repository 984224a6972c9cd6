"""Let a loop's results become gradients where they lie, so that the backward need not copy them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Finish, Loop, Step, viewed
from coda_algebra.planner.schedule import Schedule
from coda_algebra.rules.layout import zero_stays_zero

_REASON = (
    "it scales a finished gradient in place by the loss's own gradient, and returns at once if"
    " that is 1; there is nothing more to fuse"
)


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
            steps[i] = replace(step, finish=finish, reason=_REASON)
            split += [value] * rounds
    parts = tuple(replace(x, split=tuple(split)) if x is loop else x for x in forward.steps)
    return replace(
        schedule,
        forward=replace(forward, steps=parts),
        backward=replace(backward, steps=tuple(steps)),
    )


def _scaling(step: Step) -> Finish | None:
    """The step's two inputs, if it multiplies a matrix by a number and does nothing else."""
    if step.kind != "rows" or len(step.inputs) != 2 or len(step.outputs) != 1:
        return None
    value, scale = sorted(step.inputs, key=lambda x: x.shape == (1, 1))
    columns = value.shape[-1] if value.rank == 2 else None
    if scale.shape != (1, 1) or value.shape[0] == 1 or not isinstance(columns, int) or columns % 8:
        return None

    def wide(x: Node) -> Node:
        return ir.cast(x, torch.float32)

    scaled = zero_stays_zero(wide(value) * wide(scale), wide(value))
    (output,) = step.outputs
    same = scaled is not None and output is ir.cast(scaled.result, output.dtype)
    return Finish(value, scale) if same else None
