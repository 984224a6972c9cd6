"""A region's forward and backward as one program, with a head's backward as early as it can be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.planner import backward, estimates, heads
from coda_algebra.planner.derivation import Derivation, Note
from coda_algebra.planner.differentiation import Request, differentiate, frontier, varying
from coda_algebra.planner.region import Region
from coda_algebra.planner.schedule import History
from coda_algebra.rules.reals import without_casts


@dataclass(frozen=True)
class Joint:
    """The program's outputs are the results, then the early gradients, then the inputs' ones."""

    program: Derivation
    count: int  # of the results
    early: int  # how many gradients the forward computes
    cotangents: Mapping[int, Node]  # by the position of their result, in its dtype
    receivers: tuple[int, ...]  # the positions of the inputs that get a gradient
    history: History
    lacks: tuple[str, ...] = ()  # what its head would need for an estimated shift

    @property
    def results(self) -> tuple[Node, ...]:
        return self.program.outputs[: self.count]

    @property
    def early_gradients(self) -> tuple[Node, ...]:
        return self.program.outputs[self.count : self.count + self.early]

    @property
    def gradients(self) -> tuple[Node, ...]:
        return self.program.outputs[self.count + self.early :]

    @property
    def heads(self) -> list[Node]:
        return heads.find_heads(self.results, [self.results[i] for i in self.cotangents])


def with_backward(region: Region, program: Derivation) -> Joint:
    """Differentiate, with an estimated shift if that spares a head the pass over its logits."""
    cotangents = cotangents_of(region, program)
    found = heads.find_heads(program.outputs, [program.outputs[i] for i in cotangents])
    lacks = estimates.lacks(program, found)
    if not lacks and (estimated := estimates.with_estimate(program, found[0])):
        joint = _differentiated(region, estimated, cotangents)
        if joint.early and (shorter := estimates.without_gradient_pass(joint.program)):
            history = joint.history._replace(joint=shorter.stages)
            return replace(joint, program=shorter, history=history)
    joint = _differentiated(region, program, cotangents)
    if not joint.early:
        lacks.append("a loss that is a sum or a mean over the tokens")
    return replace(joint, lacks=tuple(lacks))


def cotangents_of(region: Region, program: Derivation) -> dict[int, Node]:
    """An input of the backward for each output that has a gradient to pass on."""
    graph, active = region.graph, varying(program.nodes, _trained(region))
    prefix = "grad"
    while any(node.attrs[0].startswith(prefix) for node in graph.inputs):
        prefix += "_"
    return {
        i: ir.input(f"{prefix}{i}", graph.outputs[i].shape, graph.outputs[i].dtype)
        for i in region.differentiable
        if program.outputs[i] in active
    }


def _trained(region: Region) -> tuple[Node, ...]:
    return tuple(without_casts([region.graph.inputs[i] for i in region.trained]).values())


def _differentiated(region: Region, forward: Derivation, cotangents: Mapping[int, Node]) -> Joint:
    count, request = len(forward.outputs), _request(region, forward, cotangents)
    program, early, reached = differentiate(replace(forward, stages=()), request)
    program = backward.tidy(program, count, early)
    receivers = tuple(region.trained[i] for i in reached)
    history = History(forward.stages, request, program.stages)
    return Joint(program, count, early, cotangents, receivers, history)


def _request(region: Region, program: Derivation, cotangents: Mapping[int, Node]) -> Request:
    """Under a scalar loss, a head's backward moves into the forward, where its result is."""
    real = without_casts(list(cotangents.values()))
    seeds: list[Node | None] = [None] * len(program.outputs)
    for i, node in cotangents.items():
        name = region.graph.names.get(region.graph.outputs[i], f"out{i}")
        program.notes[real[node]] = Note(name=f"grad_{name}", dtype=node.dtype)
        seeds[i] = real[node]
    request = Request(tuple(seeds), _trained(region))

    seeded = [program.outputs[i] for i in cotangents]
    found = heads.find_heads(program.outputs, seeded)
    pivot = heads.find_pivot(found, seeded) if found else None
    # Past the first sum, a mean's divisor would be in the stored gradient, and underflow float16.
    half = torch.float16 in region.dtypes
    if pivot is None or (half and pivot.op != "sum"):
        return request
    # Without an estimate, the divisor would be rounded into each label's element, which is near -1.
    if estimates.guards(program) and not half:
        pivot = heads.as_mean(pivot, seeded)
    return replace(request, pivot=pivot, frontier=frontier(pivot, found, request.wrt))
