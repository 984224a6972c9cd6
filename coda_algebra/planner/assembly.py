"""From slots to steps: real values get dtypes again, and are rounded only where they are stored."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.build import make
from coda_algebra.ir.steps import VIEWS, Kind, Step, is_row_statistic
from coda_algebra.planner import reasons
from coda_algebra.planner.joint import Joint
from coda_algebra.planner.locality import pieces
from coda_algebra.planner.placement import Placement, Record, Slot, Target
from coda_algebra.planner.roles import Role
from coda_algebra.planner.storage import Traffic
from coda_algebra.rules import ROUTINE, reductions
from coda_algebra.rules.reals import without_casts

_KINDS: dict[str, Kind] = {
    "gemm": "gemm",
    "torch": "torch",
    "rows": "rows",
    "per row": "merge",
    "per column": "merge",
}


class Assembly:
    """Builds steps in order. `inputs` are those of both passes, in the user's dtypes."""

    def __init__(self, placement: Placement, joint: Joint, inputs: Sequence[Node]) -> None:
        self.placement, self.roles, self.joint = placement, placement.roles, joint
        self.inputs = {real: typed for typed, real in without_casts(inputs).items()}
        self.stored: dict[tuple[int, Target], Node] = {}
        self.names: dict[Node, str] = {}  # only those that come from the user's
        self.origins: dict[Node, str] = {}
        for real, typed in self.inputs.items():
            self._label(typed, real)

    def output(self, node: Node, base: Node, record: Record) -> Node:
        """Like `view`, for an output of a pass. A part of a buffer keeps its own name."""
        typed = self.view(node, base, record)
        if typed.op == "slice":
            self._label(typed, node)
        return typed

    def view(self, node: Node, base: Node, record: Record) -> Node:
        """The typed form of `node`, a view of `base`, which lies at `record`."""
        if node is not base:
            return ir.rebuild(node, [self.view(node.inputs[0], base, record)])
        if record.slot < 0:
            return self.inputs[base]
        whole = self.stored[record.slot, record.target]
        if record.columns is None:
            return whole
        return ir.reshape(make("slice", [whole], (1, *record.columns, 1)), base.shape)

    def step(self, index: int, traffic: Traffic) -> Step:
        builder = _StepBuilder(self, self.placement.slots[index], traffic)
        outputs = [builder.output(target) for target in traffic.writes]
        for target, output in zip(traffic.writes, outputs, strict=True):
            self.stored[index, target] = output
            self._label(output, target.node, self._form(target))
        in_memory = {*traffic.reads, *(target.node for target in traffic.writes)}
        for node, typed in builder.typed.items():
            if node not in in_memory:
                self._label(typed, node)
        maxima = [self.stored[record.slot, record.target] for record in traffic.maxima]
        used = set(ir.topological(outputs, stop=builder.inputs))
        inputs = dict.fromkeys([*(x for x in builder.inputs if x in used), *maxima])
        edges = tuple(inputs), tuple(dict.fromkeys(outputs))
        kind, rounded = _KINDS[builder.slot.work], tuple(builder.rounded)
        return Step(kind, *edges, self._reason(builder), builder.rules(), rounded)

    def _reason(self, builder: _StepBuilder) -> str:
        nodes = [target.node for target in builder.traffic.writes]
        if builder.slot.work == "rows":
            return reasons.why_rows(self.placement, builder.slot, nodes, self.joint)
        if builder.slot.work != "torch":
            return ""
        foreign = [x for x in builder.computed if self.roles.role[x] is Role.FOREIGN]
        return reasons.why_torch(self.roles, foreign or nodes)

    def _form(self, target: Target) -> str:
        """A suffix for a value that is stored otherwise than the user's program holds it."""
        node, dtype = target
        if dtype is None:
            return "_parts"
        usual = dtype == self.roles.precision[node] or node.op == "sum"
        return "" if usual else f"_{ir.dtype_name(dtype)}"

    def _label(self, typed: Node, real: Node, suffix: str = "") -> None:
        note = self.roles.notes[real]
        if note.name:
            self.names.setdefault(typed, note.name + suffix)
        if note.origin:
            self.origins.setdefault(typed, note.origin)


