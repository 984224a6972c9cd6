"""Products of a fixed size share a launch, where each alone would leave much of the GPU idle."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace

from coda_algebra.ir.steps import Loop, Pass, Step, is_over_rows, unrolled, viewed
from coda_algebra.lower import tiling
from coda_algebra.lower.device.operands import BAND, bands
from coda_algebra.lower.flat import Refused, tall
from coda_algebra.lower.segments import Body, Stored, analyse
from coda_algebra.lower.unfused import bare_product

_WORTH_IT = 0.97  # of their time apart. Some operands or results are kept for longer.
_NEIGHBOURS = 4  # products in a row are considered together: about those of one layer

Parts = tuple[Step, ...]


@dataclass(frozen=True)
class Joint(Step):
    """Several products as one launch. Each has a fixed height of its own."""

    parts: Parts = ()


def stacked(joint: Joint, stored: Stored) -> Body:
    """One kernel for all, whose rows go a whole number of times into each part's bands."""
    bodies = [analyse(part, stored, None, {}) for part in joint.parts]
    for group in (group for body in bodies for group in body.groups):
        by_row = any(node.op == "load" and tall(node) for node in group.nodes)
        if by_row or any(sink.target.how != "tile" for sink in group.sinks):
            raise Refused("its epilogue needs to know each row")
    common = math.gcd(*(bands(body.rows) for body in bodies))
    groups = [replace(x, stack=bands(body.rows) // common) for body in bodies for x in body.groups]
    origins = {node: x for body in bodies for node, x in body.origins.items()}
    return replace(bodies[0], rows=common * BAND, groups=groups, origins=origins)


def joined(work: Pass) -> Pass:
    """Return the pass as it is launched.

    A product that no step reads can wait, and one of the pass's inputs alone can come early.
    """
    made = {x for step in unrolled(work.steps) for x in step.outputs}
    read = {viewed(x, made) for step in unrolled(work.steps) for x in step.inputs}
    fixed = [x for x in work.steps if isinstance(x, Step) and _has_fixed_rows(x)]
    late = [x for x in fixed if read.isdisjoint(x.outputs)]
    early = [x for x in fixed if made.isdisjoint(viewed(y, made) for y in x.inputs)]
    places: dict[Step | Loop, Step | None] = {}
    for steps, end in (late, -1), ([x for x in early if x not in late], 0):
        near = (steps[i : i + _NEIGHBOURS] for i in range(0, len(steps), _NEIGHBOURS))
        for parts in (parts for some in near for parts in _grouped(some) if len(parts) > 1):
            places |= dict.fromkeys(parts)
            places[parts[end]] = _joint(parts)
    launched = filter(None, (places.get(x, x) for x in work.steps))
    return replace(work, steps=tuple(launched))


def _has_fixed_rows(step: Step) -> bool:
    """Whether it is a weight's gradient, or a single row times a weight."""
    products = [node for node in step.body if node.op == "matmul"]
    fixed = all(x.rank == 2 and isinstance(x.shape[0], int) and x.shape[0] for x in step.outputs)
    small = all(is_over_rows(x) or x.shape[0] == 1 for x in products)
    return step.kind == "gemm" and fixed and small


def _grouped(steps: list[Step]) -> list[Parts]:
    """Join the two groups that save the most, for as long as that pays."""
    groups: list[Parts] = [(step,) for step in steps if _time((step,)) < math.inf]

    def union(pair: tuple[Parts, Parts]) -> Parts:
        return tuple(sorted(pair[0] + pair[1], key=steps.index))

    def gain(pair: tuple[Parts, Parts]) -> float:
        return _WORTH_IT * sum(map(_time, pair)) - _time(union(pair))

    while len(groups) > 1 and gain(best := max(itertools.combinations(groups, 2), key=gain)) > 0:
        groups = [*(x for x in groups if x not in best), union(best)]
    return groups


def _joint(parts: Parts) -> Joint:
    inputs = tuple(dict.fromkeys(x for step in parts for x in step.inputs))
    rules = tuple(dict.fromkeys(x for step in parts for x in step.rules))
    outputs = tuple(x for step in parts for x in step.outputs)
    return Joint("gemm", inputs, outputs, rules=rules, parts=parts)


@functools.lru_cache(maxsize=1024)
def _time(parts: Parts) -> float:
    step = _joint(parts)
    try:
        body = stacked(step, dict.fromkeys(map(viewed, step.inputs)))
        ours = tiling.generated_time(body, tiling.ranked(body)[0])
    except Refused:
        return math.inf
    return min(ours, tiling.cublas_time(body)) if bare_product(step) else ours
