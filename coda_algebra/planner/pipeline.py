"""From a region to its schedule."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Pass, Step
from coda_algebra.planner import backward, choices, dataflow, estimates, forward, heads
from coda_algebra.planner.costs import elements
from coda_algebra.planner.derivation import Derivation, Note, over_the_reals
from coda_algebra.planner.options import Options
from coda_algebra.planner.region import History, IndexCheck, Region, Schedule
from coda_algebra.planner.scheduling import Signature, schedule
from coda_algebra.planner.token_axes import in_row_form
from coda_algebra.rules import RULES, declared_rules
from coda_algebra.rules.reals import without_casts
from coda_algebra.rules.row_shift import SHIFTED_SQUARES

_ROUNDINGS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
"""The dtypes whose casts only round. A cast to a narrower float quantises, and must stay."""


def plan_region(region: Region, options: Options | None = None) -> Schedule:
    """Return the schedule of a region. Equal regions get the same object."""
    return _planned(region, options or Options(declared=declared_rules()))


@functools.lru_cache(maxsize=256)
def _planned(region: Region, options: Options) -> Schedule:
    odd = {x for x in _dtypes(region) if x.is_floating_point or x.is_complex} - _ROUNDINGS
    if odd:
        return unfused(
            region, f"it computes in {min(map(ir.dtype_name, odd))}, which no kernel does"
        )
    try:
        return fused(region, options)
    except Exception as error:  # a fault of the planner must not stop training
        reason = f"the planner failed on this region ({type(error).__name__}: {error})"
        warnings.warn(f"coda_algebra: {reason}, so it runs unfused", stacklevel=2)
        return unfused(region, reason)


def fused(region: Region, options: Options) -> Schedule:
    """The best schedule found. Unlike `plan_region`, it raises if the planner is at fault."""
    half = torch.float16 in _dtypes(region)
    excluded = options.excluded | {rule for rule in RULES if rule.needs_range and half}
    program = in_row_form(replace(over_the_reals(region.graph), excluded=excluded))

    def using(sites: list[choices.Site]) -> Schedule:
        start = in_row_form(choices.applied(program, sites)) if sites else program
        return _scheduled(region, start, options)

    best = choices.cheapest(choices.sites(program, options.declared), using)
    if fault := next(dataflow.faults(best), None):
        raise RuntimeError(fault)
    return best


def _scheduled(region: Region, program: Derivation, options: Options) -> Schedule:
    """Rewrite the forward, derive the backward, and assign the ops of both to steps."""
    graph = region.graph
    program, picked = forward.picks(forward.reparameterize(program))
    cotangents = _cotangents(region, program)
    joint, early, reached, history = _differentiated(region, program, cotangents)

    joint, looped = _looped(joint, region, list(cotangents), bool(early), options)
    receivers = tuple(_wanted(region)[i] for i in reached)
    signature = Signature(
        _by_real_value(graph.inputs),
        _by_real_value(list(cotangents.values())),
        [node.dtype for node in graph.outputs],
        early,
        [graph.inputs[i].dtype for i in receivers],
        _working_dtype(region, program),
    )
    passes = schedule(joint, signature, looped, region.example_sizes, options)
    seeded, checks = tuple(cotangents) if receivers else (), tuple(IndexCheck(*x) for x in picked)
    return Schedule(region, *passes, seeded, receivers, checks, options, history)


class _Joint(NamedTuple):
    """A forward with its gradients, as `backward.differentiate` gives it, and how it came to be."""

    program: Derivation
    early: int
    reached: list[int]
    history: History


def _differentiated(region: Region, program: Derivation, cotangents: Mapping[int, Node]) -> _Joint:
    """With an estimated shift, if that spares a head the pass over its logits."""
    half, count = torch.float16 in _dtypes(region), len(program.outputs)

    def derive(start: Derivation) -> _Joint:
        request = _with_pivot(_request(region, start, cotangents), start, half)
        joint, early, reached = backward.differentiate(replace(start, stages=()), request)
        joint = backward.tidy(joint, count, early)
        return _Joint(joint, early, reached, History(start.stages, request, joint.stages))

    found = heads.find_heads(program.outputs, [program.outputs[i] for i in cotangents])
    if estimated := estimates.with_estimate(program, found):
        joint, early, reached, history = derive(estimated)
        if early and (shorter := estimates.without_gradient_pass(joint)):
            return _Joint(shorter, early, reached, history._replace(joint=shorter.stages))
    return derive(program)


def unfused(region: Region, reason: str) -> Schedule:
    """One PyTorch step each way. The backward recomputes what it needs from the inputs."""
    graph, wanted = region.graph, _wanted(region)
    cotangents = _cotangents(region, over_the_reals(graph))
    seeds = [cotangents.get(i) for i in range(len(graph.outputs))]
    gradients = ir.gradients(graph.outputs, seeds, [graph.inputs[i] for i in wanted])
    found = {i: x for i, x in zip(wanted, gradients, strict=True) if x is not None}

    def whole(inputs: tuple[Node, ...], outputs: tuple[Node, ...]) -> Pass:
        made = tuple(dict.fromkeys(node for node in outputs if node not in inputs))
        return Pass(inputs, (Step("torch", inputs, made, reason),) if made else (), outputs)

    saved = graph.inputs if found else ()
    second = whole((*saved, *cotangents.values()), (*found.values(),)) if found else None
    first, seeded = whole(graph.inputs, graph.outputs + saved), tuple(cotangents) if found else ()
    return Schedule(region, first, second, saved, graph.names, graph.origins, seeded, tuple(found))


def _dtypes(region: Region) -> set[torch.dtype]:
    return {node.dtype for node in ir.topological(region.graph.inputs + region.graph.outputs)}


def _wanted(region: Region) -> list[int]:
    return [i for i, flag in enumerate(region.requires_grad) if flag]


def _by_real_value(inputs: Sequence[Node]) -> dict[Node, Node]:
    return {real: node for node, real in without_casts(inputs).items()}


def _trained(region: Region) -> tuple[Node, ...]:
    return tuple(_by_real_value([region.graph.inputs[i] for i in _wanted(region)]))


def _cotangents(region: Region, program: Derivation) -> dict[int, Node]:
    """An input of the backward for each output that has a gradient to pass on."""
    graph, active = region.graph, backward.varying(program.nodes, _trained(region))
    allowed = region.differentiable_outputs or (True,) * len(graph.outputs)
    prefix = "grad"
    while any(node.attrs[0].startswith(prefix) for node in graph.inputs):
        prefix += "_"
    return {
        i: ir.input(f"{prefix}{i}", node.shape, node.dtype)
        for i, node in enumerate(graph.outputs)
        if allowed[i] and program.outputs[i] in active
    }


def _request(
    region: Region, program: Derivation, cotangents: Mapping[int, Node]
) -> backward.Request:
    real = without_casts(list(cotangents.values()))
    for i, node in cotangents.items():
        name = region.graph.names.get(region.graph.outputs[i], f"out{i}")
        program.notes[real[node]] = Note(name=f"grad_{name}", dtype=node.dtype)
    seeds = (real[cotangents[i]] if i in cotangents else None for i in range(len(program.outputs)))
    return backward.Request(tuple(seeds), _trained(region))


def _with_pivot(request: backward.Request, program: Derivation, half: bool) -> backward.Request:
    """Under a scalar loss, a head's backward moves into the forward, where its result is."""
    seeded = [y for y, seed in zip(program.outputs, request.cotangents, strict=True) if seed]
    found = heads.find_heads(program.outputs, seeded)
    pivot = heads.find_pivot(found, seeded) if found else None
    # Past the first sum, a mean's divisor would be in the stored gradient, and underflow float16.
    if pivot is None or (half and pivot.op != "sum"):
        return request
    return replace(request, pivot=pivot, frontier=backward.frontier(pivot, found, request.wrt))


def _looped(
    program: Derivation, region: Region, seeded: Sequence[int], early: bool, options: Options
) -> tuple[Derivation, list[Node]]:
    """The heads to run in chunks: in the forward if their backward is there, else again later."""
    count = len(region.graph.outputs)
    found = heads.find_heads(program.outputs[:count], [program.outputs[i] for i in seeded])
    if early:
        return program, found
    dtypes = (program.notes[node].dtype or node.dtype for node in found)
    sizes = (elements(node, region.example_sizes) for node in found)
    if (
        sum(n * dtype.itemsize for n, dtype in zip(sizes, dtypes, strict=True))
        > options.kept_head_bytes
    ):
        program = heads.recomputed(program, count, found)
    return program, [x for x in program.nodes if x.op == "matmul" and x.attrs == heads.AGAIN]


def _working_dtype(region: Region, program: Derivation) -> torch.dtype:
    """float32, unless the program is so exact that this would show, as in an expanded variance."""
    dtypes = _dtypes(region)
    expanded = any(x.rule is SHIFTED_SQUARES for stage in program.stages for x in stage.values())
    exact = torch.float64 in dtypes or (expanded and torch.bfloat16 not in dtypes)
    return torch.float64 if exact else torch.float32
