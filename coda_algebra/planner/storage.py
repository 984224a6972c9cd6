"""What to store and what to recompute: for each step, a minimum cut of the bytes that move."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import networkx as nx

from coda_algebra.ir import Node
from coda_algebra.ir.steps import running_max
from coda_algebra.planner.placement import Placement, Record, Target
from coda_algebra.planner.roles import STATISTICS, Role

_SOURCE, _SINK = "source", "sink"
_TYPICAL_TOKENS = 4096


@dataclass
class Traffic:
    """What one slot reads and writes."""

    reads: dict[Node, Record] = field(default_factory=dict)
    operands: dict[Target, Record] = field(default_factory=dict)
    maxima: list[Record] = field(default_factory=list)  # that its sums of exponentials merge by
    writes: list[Target] = field(default_factory=list)
    cut: Collection[Node] = ()  # the tiles that it writes for later slots to recompute from


def choose_storage(
    placement: Placement,
    results: Iterable[Record],
    memory_price: float,
) -> list[Traffic]:
    """Work back from the last slot: each stores what is cheapest for the later ones to start from.

    A byte costs 1 to write, 1 for each step that reads it, and `memory_price` to keep for the
    backward.
    """
    needed = {(record.slot, record.target) for record in results}
    while True:
        chooser = _Chooser(placement, memory_price, needed)
        for index in reversed(range(len(placement.slots))):
            chooser.settle(index)
        # Recomputing a tile may read a statistic whose merge was settled without it.
        if not (missed := chooser.unwritten()):
            return chooser.traffic
        needed |= missed


class _Chooser:
    def __init__(
        self, placement: Placement, memory_price: float, needed: set[tuple[int, Target]]
    ) -> None:
        self.placement, self.roles, self.slots = placement, placement.roles, placement.slots
        self.memory_price = memory_price
        self.traffic = [Traffic() for _ in self.slots]
        self.used = set(needed)
        self.hosted = [{target.node for target in slot.targets} for slot in self.slots]
        self.seen: list[set[Node]] = [set() for _ in self.slots]
        # For each slot, the tiles at home there that later slots need, and those slots.
        self.demands: defaultdict[int, dict[Node, set[int]]] = defaultdict(dict)

    def settle(self, index: int) -> None:
        """Decide what a slot writes, and so what it reads. All later slots are settled."""
        slot, demands = self.slots[index], self.demands[index]
        cut = self._cut(index, demands) if demands else {}
        for node, readers in list(demands.items()):
            for reader in sorted(readers):
                self._trace(reader, [node], index, cut)
        wanted = [*slot.targets, *(record.target for record in cut.values())]
        writes = [target for target in dict.fromkeys(wanted) if (index, target) in self.used]
        for target in list(writes):
            top = running_max(target.node) if target.dtype is None else None
            if top is not None and Target(top, None) not in writes:
                writes.append(Target(top, None))
        self.traffic[index].writes, self.traffic[index].cut = writes, cut.keys()
        for target in sorted(writes, key=lambda x: x.node not in self.roles.rescaled):
            self._compute(index, target)

    def unwritten(self) -> set[tuple[int, Target]]:
        """The targets that are read, but that their slots do not write."""
        placed = {(i, target) for i, slot in enumerate(self.slots) for target in slot.targets}
        return {
            (i, target) for i, target in self.used & placed if target not in self.traffic[i].writes
        }

    def _compute(self, index: int, target: Target) -> None:
        node, role = target.node, self.roles.role[target.node]
        merging = role in STATISTICS and target.dtype is not None
        if merging or role in (Role.INPUT, Role.VIEW, Role.ACCUMULATOR):
            self._trace(index, [node])
        elif node in self.roles.rescaled:  # from what its operand is made of, so as to round once
            parts = (self._recomputed_from(0, x) or [x] for x in node.inputs)
            self._trace(index, [x for part in parts for x in part])
            self.seen[index].update(node.inputs)
        else:
            self._trace(index, self.roles.operands(node))

    def _trace(
        self,
        index: int,
        roots: Iterable[Node],
        settled: int = -1,
        cut: dict[Node, Record] | None = None,
    ) -> None:
        """Follow what slot `index` computes back to what it reads.

        Tiles at home in the slot `settled` or later are recomputed, up to those in the `cut`.
        """
        roles, slot, stack = self.roles, self.slots[index], list(roots)
        visited = self.seen[index] if cut is None else set()
        while stack:
            node = stack.pop()
            if node in visited:
                continue
            visited.add(node)
            role, home = roles.role[node], self.placement.home.get(node, index)
            if cut is not None and node in cut:
                self._read(index, node, cut[node])
            elif node in slot.accumulators:
                for operand in self.placement.operands(node):
                    record = self.placement.record(operand, index)
                    self.traffic[index].operands[operand] = self._use(record)
            elif self._is_loaded(index, node):
                self._load(index, node)
            elif home < (index if cut is None else settled):
                self.demands[home].setdefault(node, set()).add(index)
            else:
                assert role is not Role.ACCUMULATOR, "every path from an accumulator is cut"
                stack.extend(roles.operands(node))

    def _is_loaded(self, index: int, node: Node) -> bool:
        """Whether the slot reads a value that is stored regardless of any choice made here."""
        roles, work = self.roles, self.slots[index].work
        if node.op == "input":
            return True
        if work == "torch":
            own = roles.base(node) in self.hosted[index] and roles.base(node).op != "input"
            return not own and (roles.is_read(node) or node not in roles.generated)
        if node in roles.guards:
            return node not in self.hosted[index]
        if roles.role[node] in STATISTICS:
            record = self.placement.partials(node)
            return record is not None and record.slot < index
        return roles.is_read(node)

    def _load(self, index: int, node: Node) -> None:
        placement = self.placement
        as_view = self.slots[index].work == "torch" or self.roles.role[node] is Role.VIEW
        base = self.roles.base(node) if as_view else node
        # A maximum that is returned in 16 bits no longer agrees with its tiles.
        is_maximum = base.op == "max" and self.roles.role[base] is Role.ROW_STATISTIC
        dtype = self.roles.precision[base] if is_maximum and base not in placement.merged else None
        record = placement.find(base, index, dtype) or placement.partials(base)
        self._read(index, base, record)
        if record and record.target.dtype is None and (top := running_max(base)):
            self.traffic[index].maxima.append(self._use(placement.partials(top)))

    def _read(self, index: int, node: Node, record: Record | None) -> None:
        self.traffic[index].reads[node] = self._use(record)

    def _use(self, record: Record | None) -> Record:
        assert record is not None, "placement stores every value before its first reader"
        self.used.add((record.slot, record.target))
        return record

    def _cut(self, index: int, demands: dict[Node, set[int]]) -> dict[Node, Record]:
        """The tiles that the slot stores for later ones. Ties go to those nearest the GEMM."""
        readers: defaultdict[Node, set[int]] = defaultdict(set)
        graph = nx.DiGraph()  # reversed, from the demands to where their values come from
        for root, slots in demands.items():
            graph.add_edge(_SOURCE, (root, "in"))
            stack = [root]
            while stack:
                node = stack.pop()
                if slots <= readers[node]:
                    continue
                readers[node] |= slots
                operands = self._recomputed_from(index, node)
                graph.add_edges_from(((node, "out"), (x, "in")) for x in operands or ())
                if operands is None:
                    graph.add_edge((node, "out"), _SINK)
                stack.extend(operands or ())
        records = {node: self._record(index, node) for node in readers}
        for node, record in records.items():
            cost = self._cost(index, node, record, readers[node])
            graph.add_edge((node, "in"), (node, "out"))  # without a capacity, it is never cut
            if cost is not None:
                graph.edges[(node, "in"), (node, "out")]["capacity"] = cost
        graph.add_node(_SINK)
        _, (before, _) = nx.minimum_cut(graph, _SOURCE, _SINK)
        return {
            node: record
            for node, record in records.items()
            if record and (node, "in") in before and (node, "out") not in before
        }

    def _recomputed_from(self, index: int, node: Node) -> Sequence[Node] | None:
        """The node's operands, unless it must be read once the slots before `index` have run."""
        local = self.roles.role[node] is Role.LOCAL and node not in self.roles.kept
        home = self.placement.home.get(node)
        here = home is None or (home >= index and node not in self.roles.exact)
        return self.roles.operands(node) if local and here else None

    def _record(self, index: int, node: Node) -> Record | None:
        """Where the node would lie if this slot stored it."""
        if self.placement.home.get(node) != index:
            return None
        dtype = self.roles.precision[node]
        for record in self.placement.records[node]:
            if record.slot == index and record.target.itemsize >= dtype.itemsize:
                return record
        return Record(index, Target(node, dtype))

    def _cost(self, index: int, node: Node, record: Record | None, readers: set[int]) -> int | None:
        """The price of later slots starting from this node, or None if they cannot."""
        if record is None and self._recomputed_from(index, node) is not None:
            return None
        dtype = (record and record.target.dtype) or self.roles.precision[node]
        price: float = len(readers)
        if record is not None and (index, record.target) not in self.used:
            price += 1  # it would not be written otherwise
        if not self.slots[index].backward and self.slots[max(readers)].backward:
            price += self.memory_price
        quarters = 4 * price  # the minimum cut is exact only on integers
        return round(quarters * _typical_elements(node) * dtype.itemsize)


def _typical_elements(node: Node) -> int:
    """The actual token count plays no part, so that all counts share their kernels."""
    return math.prod(size if isinstance(size, int) else _TYPICAL_TOKENS for size in node.shape)
