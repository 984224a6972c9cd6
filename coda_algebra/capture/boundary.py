"""Decide which of a group's values its region returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from coda_algebra.capture.partition import Group
from coda_algebra.capture.program import Program
from coda_algebra.capture.symbols import elements, hint
from coda_algebra.capture.values import example, is_pick, operands, storages, tensors


@dataclass
class Cut:
    """The calls of one region, with the values that enter and leave it."""

    inputs: list[fx.Node]
    members: list[fx.Node]
    outputs: list[fx.Node]


@dataclass
class Boundary:
    region: Cut
    views: list[fx.Node]
    """Members that PyTorch runs after the region, so that they alias and repeat as they did."""
    deferred: list[Cut]
    """Results that are computed only if the caller reads them."""


def boundary(group: Group, program: Program, may_defer: bool) -> Boundary:
    inside = set(group.members)
    needed = [node for node in group.members if not inside.issuperset(node.users)]
    deferred = [n for n in needed if may_defer and _is_bystander(n, needed, group, program)]
    wanted = {node for node in needed if node not in deferred}
    shared = _shared_with_caller(wanted, inside, program)
    views: set[fx.Node] = set()
    for node in reversed(group.members):
        if node not in wanted:
            continue
        regroups = views.issuperset(node.users) and program.fragments[node].only_reshapes
        if regroups or _stays_a_view(node, inside, wanted, shared, program):
            views.add(node)
            wanted.update(inside.intersection(operands(node)))
    outputs = [node for node in group.members if node in wanted and node not in views]
    return Boundary(
        _cut(outputs, group.members),
        [node for node in group.members if node in views],
        [_cut([node], group.members) for node in deferred],
    )


def _cut(outputs: Sequence[fx.Node], members: Sequence[fx.Node]) -> Cut:
    """Return the cut of those members that the outputs depend on."""
    used = set(outputs)
    for node in reversed(members):
        if node in used:
            used.update(operands(node))
    kept = dict.fromkeys(node for node in members if node in used)
    inputs = dict.fromkeys(x for node in kept for x in operands(node) if x not in kept)
    return Cut(list(inputs), list(kept), list(outputs))


def _moves(node: fx.Node, inside: set[fx.Node], program: Program) -> list[fx.Node]:
    """Return the node and what it is a view or a copy of, back to a value that is computed."""
    chain = [node]
    while node in inside and (is_pick(node) or program.fragments[node].only_moves):
        node = operands(node)[0]
        chain.append(node)
    return chain


def _shared_with_caller(
    wanted: set[fx.Node], inside: set[fx.Node], program: Program
) -> set[fx.Node]:
    """Return the values that may overlap in memory with another, where the caller can tell."""
    returned = program.returned()
    piece = {}  # the results of one split do not overlap
    for node in wanted:
        if returned & storages(node):
            chain = _moves(node, inside, program)
            piece[node] = next(filter(is_pick, chain), chain[-1])
    counts = Counter(piece.values())
    return {node for node in piece if counts[piece[node]] > 1}


def _stays_a_view(
    node: fx.Node,
    inside: set[fx.Node],
    wanted: set[fx.Node],
    shared: set[fx.Node],
    program: Program,
) -> bool:
    """Whether a region's own copy of a view would lose an alias, or store its values twice."""
    if isinstance(example(node), tuple | list) and program.fragments[node].only_moves:
        return True
    chain = _moves(node, inside, program)
    *moves, root = chain
    if not moves:
        return False
    return (
        root not in inside
        or node in shared
        or not wanted.isdisjoint(chain[1:])
        or any(program.fragments[move].uses("expand") for move in moves)
    )


def _is_bystander(node: fx.Node, needed: list[fx.Node], group: Group, program: Program) -> bool:
    """Whether a value is returned beside a loss, which could otherwise do without storing it.

    That is: it is as wide as the last GEMM's result, only the caller receives it, and everything
    else that the GEMM feeds has at most one number per row.
    """
    inside = set(group.members)
    if any(user.op != "output" for user in node.users if user not in inside):
        return False
    cut = _cut([node], group.members)
    products = [x for x in cut.members if program.fragments[x].products]
    if not products or program.may_change(*cut.inputs):
        return False
    gemm = tensors(products[-1])[0]
    if gemm.ndim < 2 or elements(tensors(node)[0]) != elements(gemm):
        return False
    rows = elements(gemm) // hint(gemm.shape[-1])
    fed = [x for x in needed if x is not node and products[-1] in _cut([x], group.members).members]
    sizes = [elements(tensors(x)[0]) for x in fed]
    return bool(sizes) and max(sizes) <= rows < elements(gemm)