class _StepBuilder:
    def __init__(self, assembly: Assembly, slot: Slot, traffic: Traffic) -> None:
        self.assembly, self.roles, self.slot, self.traffic = assembly, assembly.roles, slot, traffic
        self.inputs: dict[Node, None] = {}
        self.rounded: list[Node] = []
        self.typed: dict[Node, Node] = {}
        self.loaded: set[Node] = set()
        roots = [target.node for target in traffic.writes]
        ends = ir.Where(lambda x: x in slot.accumulators or self._source(x) is not None)
        # A later step must find that a tile agrees with its maximum, so both start from the same
        # values: rounded where that step reads them, and exact where it computes them again.
        maxima = [node for node in roots if node.op == "max" and is_row_statistic(node)]
        compared = set(ir.topological(maxima, stop=ends)).intersection(traffic.cut)
        tiles = {x.node: x for x in traffic.writes if x.dtype not in (None, self.roles.working)}
        for node in ir.topological(roots, stop=ends):
            self.typed[node] = self._value(node)
            if node in compared and node in tiles and node.dtype.is_floating_point:
                self.typed[node] = self.output(tiles[node])
                self.rounded.append(self.typed[node])

    @property
    def computed(self) -> list[Node]:
        return [node for node in self.typed if node not in self.loaded]

    def _source(self, node: Node) -> Node | None:
        """The stored value that the node is loaded from."""
        if node in self.traffic.reads:
            return node
        if self.slot.work == "torch" or self.roles.role[node] is Role.VIEW:
            base = self.roles.base(node)
            return base if base in self.traffic.reads else None
        return None

    def _value(self, node: Node) -> Node:
        if node in self.slot.accumulators:
            return self._accumulator(node)
        if (base := self._source(node)) is not None:
            self.loaded.add(node)
            return self._input(node, base, self.traffic.reads[base])
        dtype = self.roles.working
        if self.slot.work == "torch":
            floats = [x for x in (node, *node.inputs) if x.dtype.is_floating_point]
            dtype = self.roles.precision[floats[0]] if floats else dtype
            if node.op in VIEWS:
                return ir.rebuild(node, [self.typed[node.inputs[0]]])
        if node.op == "const" and node.dtype.is_floating_point:
            return ir.const(node.attrs[0], self.roles.working)
        operands = [_as(self.typed[x], dtype) for x in node.inputs]
        if node.op == "cast" and node.dtype.is_floating_point:
            return ir.cast(operands[0], dtype)
        return ir.matmul(*operands) if node.op == "matmul" else ir.rebuild(node, operands)

    def _input(self, node: Node, base: Node, record: Record) -> Node:
        typed = self.assembly.view(node, base, record)
        self.inputs[typed] = None
        return typed

    def _accumulator(self, node: Node) -> Node:
        if node.op == "add":
            return ir.add(*map(self._accumulator, node.inputs))
        dtype, operands = self.roles.operand_dtype(node), []
        for x in node.inputs:
            base = self.roles.base(x, dtype)
            operands.append(self._input(x, base, self.traffic.operands[Target(base, dtype)]))
        return ir.matmul(*operands)

    def output(self, target: Target) -> Node:
        node, typed = target.node, self.typed[target.node]
        if target.dtype is None or (typed in self.rounded and typed.dtype == target.dtype):
            return typed
        if len(pieces(node)) > 1 and node not in self.loaded:
            return ir.cat([ir.cast(self.typed[x], target.dtype) for x in node.inputs], 1)
        result = ir.cast(typed, target.dtype)
        if result in self.inputs or result.op in ("sum", "max"):
            return make("cast", [result], dtype=target.dtype)
        return result

    def rules(self) -> tuple[str, ...]:
        products = [x for node in self.slot.accumulators for x in self.roles.products(node)]
        rules = [rule for node in self.computed + products for rule in self.roles.notes[node].rules]
        rules += [reductions.splitting(x) for x, dtype in self.traffic.writes if dtype is None]
        return tuple(dict.fromkeys(rule.name for rule in rules if rule not in ROUTINE))


def _as(node: Node, dtype: torch.dtype) -> Node:
    return ir.cast(node, dtype) if node.dtype.is_floating_point else node
