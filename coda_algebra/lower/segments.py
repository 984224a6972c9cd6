"""A step as a kernel sees it: outputs cut into pieces, and pieces grouped into segments."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import networkx as nx
import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Size
from coda_algebra.ir.steps import Step, guarded, summed_by_sequence
from coda_algebra.lower import flat
from coda_algebra.lower.aligning import in_blocks
from coda_algebra.lower.device.operands import ITEM_BYTES
from coda_algebra.lower.flat import Refused, tall, width
from coda_algebra.lower.flattening import Flattener, Matrix, count, storage

MAX_NODES = 400  # in one step; unrolled over a tile, more would compile for minutes
_TOTALS = ir.Where(lambda node: node.op == "total")


class Partials(NamedTuple):
    """How a reduction lies in memory. Sums over rows have `how="columns"`, and no fixed count."""

    how: str
    parts: int = 0


Stored = Mapping[Node, Partials | None]
"""The values in memory, and for those that are held as partials, how."""


class Target(NamedTuple):
    """A buffer that the kernel fills. `node` is a step's output, or a flat `total`."""

    node: Node
    how: Literal[
        "tile", "rows", "vector", "columns", "sum", "max", "sumexp", "cell", "guard", "flag"
    ]
    value: Node
    source: Any = None  # the `Matrix` that a "cell" or a "guard" starts as a copy of
    low: Matrix | None = None  # the low bits of a "tile" that is a split total


class Sink(NamedTuple):
    """A piece of a target."""

    target: Target
    column: int
    value: Node


@dataclass(frozen=True)
class Group:
    """Sinks that one function computes. `unit` is the narrowest chunk that keeps groups whole."""

    sinks: list[Sink]
    nodes: list[Node]
    level: int  # of the row reductions that it waits for
    width: int
    unit: int
    runs: Mapping[Node, int]
    stack: int = 1  # it has up to so many times the kernel's rows

    @property
    def products(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "product"]


@dataclass(frozen=True)
class Body:
    """Everything about a kernel but its tiling and its names."""

    domain: Literal["gemm", "rows", "columns"]
    rows: Size
    groups: list[Group]
    totals: Mapping[Node, Node]  # the step's outputs that are row reductions -> their flat nodes
    origins: Mapping[Node, Node]
    stored: Stored  # what it reads
    chunk: int | None  # the rows in a turn of the loop that it is in
    lows: Mapping[Node, Matrix]  # the low bits of the totals that are split


def analyse(step: Step, stored: Stored, chunk: int | None, lows: Mapping[Node, Matrix]) -> Body:
    """Raises `Refused` if no kernel computes the step."""
    if len(step.body) > MAX_NODES:
        raise Refused(f"it has more than {MAX_NODES} operations")
    flatten = Flattener(step, stored)
    targets = [_target(node, flatten)._replace(low=lows.get(node)) for node in step.outputs]
    totals = {t.node: t.value for t in targets if t.value.op == "total" and t.how == "rows"}
    targets = [target for target in targets if target.node not in totals]
    nodes = ir.topological([*totals.values(), *(target.value for target in targets)])
    held = {stored.get(node.attrs[0].node) for node in nodes if node.op == "load"}
    kinds = {partials.how == "columns" for partials in held if partials}
    by_row = flatten.rows != 1 or False in kinds or any(node.op == "total" for node in nodes)
    by_row &= not any(stored.get(x) and summed_by_sequence(x) for x in step.inputs)
    domain: Any = (
        "gemm" if any(n.op == "product" for n in nodes) else "rows" if by_row else "columns"
    )
    if domain == "columns":
        targets = [target._replace(how="vector") for target in targets]
    elif True in kinds:
        raise Refused("it reads sums over rows that are not merged yet")
    elif any(t.how != "columns" and t.node.shape[:1] != (flatten.rows,) for t in targets):
        raise Refused("an output has no value for each row")
    groups = [_group(own, domain) for own in _grouped(_with_reductions(targets, nodes), domain)]
    groups.sort(key=lambda group: group.level)
    return Body(domain, flatten.rows, groups, totals, flatten.origins, stored, chunk, lows)


def _with_reductions(targets: list[Target], nodes: Sequence[Node]) -> list[Sink]:
    """The pieces of the targets and of their reductions. A head that is cut out is a whole row."""
    while True:
        sinks = _sinks(targets + _reductions(nodes))
        nodes = ir.topological([*nodes, *(sink.value for sink in sinks)])
        if {sink.target for sink in sinks}.issuperset(_reductions(nodes)):
            return sinks


def _reductions(nodes: Sequence[Node]) -> list[Target]:
    """The reductions of whole rows. A running sum of exponentials brings its own maximum."""
    totals = [Target(x, x.attrs[0], x.inputs[0]) for x in nodes if x.op == "total"]
    running = {x.value for x in totals if x.how == "sumexp"}
    return [x for x in totals if x.how != "max" or x.value not in running]


