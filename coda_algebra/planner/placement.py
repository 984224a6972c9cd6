"""Put the GEMMs in order, and give each value that must be stored to the first step that can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Size
from coda_algebra.ir.steps import is_over_rows
from coda_algebra.planner.locality import pieces
from coda_algebra.planner.roles import STATISTICS, Needs, Role, Roles, in_rows
from coda_algebra.rules.matching import is_row_vector, width

Work = Literal["gemm", "torch", "rows", "per row", "per column"]
"""What a step does. The last two are the two kinds of merge."""


class Target(NamedTuple):
    """A value to store. Without a dtype, it is a reduction to store as partials."""

    node: Node
    dtype: torch.dtype | None

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize if self.dtype else 0


class Record(NamedTuple):
    """Where a value lies: in a target of some slot, or in a range of that target's columns."""

    slot: int
    target: Target
    columns: tuple[int, int] | None = None


@dataclass
class Slot:
    """A step in the making."""

    work: Work
    rows: Size
    backward: bool
    looped: bool
    accumulators: list[Node] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)


class Placement:
    """Slots in the order in which they run, the forward's and then the backward's."""

    def __init__(self, roles: Roles, nodes: Sequence[Node], merged: Collection[Node]) -> None:
        self.roles = roles
        self.merged = merged  # row statistics that only a merge step may read as partials
        self.slots: list[Slot] = []
        self.records: defaultdict[Node, list[Record]] = defaultdict(list)
        self.home: dict[Node, int] = {}  # the first slot that could store a tile, for later ones
        self.pinned: dict[Target, Node] = {}  # recomputed in the epilogue of this accumulator
        self.inside: dict[Target, tuple[Target, int]] = {}  # a piece, within a join from a column
        self.after: dict[Node, frozenset[Node]] = {}  # the accumulators that a node comes from
        for node in nodes:
            own = [node] if roles.role[node] is Role.ACCUMULATOR else []
            self.after[node] = frozenset(own).union(*(self.after[x] for x in node.inputs))
            if node.op == "input":
                self.records[node].append(Record(-1, Target(node, roles.precision[node])))
        self._pending: dict[Target, None] = {}
        self._backward = False

    def begin_backward(self) -> None:
        """Slots added from now on belong to the backward."""
        self._backward = True

    def operands(self, accumulator: Node) -> list[Target]:
        """What must be in memory before a GEMM starts."""
        dtype, products = self.roles.operand_dtype(accumulator), self.roles.products(accumulator)
        return [Target(self.roles.base(x, dtype), dtype) for p in products for x in p.inputs]

    def find(self, node: Node, before: int, dtype: torch.dtype | None = None) -> Record | None:
        """The latest record of a finished value: in `dtype`, or else the most exact one."""
        records = [r for r in self.records[node] if r.slot < before and r.target.dtype]
        if dtype is not None:
            records = [r for r in records if r.target.dtype == dtype]
        return max(records, key=lambda r: (r.target.itemsize, r.slot), default=None)

    def record(self, target: Target, before: int) -> Record:
        """Like `find`, for a value that is known to be stored."""
        record = self.find(target.node, before, target.dtype)
        assert record is not None, "every value is stored before its first reader"
        return record

    def partials(self, node: Node) -> Record | None:
        return next((r for r in self.records[node] if r.target.dtype is None), None)

    def place(
        self,
        accumulators: Iterable[Node],
        targets: Iterable[Target],
        nodes: Sequence[Node],
        *,
        looped: bool,
    ) -> None:
        """Add slots until all these are done. Any of the `nodes` may find a home in them."""
        waiting, self._pending = list(accumulators), dict.fromkeys(targets)
        while waiting or self._pending:
            choice = self._choose(waiting)
            if isinstance(choice, list):
                slot = Slot("gemm", choice[0].shape[0], self._backward, looped, choice)
            else:
                slot = Slot(*choice, self._backward, looped)
            self._fill(slot, nodes)
            waiting = [node for node in waiting if node not in slot.accumulators]

    # ---- Which step comes next ------------------------------------------------------------------

    def _choose(self, waiting: Sequence[Node]) -> list[Node] | tuple[Work, Size]:
        """A GEMM whose epilogue lacks nothing; or else other work that may supply what it lacks."""
        ready = self._ready(waiting)
        lacking = [self._lacking(group) | self._unready_partners(group, waiting) for group in ready]
        for group, lacks in zip(ready, lacking, strict=True):
            if not lacks:
                return group
        startable = filter(self._can_start, self._pending)
        # A pass that rounds a loop's total goes first, since that frees the most memory.
        others = [self._work(x) for x in sorted(startable, key=self._reads_total, reverse=True)]
        for name in ("torch", "rows", "per row"):
            if work := next((work for work in others if work[0] == name), None):
                return work
        for group, lacks in zip(ready, lacking, strict=True):
            if not others or lacks <= {node for other in ready for node in other}:
                return group
        if not others and self.pinned:  # each of two epilogues waits for the other's operand
            self.pinned = {}
            return self._choose(waiting)
        if not others:
            raise RuntimeError(f"no step can store any of {[t.node for t in self._pending]}")
        return others[0]

    def _ready(self, waiting: Sequence[Node]) -> list[list[Node]]:
        """The accumulators whose operands are stored, in groups that share the left ones."""
        groups: dict[object, list[Node]] = {}
        for node in waiting:
            if all(map(self._is_stored, self.operands(node))):
                shared = tuple(product.inputs[0] for product in self.roles.products(node))
                groups.setdefault((shared, self.roles.operand_dtype(node)), []).append(node)
        # A GEMM that no other follows goes first, so that its operands can be freed early.
        followed = {x for node in waiting for x in self.after[node] if x is not node}
        return sorted(groups.values(), key=lambda group: not followed.isdisjoint(group))

    def _reads_total(self, target: Target) -> bool:
        return any(map(is_over_rows, self.roles.kept & self.roles.needs[target.node].far))

    def _is_stored(self, target: Target) -> bool:
        whole = self.inside.get(target, (target, 0))[0]
        found = self.find(target.node, len(self.slots), target.dtype)
        return found is not None and whole not in self._pending

    def _lacking(self, group: Sequence[Node]) -> set[Node]:
        """What the GEMM's epilogue could use, if other steps ran first."""
        lacks: set[Node] = set()
        for target in self._pending:
            needs = self._needs(target)
            if self._suits(target, group):
                missing = {x for x in needs.near if x not in group and x not in self.home}
                missing |= {x for x in needs.far if not self._available(x, "gemm")}
                if all(self.after[x].isdisjoint(group) for x in missing):
                    lacks |= missing
        return lacks

    def _unready_partners(self, group: Sequence[Node], waiting: Sequence[Node]) -> set[Node]:
        """The weights, still to be cast, of products that could share the group's operand."""
        partners = (x for x in waiting if x.op == "matmul" and x.inputs[0] is group[0].inputs[0])
        weights = (self.operands(x)[1] for x in partners)
        return {w.node for w in weights if not self._is_stored(w) and not self.after[w.node]}

    def _work(self, target: Target) -> tuple[Work, Size]:
        """The kind of step, other than a GEMM, that can store a target, and its rows."""
        node, role = target.node, self.roles.role[target.node]
        if self.roles.is_constant_row(node):
            return "per column", 1
        unshaped = not in_rows(node) or node in self.roles.generated
        if role is Role.FOREIGN or unshaped:
            return "torch", 0
        if target.dtype is None:
            (x,) = node.inputs
            return "per row" if is_row_vector(x) else "rows", x.shape[0]
        far = self._needs(target).far
        if node.shape[0] == 1 and any(self.roles.role[x] is Role.COLUMN_STATISTIC for x in far):
            return "per column", 1
        return "per row" if is_row_vector(node) else "rows", node.shape[0]

    # ---- What a step can take -------------------------------------------------------------------

    def _needs(self, target: Target) -> Needs:
        if target.dtype is not None and self.roles.role[target.node] in STATISTICS:
            return Needs(far=frozenset([target.node]))
        needs = self.roles.needs[target.node]
        if target in self.pinned:
            return needs._replace(near=needs.near | {self.pinned[target]})
        return needs

    def _available(self, node: Node, work: Work) -> bool:
        """Whether the next step can get at something that it does not compute itself."""
        role, now = self.roles.role[node], len(self.slots)
        if work == "torch" or self.roles.is_read(node):
            base = self.roles.base(node)
            dtype = None if base in self.roles.kept else self.roles.precision[base]
            return self.find(base, now, dtype) is not None
        if role is Role.ACCUMULATOR:
            return self.home.get(node, now) < now
        if self.find(node, now):
            return True
        record = self.partials(node)
        if record is None or record.slot >= now:
            return False
        if role is Role.COLUMN_STATISTIC:
            return work == "per column"
        return work == "per row" or node not in self.merged

    def _can_start(self, target: Target, own: Collection[Node] = ()) -> bool:
        """Whether a step without a GEMM, which already computes `own`, can store a target."""
        needs, (work, _) = self._needs(target), self._work(target)
        if not all(x in self.home for x in needs.near):
            return False
        return all(self._available(x, work) or self.roles.base(x) in own for x in needs.far)

    def _suits(self, target: Target, group: Sequence[Node]) -> bool:
        """Whether a target has the shape of this GEMM's epilogue, and a reason to be in it."""
        node, needs, rows = target.node, self._needs(target), group[0].shape[0]
        if node in group:
            return True
        if needs.near.isdisjoint(group) or self._work(target)[1] != rows:
            return False
        if (rows == 1 and self.roles.tall) or not self.roles.kept.isdisjoint(group):
            return False
        widths, parts = {width(x) for x in group}, pieces(node)
        apart = [x for x in parts if self.roles.needs[x].near.isdisjoint(group)]
        if len(parts) > 1 and any(width(x) not in widths for x in apart):
            return False
        return all(self.roles.is_local(node, accumulator) for accumulator in group)

    def _fits(self, target: Target, group: Sequence[Node]) -> bool:
        needs = self._needs(target)
        near = all(x in group or x in self.home for x in needs.near)
        if not near or not self._suits(target, group):
            return False
        return all(self._available(x, "gemm") for x in needs.far)

    def _fill(self, slot: Slot, nodes: Sequence[Node]) -> None:
        index, roles, group = len(self.slots), self.roles, slot.accumulators
        if group:
            slot.targets = [target for target in self._pending if self._fits(target, group)]
            tiles = (x for x in nodes if x not in self.home and roles.storable(x))
            housed = [x for x in tiles if self._fits(Target(x, roles.precision[x]), group)]
        else:
            slot.targets = self._gather(slot.work, slot.rows)
            housed = self._tiles_on_the_way(slot) if slot.work == "rows" else []
        self.home |= dict.fromkeys([*group, *housed], index)
        self.slots.append(slot)
        for target in slot.targets:
            del self._pending[target]
            self.records[target.node].append(Record(index, target))
        for piece, (whole, start) in self.inside.items():
            if whole in slot.targets:
                span = start, start + width(piece.node)
                self.records[piece.node].append(Record(index, whole, span))

    def _tiles_on_the_way(self, slot: Slot) -> list[Node]:
        """The tiles without a home that a row kernel computes in order to store its targets."""
        roles, own = self.roles, [target.node for target in slot.targets]

        def ends(x: Node) -> bool:
            read = roles.role[x] is not Role.LOCAL or x in roles.kept
            return x in self.home or (read and x not in own)

        homeless = (x for x in ir.topological(own, stop=ir.Where(ends)) if x not in self.home)
        return [x for x in homeless if roles.storable(x) and x.shape[0] == slot.rows]

    def _gather(self, work: Work, rows: Size) -> list[Target]:
        """All that one step without a GEMM can take. Rows and torch steps build on their own."""
        alike = [target for target in self._pending if self._work(target) == (work, rows)]
        taken: list[Target] = []
        own: set[Node] = set()
        while more := [t for t in alike if t not in taken and self._can_start(t, own)]:
            taken += more
            if work == "torch":
                own.update(target.node for target in more)
            elif work == "rows":
                nodes = (t.node for t in more if t.node not in self.merged)
                own.update(x for x in nodes if self.roles.role[x] is Role.ROW_STATISTIC)
        return taken
