"""From a rewritten program to its two passes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Sizes
from coda_algebra.planner import heads, targets
from coda_algebra.planner.assembly import Assembly, saved_values
from coda_algebra.planner.costs import elements
from coda_algebra.planner.derivation import Derivation
from coda_algebra.planner.loops import as_loop, skipping_dead_rows
from coda_algebra.planner.options import Options
from coda_algebra.planner.placement import Placement, Record, Target
from coda_algebra.planner.roles import STATISTICS, Role, Roles, role_of
from coda_algebra.planner.steps import Loop, Pass, Step, running_max, viewed
from coda_algebra.planner.storage import choose_storage
from coda_algebra.rules.matching import is_row_vector, width

WIDE_ROW = 16384
"""Wider rows have too many partials for every reader to merge them again."""

_MOST_ROWS, _ROW_TILE = 4096, 128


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


class _Phase(NamedTuple):
    nodes: list[Node]  # that no earlier pass computes
    heads: list[Node]
    body: set[Node]  # of its loop


def schedule(
    program: Derivation, signature: Signature, looped: Sequence[Node], sizes: Sizes, options: Options
) -> Passes:
    """Assign every op to a step. The `looped` products run on chunks of rows."""
    count, split = len(signature.results), len(signature.results) + signature.early
    forward = ir.topological(program.outputs[:split])
    shared = set(forward)
    backward = [x for x in ir.topological(program.outputs[split:], stop=shared) if x not in shared]
    phases = [_phase(nodes, looped) for nodes in (forward, backward)]
    early = [viewed(node) for node in program.outputs[count:split]]
    kept = {node for node in early if role_of(node) not in (Role.INPUT, *STATISTICS)}
    roles = Roles(program, signature.working, kept)
    leaving = [target for phase in phases for target in _leaving(phase, roles)]
    roles = Roles(program, signature.working, kept | {target.node for target in leaving})
    placement = Placement(roles, program.nodes, _merged(roles, phases))

    dtypes = [*signature.results, *[None] * signature.early, *signature.gradients]
    results = [_result(roles, *pair, leaving) for pair in zip(program.outputs, dtypes, strict=True)]
    _place(placement, phases[0], [*results[:split], *leaving], options, backward=False)
    boundary = len(placement.slots)
    _place(placement, phases[1], [*results[split:], *leaving], options, backward=True)

    ends = [boundary] * split + [len(placement.slots)] * len(signature.gradients)
    records = [placement.find(t.node, end, t.dtype) for t, end in zip(results, ends, strict=True)]
    returned = [i for i in range(len(results)) if not count <= i < split]
    found: dict[int, Record] = {i: record for i in returned if (record := records[i])}
    typical = dict.fromkeys(sizes, _MOST_ROWS)  # so that all token counts share their kernels
    traffic = choose_storage(placement, found.values(), lambda x: elements(x, typical), options.memory_price)  # fmt: skip

    assembly = Assembly(placement, {**signature.inputs, **signature.cotangents})
    steps = {i: assembly.step(i, moves) for i, moves in enumerate(traffic) if moves.writes}
    typed = [assembly.view(program.outputs[i], results[i].node, found[i]) for i in returned]
    for real, node in assembly.inputs.items():
        assembly.label(node, real)
    first, second = ({i: s for i, s in steps.items() if (i < boundary) == f} for f in (True, False))
    inputs = tuple(signature.inputs.values())
    stored = {*inputs, *(x for step in first.values() for x in step.outputs)}
    saved = tuple(saved_values(list(second.values()), typed[count:], stored))

    def finished(given: tuple[Node, ...], part: Mapping[int, Step], phase: _Phase, outputs: Sequence[Node]) -> Pass:  # fmt: skip
        inside = [step for i, step in part.items() if placement.slots[i].looped]
        return Pass(given, _with_loop(list(part.values()), inside, phase, outputs, sizes, options), (*outputs,))  # fmt: skip

    passes = finished(inputs, first, phases[0], [*typed[:count], *saved]), None
    if signature.gradients:
        given = (*saved, *signature.cotangents.values())
        passes = passes[0], finished(given, second, phases[1], typed[count:])  # type: ignore[assignment]
    return Passes(*passes, saved, assembly.names, assembly.origins)


def _phase(nodes: list[Node], looped: Sequence[Node]) -> _Phase:
    own = [node for node in nodes if node in looped]
    return _Phase(nodes, own, heads.loop_members(own, nodes) if own else set())


def _leaving(phase: _Phase, roles: Roles) -> list[Target]:
    """Each row's loss, and the products of the wide values. Those over rows add up in float32."""
    wide, leaving = heads.wide_values(phase.heads, phase.nodes), []
    after = heads.descendants(phase.heads, phase.nodes)
    for node in phase.nodes if wide else ():
        if roles.role[node] is Role.COLUMN_STATISTIC and node not in phase.body:
            (loss,) = node.inputs
            needed = after.intersection(ir.topological([loss]))
            if needed and is_row_vector(loss) and roles.role[loss] is Role.LOCAL:
                if all(x in phase.body or roles.role[x] is Role.LOCAL for x in needed):
                    phase.body.update(needed)
                    leaving.append(Target(loss, roles.precision[loss]))
        if roles.role[node] is Role.ACCUMULATOR and node not in wide:
            products = roles.products(node)
            if any(x in wide for product in products for x in product.inputs):
                left = products[0].inputs[0]
                by_row = left in wide and left.op != "permute"
                phase.body.add(node)
                leaving.append(Target(node, roles.operand_dtype(node) if by_row else roles.working))
    return leaving