def _target(node: Node, flatten: Flattener) -> Target:
    storage(node.dtype)
    if (guard := guarded(node)) and node in flatten.speculated:
        return Target(node, "guard", flatten(guard.values), flatten(guard.estimate).attrs[0])
    if terms := summed_by_sequence(node, flatten.inputs):
        flatten.count_rows(terms.shape[0])
        return Target(node, "columns", flatten(terms))
    inner, summed = node, False
    while inner not in flatten.inputs and not summed and inner.op in ("cast", "reshape", "sum"):
        summed = inner.op == "sum" and inner.attrs[0][0] == 0
        if inner.op == "sum" and count(inner.shape[1 : max(inner.attrs[0])]) != 1:
            break
        inner = inner.inputs[0]
    if summed and flatten.count_rows(inner.shape[0]) and inner.shape != node.shape:
        value = flatten(inner)
        counts = value.op == "cast" and value.inputs[0].dtype == torch.bool
        if value.dtype == torch.float32 or counts:
            return Target(node, "columns", value)
    value = flatten(node, int(node.rank > 1))
    value = value.inputs[0] if value.op == "rounded" and node in flatten.rounded else value
    return _cell(node, value) or Target(node, "tile" if width(value) > 1 else "rows", value)


def _cell(node: Node, value: Node) -> Target | None:
    """A stored matrix with one column of each row replaced need not be read or written whole."""
    if value.op != "where" or value.inputs[0].op != "eq":
        return None
    (positions, column), (_, replacement, whole) = value.inputs[0].inputs, value.inputs
    if (positions.op, whole.op) != ("index", "load") or width(column) * width(replacement) > 1:
        return None
    matrix = whole.attrs[0]
    same = (matrix.node.shape, matrix.node.dtype) == (node.shape, node.dtype)
    if not same or any(x.attrs[1:] != (0, 0) for x in (positions, whole)) or not tall(column):
        return None
    return Target(node, "cell", flat.make("put", [column, replacement], (), 1, value.dtype), matrix)


def _sinks(targets: Sequence[Target]) -> list[Sink]:
    """Cut the targets until no two pieces read overlapping columns of one product."""
    edges: dict[Any, set[int]] = defaultdict(set)
    while True:
        sinks = [Sink(t, *piece) for t in targets for piece in flat.pieces(t.value, edges)]
        known = sum(map(len, edges.values()))
        for leaf in flat.leaves(sink.value for sink in sinks):
            if leaf.op == "product":
                edges[leaf.attrs[0]] |= {leaf.attrs[1], leaf.attrs[1] + width(leaf)}
        if known == sum(map(len, edges.values())):
            return sinks
        if known > 64:
            raise Refused("its outputs overlap in too many ways")


def _level(value: Node) -> int:
    """The longest chain of row reductions that the value waits for."""
    levels: dict[Node, int] = {}
    for node in ir.topological([value]):
        levels[node] = max((levels[x] for x in node.inputs), default=0) + (node.op == "total")
    return levels[value]


def linked[Item](items: Sequence[Item], ties: Sequence[Iterable[Hashable]]) -> list[list[Item]]:
    """The items in groups, in order. Any two that have a tie in common share a group."""
    graph = nx.Graph()
    for i, own in enumerate(ties):
        graph.add_node(i)
        graph.add_edges_from((i, ("tie", x)) for x in own)
    groups = (sorted(i for i in x if isinstance(i, int)) for x in nx.connected_components(graph))
    return [[items[i] for i in group] for group in sorted(groups)]


def _grouped(sinks: Sequence[Sink], domain: str) -> list[list[Sink]]:
    """Sinks go together where they would otherwise load or multiply the same thing twice."""
    ties: list[list[Hashable]] = []
    for sink in sinks:
        level = _level(sink.value)
        if level and domain == "gemm":
            raise Refused("its epilogue uses a reduction of the whole row")
        shared = [x for x in flat.leaves([sink.value]) if tall(x) or domain == "columns"]
        if domain == "gemm" and any(x.op == "product" for x in shared):
            shared = [x for x in shared if x.op == "product"]
        ties.append([(x, level) for x in shared])
        if width(sink.value) == 1:  # values per row all go together
            ties[-1].append(("per row", level))
    groups = linked(sinks, ties)
    if domain != "gemm":
        return groups
    reads = [set(flat.leaves(sink.value for sink in group)) for group in groups]
    hosts = [i for i, leaves in enumerate(reads) if any(x.op == "product" for x in leaves)]
    for i in (i for i in range(len(groups)) if i not in hosts):
        columns = width(groups[i][0].value)
        fits = [j for j in hosts if reads[i] & reads[j] or columns in (1, *map(width, reads[j]))]
        if not fits:
            raise Refused("an output has nothing to do with the GEMM")
        groups[max(fits, key=lambda j: len(reads[i] & reads[j]))] += groups[i]
    return [groups[i] for i in hosts]


