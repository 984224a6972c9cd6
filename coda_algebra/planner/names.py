"""Names for the stored values that the user did not name, made from the names around them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import VIEWS, is_over_rows, running_max, unrolled, viewed
from coda_algebra.planner.dependence import descendants
from coda_algebra.planner.schedule import Schedule
from coda_algebra.rules.matching import is_vector


def named(schedule: Schedule) -> Schedule:
    """The same schedule with a distinct name, such as `h_sumsq`, for every stored value.

    A value that fits no pattern gets a number.
    """
    namer = _Namer(schedule)
    names = namer.names
    unnamed = [node for node in schedule.stored if node not in names]
    # Tiles come first, since a reduction is named after its tile.
    for node in sorted(unnamed, key=lambda x: _bare(x).op in ("sum", "max")):
        if wish := namer.wish(node):
            names[node] = _unused(wish, names.values())
    counts: Counter[str] = Counter()
    for work in schedule.passes:
        for node in (x for step in unrolled(work.steps) for x in step.outputs if x not in names):
            stem = _stem(_bare(node)) if work is schedule.forward else f"d{_stem(_bare(node))}"
            counts[stem] += 1
            names[node] = _unused(f"{stem}{counts[stem]}", names.values())
    return replace(schedule, names=names | ir.name_nodes(schedule.stored, names))


def _stem(value: Node) -> str:
    if value.op in ("sum", "max"):
        return "sumexp" if running_max(value) else value.op
    return "acc" if value.op == "matmul" else "t"


def _stacked(schedule: Schedule) -> dict[Node, str]:
    """A name for each buffer that holds several gradients, such as `dq_dk_dv_weight`."""
    members: dict[Node, list[list[str]]] = {}
    for node in schedule.gradients:
        if node.op == "slice" and node in schedule.names:
            members.setdefault(node.inputs[0], []).append(schedule.names[node].split("_"))
    return {buffer: _with_one_ending(names) for buffer, names in members.items()}


def _with_one_ending(names: Sequence[list[str]]) -> str:
    """Join names, given as words. The last words that all share stand only once."""
    ending: list[str] = []
    while all(len(name) > 1 and name[-1] == names[0][-1] for name in names):
        ending.insert(0, names[0][-1])
        names = [name[:-1] for name in names]
    return "_".join([*(word for name in names for word in name), *ending])


def _bare(node: Node) -> Node:
    """The value of which the node is a view or a rounding."""
    while node.op in (*VIEWS, "cast", "detach"):
        node = node.inputs[0]
    return node


class _Namer:
    """Each method gives a name for one kind of value, or an empty one if it knows none."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.products = schedule, schedule.products
        stored = schedule.stored
        self.names = {x: x.attrs[0] for x in stored if x.op == "input"}
        self.names |= {**schedule.names, **_stacked(schedule)}
        self.stored = {_bare(node): node for node in reversed(stored)}  # each value's first form
        self.results = [viewed(node, stored) for node in schedule.results]
        self.in_results = set(ir.topological(self.results))
        self.in_forward = set(ir.topological(schedule.forward.outputs))
        self.from_cotangents = descendants(schedule.cotangents, ir.topological(stored))

    def wish(self, node: Node) -> str:
        value = _bare(node)
        if node in self.results:
            return f"out{self.results.index(node)}"  # as in `grad_out0`, its cotangent
        if value.op in ("sum", "max"):
            is_merged = value is not node and self.stored[value] is value
            return _joined(self._name(value), "merged") if is_merged else self._reduction(value)
        if value.op == "matmul":
            return self._accumulator(value)
        return self._gradient(value) if self._is_gradient(value) else self._operand(value)

    def _name(self, node: Node) -> str:
        value = _bare(node)
        return self.names.get(self.stored.get(value, value), "")

    def _reduction(self, value: Node) -> str:
        term = _bare(value.inputs[0])
        if top := running_max(value):
            return _joined(self._name(top.inputs[0]), "sumexp")
        if self._name(term) or value.op == "max":
            return _joined(self._name(term), value.op)
        if term.op == "pow" and term.attrs[0] == 2:
            return _joined(self._name(term.inputs[0]), "sumsq")
        return _joined(self._factor(term), "dot")

    def _factor(self, term: Node) -> str:
        """The first named tile among the factors of a product, or of a sum of products."""
        if term.op == "add":
            return self._factor(_bare(term.inputs[0]))
        tiles = [x for x in term.inputs if not is_vector(x)] if term.op == "mul" else []
        return next(filter(None, map(self._name, tiles)), "")

    def _accumulator(self, product: Node) -> str:
        left, weight = product.inputs
        if self._is_gradient(product):
            layer = "" if is_over_rows(product) else self._layer(weight)
            return f"d{layer}_in" if layer else ""
        if left.shape[0] == 1:
            return _joined(self._name(left), self._layer(weight))
        return _joined(self._layer(weight), "acc")

    def _operand(self, value: Node) -> str:
        if value.op == "mul" and is_vector(value.inputs[1]) and self._name(value.inputs[0]):
            return _joined(self._name(value.inputs[0]), "scaled")
        return _joined(self._only_layer(value), "in")

    def _is_gradient(self, value: Node) -> bool:
        """It reads a cotangent; or the forward makes it and no result needs it, as in a head."""
        if self.schedule.backward and value in self.in_forward:
            return value not in self.in_results
        return value in self.from_cotangents

    def _gradient(self, value: Node) -> str:
        """What the backward multiplies by a weight is the gradient of that weight's product."""
        if layer := self._only_layer(value):
            return f"d{layer}_acc"
        if value.op != "cat":
            return ""
        # Several weights read it, and their stacked gradient is named after them all.
        stacked = {x for x in self.products if is_over_rows(x) and value in map(_bare, x.inputs)}
        scaled = [x for x in self.stored if x.op == "mul" and _bare(x.inputs[0]) in stacked]
        gradients = [*scaled, *(x for x in self.stored if x in stacked)]
        return _joined(self._name(gradients[0]).removesuffix("_weight"), "acc") if gradients else ""

    def _layer(self, weight: Node) -> str:
        return self._name(weight).removesuffix("_weight") if _bare(weight).op == "input" else ""

    def _only_layer(self, value: Node) -> str:
        """The layer that multiplies the value's rows, if there is just one."""
        by_rows = [x for x in self.products if not is_over_rows(x)]
        layers = {self._layer(x.inputs[1]) for x in by_rows if _bare(x.inputs[0]) is value}
        return layers.pop() if len(layers) == 1 else ""


def _joined(*words: str) -> str:
    return "_".join(word.rstrip("_") for word in words) if all(words) else ""


def _unused(wish: str, taken: Iterable[str]) -> str:
    """`wish`, with a number after it if it is taken."""
    name, number, used = wish, 1, set(taken)
    while name in used:
        number += 1
        name = f"{wish}_{number}"
    return name
