"""From a region to its schedule."""

from __future__ import annotations

import functools

from coda_algebra import ir
from coda_algebra.planner.region import Region, Schedule
from coda_algebra.planner.steps import Pass, Step


@functools.lru_cache(maxsize=256)
def plan_region(region: Region) -> Schedule:
    """Return the schedule of a region."""
    graph = region.graph
    wanted = [i for i, flag in enumerate(region.requires_grad) if flag]
    wrt = [graph.inputs[i] for i in wanted]
    seeds = [ir.input(f"d{i}", y.shape, y.dtype) for i, y in enumerate(graph.outputs)]
    seeded = [i for i, y in enumerate(graph.outputs) if any(ir.gradients([y], [seeds[i]], wrt))]
    grads = ir.gradients(graph.outputs, seeds, wrt)
    found = {i: g for i, g in zip(wanted, grads, strict=True) if g is not None}

    def whole(inputs: tuple[ir.Node, ...], outputs: tuple[ir.Node, ...]) -> Pass:
        made = tuple(dict.fromkeys(y for y in outputs if y not in inputs))
        return Pass(inputs, (Step("torch", inputs, made, "not planned"),), outputs)

    saved = graph.inputs if found else ()
    backward = whole((*saved, *(seeds[i] for i in seeded)), (*found.values(),)) if found else None
    forward = whole(graph.inputs, graph.outputs + saved)
    return Schedule(region, forward, backward, saved, graph.names, tuple(seeded), tuple(found))
