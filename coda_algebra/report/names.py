"""Names for the stored values that the user did not name, made from the names around them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import replace

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import VIEWS, running_max, viewed
from coda_algebra.planner import Schedule
from coda_algebra.report.contents import is_vector, products, stored_names

_NUMBERED = re.compile(r"d?(t|acc|sum|sumexp|max)\d+")
"""What the planner calls such a value."""


@functools.lru_cache(maxsize=256)
def with_readable_names(schedule: Schedule) -> Schedule:
    """The same schedule with `h_sumsq` for `sum1`, `up_acc` for `acc1`, and so on.

    A value that fits no pattern keeps its number.
    """
    namer = _Namer(schedule)
    written = set(schedule.region.graph.names.values())
    numbered = [x for x, name in namer.names.items() if x.inputs and _NUMBERED.fullmatch(name)]
    # Tiles come first, since a reduction is named after its tile.
    for node in sorted(numbered, key=lambda x: _bare(x).op in ("sum", "max")):
        if namer.names[node] not in written:
            namer.rename(node)
    return replace(schedule, names={**schedule.names, **namer.names})


def _bare(node: Node) -> Node:
    """The value of which the node is a view or a rounding."""
    while node.op in (*VIEWS, "cast", "detach"):
        node = node.inputs[0]
    return node


class _Namer:
    """Each method gives a name for one kind of value, or an empty one if it knows none."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.names = schedule, stored_names(schedule)
        self.stored = {_bare(node): node for node in reversed(self.names)}
        outputs = schedule.forward.outputs[: len(schedule.region.graph.outputs)]
        self.results = [viewed(node, self.names) for node in outputs]
        self.products = products(schedule)

    def rename(self, node: Node) -> None:
        value = _bare(node)
        if node in self.results:
            wish = f"out{self.results.index(node)}"  # as in `grad_out0`, its cotangent
        elif value.op in ("sum", "max"):
            is_merged = value is not node and value in self.names
            wish = _joined(self._name(value), "merged") if is_merged else self._reduction(value)
        elif value.op == "matmul":
            wish = self._accumulator(value)
        else:
            wish = self._gradient(value) if self._is_gradient(value) else self._operand(value)
        if wish:
            self.names[node] = _unused(wish, [*self.names.values(), *self.schedule.names.values()])

    def _name(self, node: Node) -> str:
        value = _bare(node)
        if value in self.stored:
            name = self.names[self.stored[value]]
        else:
            name = self.schedule.names.get(value, "")
        return "" if _NUMBERED.fullmatch(name) else name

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
            layer = self._layer(weight) if left.op != "permute" else ""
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
        forward, backward = self.schedule.forward, self.schedule.backward
        if backward is None:
            return False
        if value in ir.topological(forward.outputs):
            return value not in ir.topological(self.results)
        cotangents = set(backward.inputs[len(self.schedule.saved) :])
        return not cotangents.isdisjoint(ir.topological([value]))

    def _gradient(self, value: Node) -> str:
        """What the backward multiplies by a weight is the gradient of that weight's product."""
        if layer := self._only_layer(value):
            return f"d{layer}_acc"
        if value.op != "cat":
            return ""
        # Several weights read it, and their stacked gradient is named after them all.
        over_rows = [x for x in self.products if x.inputs[0].op == "permute"]
        stacked = {x for x in over_rows if value in map(_bare, x.inputs)}
        scaled = [x for x in self.stored if x.op == "mul" and _bare(x.inputs[0]) in stacked]
        gradients = [*scaled, *(x for x in self.stored if x in stacked)]
        return _joined(self._name(gradients[0]).removesuffix("_weight"), "acc") if gradients else ""

    def _layer(self, weight: Node) -> str:
        return self._name(weight).removesuffix("_weight") if _bare(weight).op == "input" else ""

    def _only_layer(self, value: Node) -> str:
        """The layer that multiplies the value's rows, if there is just one."""
        by_rows = [x for x in self.products if x.inputs[0].op != "permute"]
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
