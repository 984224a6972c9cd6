"""The schedule of a region that is left to PyTorch as it is."""

from __future__ import annotations

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Pass, Step
from coda_algebra.planner.derivation import over_the_reals
from coda_algebra.planner.joint import cotangents_of
from coda_algebra.planner.names import named
from coda_algebra.planner.region import Region
from coda_algebra.planner.schedule import Schedule


def unfused(region: Region, reason: str) -> Schedule:
    """One PyTorch step each way. The backward recomputes what it needs from the inputs."""

    def whole(inputs: tuple[Node, ...], outputs: tuple[Node, ...]) -> Pass:
        made = tuple(dict.fromkeys(node for node in outputs if node not in inputs))
        return Pass(inputs, (Step("torch", inputs, made, reason),) if made else (), outputs)

    graph = region.graph
    cotangents = cotangents_of(region, over_the_reals(graph))
    seeds = [cotangents.get(i) for i in range(len(graph.outputs))]
    found = ir.gradients(graph.outputs, seeds, [graph.inputs[i] for i in region.trained])
    gradients = {i: x for i, x in zip(region.trained, found, strict=True) if x is not None}
    saved, seeded = (graph.inputs, tuple(cotangents)) if gradients else ((), ())
    forward, backward = whole(graph.inputs, graph.outputs + saved), None
    if gradients:
        backward = whole((*saved, *cotangents.values()), tuple(gradients.values()))
    labels = graph.names, graph.origins
    return named(Schedule(region, forward, backward, saved, *labels, seeded, tuple(gradients)))
