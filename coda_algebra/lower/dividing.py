"""A step that no one kernel takes becomes several, so that as little as possible runs unfused."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Size
from coda_algebra.ir.steps import Kind, Step, is_row_statistic
from coda_algebra.lower.choosing import Lowered
from coda_algebra.lower.flat import Refused
from coda_algebra.lower.head_rows import HeadRows, layouts
from coda_algebra.lower.segments import linked

Outputs = tuple[Node, ...]
Takes = Callable[[Step], bool]
"""Whether a generated kernel or cuBLAS runs a step."""


@dataclass(frozen=True)
class Part(Step):
    """Some of the work of a `whole` step."""

    whole: Step = field(kw_only=True)


class Division(NamedTuple):
    """The parts in order. `results` has the outputs that none of them stores as it is."""

    parts: list[Part]
    results: dict[Node, Node]  # each as a view, a join or a small sum of what they store
    is_fused: bool  # if not, PyTorch runs the last part


def divided(step: Step, lower: Callable[[Step], Lowered]) -> Division | None:
    """None if all of the step would still run unfused, as a region of float32 products does."""
    is_wide = any(x.op == "matmul" and x.dtype.itemsize > 2 for x in step.body)
    if is_wide or step.kind == "merge" or step.finish or isinstance(step, Part):
        return None
    divider = _Divider(step, functools.cache(lambda part: not isinstance(lower(part), Refused)))
    for outputs in _inseparable(step):
        divider.place(outputs)
    return divider.division()


def _inseparable(step: Step) -> list[Outputs]:
    """Outputs stay together if they share a product, or a value that must agree with a maximum."""
    given = set(step.inputs)
    compared = ir.topological([x for x in step.body if x.op == "max"], stop=given)
    ties = {x for x in compared if x.shape[:1] != (1,) and ir.product(x.shape[1:]) != 1}
    ties.update(x for x in step.body if x.op in ("matmul", "max"))
    ties -= given
    own = [ties.intersection(ir.topological([x], stop=given)) for x in step.outputs]
    return [tuple(group) for group in linked(step.outputs, own)]


def _part(step: Step, outputs: Outputs, given: Container[Node]) -> Part:
    nodes = ir.topological(outputs, stop=given)
    multiplies = any(x.op == "matmul" and x not in given for x in nodes)
    inputs = tuple(x for x in nodes if x in given)
    kind: Kind = "gemm" if multiplies else "rows"
    outputs = tuple(dict.fromkeys(outputs))
    return Part(kind, inputs, outputs, rules=step.rules, rounded=step.rounded, whole=step)


class _Kernels:
    """Puts outputs into the first kernel that takes them. All start from the `given` values."""

    def __init__(self, step: Step, takes: Takes, given: Container[Node]) -> None:
        self.step, self.takes, self.given = step, takes, given
        self.parts: list[Part] = []

    def add(self, outputs: Outputs) -> bool:
        for i, earlier in enumerate([*(part.outputs for part in self.parts), ()]):
            if self.takes(part := _part(self.step, earlier + outputs, self.given)):
                self.parts[i : i + 1] = [part]
                return True
        return False


class _Divider:
    """The `first` kernels read the step's inputs, and the others also what those accumulate."""

    def __init__(self, step: Step, takes: Takes) -> None:
        self.step, self.takes, self.given = step, takes, set(step.inputs)
        self.first = _Kernels(step, takes, frozenset(step.inputs))
        self.later = _Kernels(step, takes, self.given) if step.kind == "gemm" else self.first
        self.by_head: dict[tuple[Size, int], tuple[HeadRows, _Kernels]] = {}
        self.unfused: list[Node] = []
        self.results: dict[Node, Node] = {}

    def place(self, outputs: Outputs) -> None:
        if self.first.add(outputs):
            return
        body = _part(self.step, outputs, self.given).body
        if any(x.op == "max" for x in body) or not self._store_accumulators(body, outputs):
            self.unfused += outputs
            return
        self.results |= {x: self._placed(x) for x in outputs if x not in self.given}

    def division(self) -> Division | None:
        kernels = self.first, self.later, *(kernels for _, kernels in self.by_head.values())
        parts = [part for x in dict.fromkeys(kernels) for part in x.parts]
        rest = [_part(self.step, tuple(self.unfused), self.given)] if self.unfused else []
        stored = {x for part in parts + rest for x in part.outputs}
        results = {x: result for x, result in self.results.items() if x not in stored}
        return Division(parts + rest, results, not rest) if parts else None

    def _store_accumulators(self, body: Sequence[Node], outputs: Outputs) -> bool:
        stored = tuple(x for x in _accumulators(body, outputs) if x not in self.given)
        if not all(self.takes(_part(self.step, (x,), self.first.given)) for x in stored):
            return False
        self.given.update(x for x in stored if self.first.add((x,)))
        return True

    def _placed(self, value: Node) -> Node:
        """Give a value to a kernel if one takes it, and return it in terms of what is stored."""
        if self.later.add((value,)):
            return value
        if value.op == "cat" and value.attrs[0] == 1:
            return ir.cat([self._piece(x) for x in value.inputs], 1)
        for layout in layouts(ir.topological([value], stop=self.given)):
            if layout not in self.by_head:
                rows = HeadRows(self.given, *layout)
                self.by_head[layout] = rows, _Kernels(self.step, self.takes, rows.inputs)
            rows, kernels = self.by_head[layout]
            with contextlib.suppress(Refused):
                stored, result = rows(value)
                if kernels.add((stored,)):
                    return result
        self.unfused.append(value)
        return value

    def _piece(self, value: Node) -> Node:
        """A piece that is in memory is joined as it lies, unless it is partials to merge."""
        source = _uncast(value, self.given)
        if source and is_row_statistic(source):
            return self._placed(ir.build.make("cast", [source]))
        return source or self._placed(value)


def _uncast(value: Node, given: Container[Node]) -> Node | None:
    """The given value that this one only widens and narrows again."""
    source, exact = value, (value.dtype, torch.float32)
    while source not in given and source.op == "cast" and source.dtype in exact:
        source = source.inputs[0]
    return source if source in given and source.dtype == value.dtype else None


def _accumulators(body: Sequence[Node], outputs: Outputs) -> list[Node]:
    """The sums of products that are outputs, and, unrounded, those that an epilogue starts from.

    One that is an output as well is read as it is stored, unless a term could cancel most of it.
    """
    sums: set[Node] = set()
    for node in body:
        if node.op == "matmul" or (node.op == "add" and sums.issuperset(node.inputs)):
            sums.add(node)
    used = (x for node in body if node not in sums for x in node.inputs if x in sums)
    terms = {x for node in body if node.op == "add" for x in node.inputs}
    wide = (y for x in used if (y := ir.cast(x, torch.float32)) in terms or x not in outputs)
    return list(dict.fromkeys([*(x for x in outputs if x in sums), *wide]))
