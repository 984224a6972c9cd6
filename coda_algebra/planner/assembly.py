"""From slots to steps: real values get dtypes again, and are rounded only where they are stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.build import make
from coda_algebra.ir.steps import VIEWS, Kind, Step, is_row_statistic, running_max
from coda_algebra.planner.dependence import Where
from coda_algebra.planner.placement import Placement, Record, Slot, Target
from coda_algebra.planner.roles import Role, pieces, why_foreign
from coda_algebra.planner.storage import Traffic
from coda_algebra.rules import ROUTINE, reductions

_KINDS: dict[str, Kind] = {
    "gemm": "gemm",
    "torch": "torch",
    "rows": "rows",
    "per row": "merge",
    "per column": "merge",
}


class Assembly:
    """Builds steps in order. `inputs` maps each real input to the one with the user's dtype."""

    def __init__(self, placement: Placement, inputs: Mapping[Node, Node]) -> None:
        self.placement, self.roles, self.inputs = placement, placement.roles, inputs
        self.stored: dict[tuple[int, Target], Node] = {}
        self.names: dict[Node, str] = {}
        self.origins: dict[Node, str] = {}
        self.counts: Counter[str] = Counter()
        for real, typed in inputs.items():
            self.label(typed, real)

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
            self.names.setdefault(output, self._name(target, builder.slot))
            self.label(output, target.node)
        for node, typed in builder.typed.items():
            if (
                all(target.node is not node for target in traffic.writes)
                and node not in traffic.reads
            ):
                self.label(typed, node)
        maxima = [self.stored[record.slot, record.target] for record in traffic.maxima]
        used = set(ir.topological(outputs, stop=builder.inputs))
        inputs = dict.fromkeys([*(x for x in builder.inputs if x in used), *maxima])
        edges = tuple(inputs), tuple(dict.fromkeys(outputs))
        kind, rounded = _KINDS[builder.slot.work], tuple(builder.rounded)
        return Step(kind, *edges, builder.reason(), builder.rules(), rounded)

    def _name(self, target: Target, slot: Slot) -> str:
        """The user's name, and the form if that is unusual; or else what the value is."""
        node, dtype = target
        if name := self.roles.notes[node].name:
            if dtype is None or (dtype != self.roles.precision[node] and node.op != "sum"):
                return f"{name}_{ir.dtype_name(dtype) if dtype else 'parts'}"
            return name
        if node.op in ("sum", "max"):
            stem = "sumexp" if running_max(node) else node.op
        else:
            stem = "acc" if node in slot.accumulators else "t"
        stem = f"d{stem}" if slot.backward else stem
        self.counts[stem] += 1
        return f"{stem}{self.counts[stem]}"

    def name_stacked(self, gradients: Sequence[Node], typed: Sequence[Node]) -> None:
        """Name a buffer that holds several gradients after them all, as in `dq_dk_dv_weight`."""
        members: dict[Node, list[list[str]]] = {}
        for real, node in zip(gradients, typed, strict=True):
            if node.op == "slice" and (name := self.roles.notes[real].name):
                members.setdefault(node.inputs[0], []).append(name.split("_"))
        for buffer, names in members.items():
            suffix: list[str] = []
            while all(len(name) > 1 and name[-1] == names[0][-1] for name in names):
                suffix, names = [names[0][-1], *suffix], [name[:-1] for name in names]
            self.names[buffer] = "_".join([*(word for name in names for word in name), *suffix])

    def label(self, typed: Node, real: Node) -> None:
        note = self.roles.notes[real]
        if note.name:
            self.names.setdefault(typed, note.name)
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
        ends = Where(lambda x: x in slot.accumulators or self._source(x) is not None)
        # Whoever reads a stored tile with its maximum must find that the two agree.
        maxima = [node for node in roots if node.op == "max" and is_row_statistic(node)]
        compared = set(ir.topological(maxima, stop=ends))
        compared = compared if slot.accumulators else compared & self.roles.exact
        tiles = {x.node: x for x in traffic.writes if x.dtype not in (None, self.roles.working)}
        for node in ir.topological(roots, stop=ends):
            self.typed[node] = self._value(node)
            if node in compared and node in tiles and node.dtype.is_floating_point:
                self.typed[node] = self.output(tiles[node])
                self.rounded.append(self.typed[node])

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
        computed = [node for node in self.typed if node not in self.loaded]
        computed += [x for node in self.slot.accumulators for x in self.roles.products(node)]
        rules = [rule for node in computed for rule in self.roles.notes[node].rules]
        for node, dtype in self.traffic.writes:
            if dtype is None:
                rules.append(reductions.splitting(node, bool(running_max(node))))
        return tuple(dict.fromkeys(rule.name for rule in rules if rule not in ROUTINE))

    def reason(self) -> str:
        """Why the step is no GEMM's epilogue, and what would make it one."""
        roles, nodes = self.roles, [target.node for target in self.traffic.writes]
        if self.slot.work == "torch":
            own = [x for x in self.typed if x not in self.loaded and roles.role[x] is Role.FOREIGN]
            wide = "the product is not in 16 bits like the region's others; in their dtype it fuses"
            reasons = (wide if x in roles.slow else why_foreign(x) for x in own or nodes)
            return "; ".join(dict.fromkeys(reasons))
        if self.slot.work != "rows":
            return ""
        needs = [roles.needs[node] for node in nodes]
        if all(roles.base(node).op == "input" for node in nodes):
            return "it casts an input for a GEMM; an input in the GEMM's dtype needs no pass"
        placement = self.assembly.placement
        makers = (placement.slots[placement.home[x]] for need in needs for x in need.near)
        if not any(slot.backward == self.slot.backward for slot in makers):
            return (
                "it starts from values in memory, which no GEMM of this region holds in registers;"
                " compiling it together with the GEMM that makes them would fuse it"
            )
        if any(
            roles.role[x] in (Role.ROW_STATISTIC, Role.COLUMN_STATISTIC)
            for n in needs
            for x in n.far
        ):
            return (
                "it needs a statistic of whole rows or columns of a GEMM's result, which is"
                " complete only after that GEMM; a row scale that only feeds another GEMM fuses"
            )
        return "it combines tiles that no single GEMM holds; tiles of one shape and width fuse"


def _as(node: Node, dtype: torch.dtype) -> Node:
    return ir.cast(node, dtype) if node.dtype.is_floating_point else node
