"""From a rewritten program to its two passes: place, choose what to store, assemble."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Sizes
from coda_algebra.ir.steps import Loop, Pass, Step, running_max, viewed
from coda_algebra.lower.device.operands import BAND
from coda_algebra.lower.tiling import filled
from coda_algebra.planner import targets
from coda_algebra.planner.assembly import Assembly
from coda_algebra.planner.dependence import descendants
from coda_algebra.planner.derivation import Derivation
from coda_algebra.planner.loops import as_loop, skipping_dead_rows
from coda_algebra.planner.options import Options
from coda_algebra.planner.phases import Phase, Phases
from coda_algebra.planner.placement import Placement, Record, Target
from coda_algebra.planner.roles import STATISTICS, Role, Roles, role_of
from coda_algebra.planner.storage import choose_storage
from coda_algebra.rules.matching import width

WIDE_ROW = 16384
"""Wider rows have too many partials for every reader to merge them again."""

_MOST_ROWS = 4096


@dataclass(frozen=True)
class Signature:
    """The typed edges of a program whose outputs are: results, early gradients, gradients."""

    inputs: Mapping[Node, Node]  # real -> typed, in order
    cotangents: Mapping[Node, Node]
    results: Sequence[torch.dtype]
    early: int
    gradients: Sequence[torch.dtype]
    working: torch.dtype


class Passes(NamedTuple):
    forward: Pass
    backward: Pass | None
    saved: tuple[Node, ...]
    names: dict[Node, str]
    origins: dict[Node, str]


def schedule(
    program: Derivation,
    signature: Signature,
    looped: Sequence[Node],
    sizes: Sizes,
    options: Options,
) -> Passes:
    """Assign every op to a step. The `looped` products run on chunks of rows."""
    count, split = len(signature.results), len(signature.results) + signature.early
    results, gradients = program.outputs[:count], program.outputs[split:]
    placement, phases = _prepared(program, signature, looped)

    leaving = {target.node for target in phases[0].leaving}
    early = map(placement.roles.base, program.outputs[count:split])
    extra = [Target(x, placement.roles.precision[x]) for x in early if x not in leaving]
    extra += targets.saved_operands(placement, phases[0].nodes, phases[1].nodes)
    records = _place(placement, phases[0], results, signature.results, extra, options)
    placement.begin_backward()
    records += _place(placement, phases[1], gradients, signature.gradients, [], options)
    traffic = choose_storage(placement, [record for _, record in records], options.memory_price)

    assembly = Assembly(placement, {**signature.inputs, **signature.cotangents})
    steps = [(placement.slots[i], assembly.step(i, x)) for i, x in enumerate(traffic) if x.writes]
    typed = [assembly.view(x, *at) for x, at in zip(results + gradients, records, strict=True)]
    assembly.name_stacked(gradients, typed[count:])
    first = [(slot.looped, step) for slot, step in steps if not slot.backward]
    second = [(slot.looped, step) for slot, step in steps if slot.backward]

    inputs, cotangents = tuple(signature.inputs.values()), tuple(signature.cotangents.values())
    stored = {*inputs, *(x for _, step in first for x in step.outputs)}
    saved = _saved([step for _, step in second], typed[count:], stored)
    given, grads = (*typed[:count], *saved), tuple(typed[count:])
    forward = Pass(inputs, _with_loop(first, phases[0].heads, given, sizes, options), given)
    later = _with_loop(second, phases[1].heads, grads, sizes, options)
    backward = Pass(saved + cotangents, later, grads) if grads else None
    return Passes(forward, backward, saved, assembly.names, assembly.origins)


def _prepared(
    program: Derivation, signature: Signature, looped: Sequence[Node]
) -> tuple[Placement, list[Phases]]:
    """An empty placement, and the phases of the forward and of the backward."""
    count, split = len(signature.results), len(signature.results) + signature.early
    forward = ir.topological(program.outputs[:split])
    shared = set(forward)
    backward = [x for x in ir.topological(program.outputs[split:], stop=shared) if x not in shared]
    early = map(viewed, program.outputs[count:split])
    kept = {node for node in early if role_of(node) not in (Role.INPUT, *STATISTICS)}
    roles = Roles(program, signature.working, kept)
    unscaled = [x for x in forward if x.op == "matmul" and x.inputs[0] in roles.patched]
    finished = descendants(unscaled, forward).intersection(kept)
    phases = [Phases(nodes, looped, roles, finished) for nodes in (forward, backward)]
    merged = {x for part in phases for x in part.statistics_at_edge()}
    statistics = (node for node, role in roles.role.items() if role is Role.ROW_STATISTIC)
    merged.update(node for node in statistics if width(node.inputs[0]) > WIDE_ROW)
    merged.update(top for top in map(running_max, list(merged)) if top)
    if leaving := {target.node for part in phases for target in part.leaving}:
        roles = Roles(program, signature.working, kept | leaving)
    return Placement(roles, program.nodes, merged), phases


def _place(
    placement: Placement,
    phases: Phases,
    outputs: Sequence[Node],
    dtypes: Sequence[torch.dtype],
    extra: Sequence[Target],
    options: Options,
) -> list[tuple[Node, Record]]:
    """Place one pass. Return what each output is a view of, and where that lies."""
    roles = placement.roles
    results = [
        Target(roles.base(x, dtype), dtype) for x, dtype in zip(outputs, dtypes, strict=True)
    ]
    accumulators = [node for node in phases.nodes if roles.role[node] is Role.ACCUMULATOR]
    wanted = targets.required(placement, phases.nodes, [*results, *extra, *phases.leaving])
    placement.inside |= targets.pieces_of_joins(placement, accumulators, wanted)
    wanted = [target for target in wanted if target not in placement.inside]
    if not phases.heads:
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
    for inputs, results in [*((step.inputs, step.outputs) for step in steps), (outputs, ())]:
        bases = (viewed(node, stored | made) for node in inputs)
        read |= {node: None for node in bases if node in stored and node not in made}
        made.update(results)
    return tuple(read)


def _with_loop(
    part: Sequence[tuple[bool, Step]],
    heads: Sequence[Node],
    outputs: Sequence[Node],
    sizes: Sizes,
    options: Options,
) -> tuple[Step | Loop, ...]:
    """Wrap the steps that are marked in a loop, if they allow it and there are rows enough."""
    steps, inside = [step for _, step in part], [step for looped, step in part if looped]
    if not inside:
        return tuple(steps)
    start, rows = steps.index(inside[0]), heads[0].shape[0]
    rest, made = steps[start + len(inside) :], {x for step in inside for x in step.outputs}
    later = {viewed(x, made) for x in (*outputs, *(x for step in rest for x in step.inputs))}
    chunk = options.loop_rows or _chunk_rows(heads[0], inside[0], sizes, options.chunk_bytes)
    loop = None if isinstance(rows, int) and rows <= chunk else as_loop(inside, rows, chunk, later)
    return tuple(steps) if loop is None else (*steps[:start], *skipping_dead_rows(loop), *rest)


def _chunk_rows(head: Node, first: Step, sizes: Sizes, budget: int) -> int:
    """About as many rows as fit the budget, but fewer than all where that saves memory.

    Each chunk reads and writes the weight's gradient, so a chunk is no shorter than that is wide.
    The input's gradient has few tiles, and they should fill the GPU.
    """
    itemsize = min(x.dtype.itemsize for x in first.inputs if x.dtype.is_floating_point)
    depth = head.inputs[0].shape[1]
    share = max(depth, ir.size_value(head.shape[0], sizes) // 4, BAND)
    wanted = min(_MOST_ROWS, budget // (head.shape[1] * itemsize), 1 << (share - 1).bit_length())
    near = range(-(-3 * wanted // (4 * BAND)) * BAND or BAND, 4 * wanted // 3 + 1, BAND)

    def merit(rows: int) -> tuple[bool, int]:
        return filled(rows, depth) > 0.9, -abs(rows - wanted)

    return max(near, key=merit, default=BAND)