def _merged(roles: Roles, phases: Sequence[_Phase]) -> set[Node]:
    """The row statistics that get a merge step: very wide ones, and those at a loop's edge."""
    statistics = [node for node, role in roles.role.items() if role is Role.ROW_STATISTIC]
    merged = {node for node in statistics if width(node.inputs[0]) > WIDE_ROW}
    for node in (node for phase in phases for node in phase.body):
        merged.update(x for x in (node, *roles.needs[node].far) if x in statistics)
    return merged | {top for top in map(running_max, merged) if top}


def _result(roles: Roles, node: Node, dtype: torch.dtype | None, leaving: Sequence[Target]) -> Target:
    base = roles.base(node, dtype)
    held = next((target.dtype for target in leaving if target.node is base), roles.precision[base])
    return Target(base, dtype or held)


def _place(
    placement: Placement, phase: _Phase, results: Sequence[Target], options: Options, backward: bool
) -> None:
    """Place what the loop needs, then the loop, then what follows from it."""
    roles, own = placement.roles, set(phase.nodes)
    accumulators = [node for node in phase.nodes if roles.role[node] is Role.ACCUMULATOR]
    results = [t for t in results if t.node in own or t.node not in roles.kept]
    wanted = targets.share_joins(placement, accumulators, targets.required(placement, phase.nodes, results))  # fmt: skip
    if backward and options.memory_price > 1:
        placement.pinned = targets.worth_recomputing(placement, accumulators, wanted)
        wanted += placement.pinned
    after = heads.descendants(phase.heads, phase.nodes)

    def stage(node: Node) -> int:
        return 1 if node in phase.body else 2 if node in after else 0

    def stage_of(target: Target) -> int:
        again = placement.pinned.get(target, target.node)
        rounded_later = target.node in phase.body and _follows_loop(target, roles, results)
        return 2 if rounded_later else stage(again)

    for number in range(3):
        placement.place(
            [node for node in accumulators if stage(node) == number],
            [target for target in wanted if stage_of(target) == number],
            phase.nodes,
            backward=backward,
            looped=number == 1,
        )


def _follows_loop(target: Target, roles: Roles, results: Sequence[Target]) -> bool:
    """Whether the target rounds a total, which only the whole loop completes."""
    total = roles.role[target.node] is Role.COLUMN_STATISTIC or target.node in roles.kept
    held = [t.dtype for t in results if t.node is target.node and t.dtype == roles.working]
    summed = bool(held) or roles.role[target.node] is Role.COLUMN_STATISTIC
    return total and summed and target.dtype not in (None, roles.working)


def _with_loop(
    steps: list[Step],
    inside: list[Step],
    phase: _Phase,
    outputs: Sequence[Node],
    sizes: Sizes,
    options: Options,
) -> tuple[Step | Loop, ...]:
    if not inside:
        return tuple(steps)
    head, start = phase.heads[0], steps.index(inside[0])
    rest, rows = steps[start + len(inside) :], head.shape[0]
    made = {x for step in inside for x in step.outputs}
    later = {viewed(x, made) for x in (*outputs, *(x for step in rest for x in step.inputs))}
    chunk = options.loop_rows or _chunk_rows(head, inside[0], sizes, options)
    loop = None if isinstance(rows, int) and rows <= chunk else as_loop(inside, rows, chunk, later)
    return tuple(steps) if loop is None else (*steps[:start], *skipping_dead_rows(loop), *rest)


def _chunk_rows(head: Node, first: Step, sizes: Sizes, options: Options) -> int:
    """As many rows as fit the budget, but fewer than all where that saves memory.

    Each chunk reads and writes the weight's gradient, so a chunk is no shorter than that is wide.
    """
    itemsize = min(x.dtype.itemsize for x in first.inputs if x.dtype.is_floating_point)
    budget = options.chunk_bytes // (head.shape[1] * itemsize)
    share = max(head.inputs[0].shape[1], ir.size_value(head.shape[0], sizes) // 4)
    tiles = min(_MOST_ROWS // _ROW_TILE, budget // _ROW_TILE, -(-share // _ROW_TILE))
    return int(max(tiles, 1) * _ROW_TILE)
