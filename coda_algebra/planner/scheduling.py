"""From a rewritten program to its two passes: place, choose what to store, assemble."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from coda_algebra import ir, lower
from coda_algebra.ir import Node, Sizes
from coda_algebra.ir.steps import Pass, Step, rearranged, running_max, viewed
from coda_algebra.planner import heads, targets
from coda_algebra.planner.assembly import Assembly
from coda_algebra.planner.costs import elements, steps_with_loops
from coda_algebra.planner.dependence import descendants
from coda_algebra.planner.joint import Joint
from coda_algebra.planner.loops import with_loop
from coda_algebra.planner.options import Options
from coda_algebra.planner.phases import Phase, Phases
from coda_algebra.planner.placement import Placement, Record, Target
from coda_algebra.planner.region import Region
from coda_algebra.planner.roles import STATISTICS, Role, Roles, role_of, wide_sums
from coda_algebra.planner.schedule import Schedule
from coda_algebra.planner.storage import choose_storage
from coda_algebra.rules.matching import width
from coda_algebra.rules.row_shift import SHIFTED_SQUARES

_WIDE_ROW = 16384
"""Wider rows have too many partials for every reader to merge them again."""


def scheduled(region: Region, joint: Joint, options: Options) -> Schedule:
    """Assign every op to a step. PyTorch sums wide groups, unless kernels can do all the work."""
    joint, looped = _looped(joint, region.example_sizes, options)
    if wide := wide_sums(joint.program.nodes):
        schedule = _scheduled(region, joint, options, looped, wide)
        steps = (x for work in schedule.passes for x in steps_with_loops(work))
        refusals = (lower.refusal(step, loop is not None) for step, loop in steps)
        if all(refusal.is_fused for refusal in refusals if refusal):
            return schedule
    return _scheduled(region, joint, options, looped, ())


def _scheduled(
    region: Region, joint: Joint, options: Options, looped: Sequence[Node], wide: Sequence[Node]
) -> Schedule:
    graph, sizes = region.graph, region.example_sizes
    placement, first, second = _prepared(joint, looped, wide, _working_dtype(region, joint))

    leaving = {target.node for target in first.leaving}
    early = map(placement.roles.base, joint.early_gradients)
    extra = [Target(x, placement.roles.precision[x]) for x in early if x not in leaving]
    extra += targets.saved_operands(placement, first.nodes, second.nodes)
    records = _place(placement, first, joint.results, graph.outputs, extra, options)
    placement.begin_backward()
    receivers = [graph.inputs[i] for i in joint.receivers]
    records += _place(placement, second, joint.gradients, receivers, [], options)
    traffic = choose_storage(placement, [record for _, record in records], options.memory_price)

    cotangents = tuple(joint.cotangents.values())
    assembly = Assembly(placement, joint, graph.inputs + cotangents)
    steps = [(placement.slots[i], assembly.step(i, x)) for i, x in enumerate(traffic) if x.writes]
    outputs = zip(joint.results + joint.gradients, records, strict=True)
    typed = tuple(assembly.output(node, base, record) for node, (base, record) in outputs)
    results, gradients = typed[: joint.count], typed[joint.count :]
    earlier = [(slot.looped, step) for slot, step in steps if not slot.backward]
    later = [(slot.looped, step) for slot, step in steps if slot.backward]

    stored = {*graph.inputs, *(x for _, step in earlier for x in step.outputs)}
    saved = _saved([step for _, step in later], gradients, stored)
    forward_steps = with_loop(earlier, first.heads, results + saved, sizes, options)
    backward_steps = with_loop(later, second.heads, gradients, sizes, options)
    return Schedule(
        region,
        Pass(graph.inputs, forward_steps, results + saved),
        Pass(saved + cotangents, backward_steps, gradients) if gradients else None,
        saved,
        assembly.names,
        assembly.origins,
        seeded=tuple(joint.cotangents) if gradients else (),
        receivers=joint.receivers,
        options=options,
        history=joint.history,
        recomputes=bool(looped) and not joint.early,
    )


def _looped(joint: Joint, sizes: Sizes, options: Options) -> tuple[Joint, list[Node]]:
    """The heads to run in chunks: in the forward if their backward is there, else again later."""
    program, found = joint.program, joint.heads
    if joint.early:
        return joint, found
    kept = sum(elements(x, sizes) * (program.notes[x].dtype or x.dtype).itemsize for x in found)
    leaner = kept > options.kept_head_bytes and heads.recomputed(program, joint.count, found)
    if not leaner:
        return joint, []
    again = [x for x in leaner.nodes if x.op == "matmul" and x.attrs == heads.AGAIN]
    return replace(joint, program=leaner), again


def _working_dtype(region: Region, joint: Joint) -> torch.dtype:
    """float32, unless the program is so exact that this would show, as in an expanded variance."""
    rewrites = (x for stage in joint.history.forward for x in stage.values())
    expanded = any(rewrite.rule is SHIFTED_SQUARES for rewrite in rewrites)
    exact = torch.float64 in region.dtypes or (expanded and torch.bfloat16 not in region.dtypes)
    return torch.float64 if exact else torch.float32


def _prepared(
    joint: Joint, looped: Sequence[Node], wide: Sequence[Node], working: torch.dtype
) -> tuple[Placement, Phases, Phases]:
    """An empty placement, and the phases of the forward and of the backward."""
    program = joint.program
    forward = ir.topological(joint.results + joint.early_gradients)
    shared = set(forward)
    backward = [x for x in ir.topological(joint.gradients, stop=shared) if x not in shared]
    early = map(viewed, joint.early_gradients)
    kept = {node for node in early if role_of(node) not in (Role.INPUT, *STATISTICS)}
    roles = Roles(program, working, kept, wide)
    unscaled = [x for x in forward if x.op == "matmul" and x.inputs[0] in roles.patched]
    finished = descendants(unscaled, forward).intersection(kept)
    final = _only_scaled(joint)
    first, second = (Phases(nodes, looped, roles, finished, final) for nodes in (forward, backward))

    merged = first.statistics_at_edge() | second.statistics_at_edge()
    statistics = (node for node, role in roles.role.items() if role is Role.ROW_STATISTIC)
    merged.update(node for node in statistics if width(node.inputs[0]) > _WIDE_ROW)
    merged |= {top for top in map(running_max, merged) if top}
    if leaving := {target.node for target in first.leaving + second.leaving}:
        roles = Roles(program, working, kept | leaving, wide)
    return Placement(roles, program.nodes, merged), first, second


def _only_scaled(joint: Joint) -> set[Node]:
    """The early gradients that need only a scale to be an input's, and are rounded after it."""
    scaled = (x.inputs[2] for x in map(rearranged, joint.gradients) if x.op == "where")
    early = set(map(rearranged, joint.early_gradients))
    return early.intersection(rearranged(x.inputs[0]) for x in scaled if x.op == "mul")