def _group(sinks: list[Sink], domain: str) -> Group:
    """Moves that cut blocks of 8 columns cost shuffles, unless each thread has the columns."""
    try:
        return _as_it_is(sinks, domain)
    except Refused:
        aligned = [sink._replace(value=in_blocks(sink.value)) for sink in sinks]
        if aligned == sinks:
            raise
    return _as_it_is(aligned, domain)


def _as_it_is(sinks: list[Sink], domain: str) -> Group:
    nodes = ir.topological([sink.value for sink in sinks], stop=_TOTALS)
    level, wide = max(_level(sink.value) for sink in sinks), [n for n in nodes if width(n) > 1]
    base = next((width(n) for n in nodes if n.op == "product"), max(map(width, nodes)))
    if domain == "columns":
        if any(flat.parts(n) or n.op == "index" or (n.op == "load" and n.attrs[2]) for n in nodes):
            raise Refused("it moves columns after merging them")
        return Group(sinks, nodes, level, base, 1, defaultdict(lambda: 2))
    runs = _runs(wide, [sink.value for sink in sinks])
    tiles = [(s.value, s.target.node.dtype, s.column) for s in sinks if s.target.how == "tile"]
    tiles += [(n, n.attrs[0].node.dtype, n.attrs[1]) for n in wide if flat.is_tile(n)]
    multiples = [(node, 4 * runs[node] or 1) for node in wide]
    multiples += [
        (node, node.attrs[2]) for node in wide if node.op in flat.LEAVES and node.attrs[2]
    ]
    for node in wide:
        multiples += _group_sizes(node, runs)
    for node, dtype, column in tiles:
        aligned = 16 // ITEM_BYTES[storage(dtype)]
        if width(node) == 1 or column % aligned or (node.op == "load" and node.attrs[2] % aligned):
            raise Refused("a slice or a head does not start on a multiple of 16 bytes")
        multiples.append((node, aligned))
    if any(width(n) != base for n in nodes if n.op == "product") or (
        domain == "gemm" and base == 1
    ):
        raise Refused("its accumulators differ in width, or have a single column")
    unit = math.lcm(*(Fraction(size * base, width(node)).numerator for node, size in multiples))
    if unit > 256:
        raise Refused(f"its columns belong together in groups of {unit}, and a tile holds 256")
    return Group(sinks, nodes, level, base, unit, defaultdict(lambda: 2, runs))


def _group_sizes(node: Node, runs: Mapping[Node, int]) -> list[tuple[Node, int]]:
    """Check that a move stays within each thread's registers, and give the group that it needs."""
    if node.op in flat.LEAVES and node.attrs[2] % (4 * runs[node]):
        raise Refused(f"a head of {node.attrs[2]} columns is no multiple of {4 * runs[node]}")
    if not (parts := flat.parts(node)):
        return []
    whole, size = node if node.op in ("join", "spread") else node.inputs[0], sum(parts)
    run = runs[whole]
    crosses = not run or (run % size if size < 8 else any(part % (4 * run) for part in parts))
    if crosses or (node.op == "take" and run != 2):
        raise Refused(f"it splits groups of {size} columns at places that cross threads")
    return [(whole, size)]


def _runs(wide: Sequence[Node], roots: Sequence[Node]) -> dict[Node, int]:
    """How many adjacent columns of each node a thread holds; 0 for one value per large group."""
    graph = nx.Graph()
    graph.add_nodes_from(wide)
    per_group = set()
    for node in wide:
        small = 0 < sum(flat.parts(node)) < 8
        for operand in (x for x in node.inputs if width(x) > 1):
            if node.op in ("fold", "spread") and not small:
                per_group.add(node if node.op == "fold" else operand)
            else:
                graph.add_edge(node, operand, scales=small)
    runs: dict[Node, int] = {}
    for seed in sorted(wide, key=lambda node: node.op != "product"):
        if seed in runs:
            continue
        found = {seed: Fraction(2)}
        for a, b in nx.edge_bfs(graph, seed):
            run = found[a] * (Fraction(width(b), width(a)) if graph[a][b]["scales"] else 1)
            if found.setdefault(b, run) != run:
                raise Refused("it uses one value in two arrangements of columns")
        if per_group & found.keys():
            if any(node.op in (*flat.LEAVES, "widen") or node in roots for node in found):
                raise Refused("a value per head comes from memory or goes there")
            found = dict.fromkeys(found, Fraction(0))
        scale = (
            1 if seed.op == "product" else math.lcm(*(run.denominator for run in found.values()))
        )
        if any(run * scale not in (0, 1, 2, 4, 8) for run in found.values()) or any(
            node.op == "product" and run != 2 for node, run in found.items()
        ):
            raise Refused("it takes columns at a stride that crosses threads")
        runs.update({node: int(run * scale) for node, run in found.items()})
    # A fold and a spread may link parts of the graph that hold different runs. That is fine, since
    # each thread holds the whole result of a large group.
    return runs