def _place(
    placement: Placement,
    phases: Phases,
    outputs: Sequence[Node],
    traced: Sequence[Node],
    extra: Sequence[Target],
    options: Options,
) -> list[tuple[Node, Record]]:
    """Place one pass, whose outputs get the dtypes of the `traced` values.

    Return what each output is a view of, and where that lies.
    """
    roles = placement.roles
    pairs = zip(outputs, traced, strict=True)
    results = [Target(roles.base(x, like.dtype), like.dtype) for x, like in pairs]
    accumulators = [node for node in phases.nodes if roles.role[node] is Role.ACCUMULATOR]
    wanted = targets.required(placement, phases.nodes, [*results, *extra, *phases.leaving])
    placement.inside |= targets.pieces_of_joins(placement, accumulators, wanted)
    wanted = [target for target in wanted if target not in placement.inside]
    if phases.heads:
        placement.pinned = targets.rescaled_operands(placement, accumulators)
    else:
        price = options.memory_price
        placement.pinned = targets.recomputed_operands(placement, accumulators, wanted, price)
        wanted += placement.pinned
    for now in Phase:
        gemms = [node for node in accumulators if phases.of(node) is now]
        due = [target for target in wanted if phases.of_target(target) is now]
        placement.place(gemms, due, phases.nodes, looped=now is Phase.LOOP)
    return [(target.node, placement.record(target, len(placement.slots))) for target in results]


def _saved(steps: Sequence[Step], outputs: Sequence[Node], stored: set[Node]) -> tuple[Node, ...]:
    """The values `stored` by the forward that the backward's steps and outputs read."""
    read: dict[Node, None] = {}
    made: set[Node] = set()

    def note(nodes: Sequence[Node]) -> None:
        bases = (viewed(node, stored | made) for node in nodes)
        read.update(dict.fromkeys(x for x in bases if x in stored and x not in made))

    for step in steps:
        note(step.inputs)
        made.update(step.outputs)
    note(outputs)
    return tuple(read)
