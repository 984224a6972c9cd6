"""Which groups of a GEMM's accumulator each element of an epilogue needs.

The accumulator is divided into aligned groups, such as pairs or heads. An element that needs one
group is local, since tiles hold whole groups. A reduction across groups is a statistic, which is
known only after its per-tile partials are merged.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from coda_algebra import ir
from coda_algebra.ir import Node, Size
from coda_algebra.ir.primitives import is_natural_power
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.proofs.algebra import indices
from coda_algebra.proofs.algebra.display import show
from coda_algebra.proofs.algebra.terms import Atom
from coda_algebra.proofs.algebra.walk import (
    Index,
    Pieces,
    Steps,
    Walk,
    broadcast_index,
    from_sympy,
    variables_of,
)

MAX_GROUP = 256
"""The widest tile of a GEMM, and so the largest group of fixed size."""


class Mix(enum.Flag):
    """How a value depends on statistics s and on what varies within a tile, t."""

    ENTANGLED = 0
    SEPARABLE = enum.auto()  # a sum of terms f(s) * g(t), so s can leave a sum over t
    SUM = enum.auto()  # f(s) + g(t)
    PRODUCT = enum.auto()  # f(s) * g(t)
    PURE = SEPARABLE | SUM | PRODUCT


@dataclass(frozen=True)
class Footprint:
    """What one element needs."""

    groups: Mapping[Index, Index] = field(default_factory=dict)
    """The groups that it reads directly, each with one of the elements read."""
    varying: frozenset[Atom] = frozenset()
    """The index variables that it depends on other than through a statistic."""
    statistic: frozenset[Atom] | None = None
    """The index variables of the statistics that it uses, if it uses any."""
    waits_for: str = ""
    """A statistic that is not given, in words."""
    mix: Mix = Mix.PURE
    upstream: bool = False
    """Whether it uses the gradient of a local output."""
    fault: str = ""
    """Why it cannot be computed tile by tile."""

    @property
    def is_mixed(self) -> bool:
        """Whether it is a tile's value that needs a statistic."""
        return self.statistic is not None and bool(self.groups or self.varying - self.statistic)


def joined(parts: Iterable[Footprint], mix: Mix = Mix.ENTANGLED) -> Footprint:
    """The footprint of a function of several values. `mix` applies if the result is mixed."""
    listed = list(parts)
    statistics = [part.statistic for part in listed if part.statistic is not None]
    result = Footprint(
        {group: element for part in listed for group, element in part.groups.items()},
        frozenset().union(*(part.varying for part in listed)),
        frozenset().union(*statistics) if statistics else None,
        next((part.waits_for for part in listed if part.waits_for), ""),
        upstream=any(part.upstream for part in listed),
        fault=next((part.fault for part in listed if part.fault), ""),
    )
    return replace(result, mix=mix) if result.is_mixed and result.waits_for else result


def _mix(node: Node, operands: Sequence[Footprint]) -> Mix:
    """Which ways of taking the statistics apart from the tile survive one op."""
    common = Mix.PURE
    for operand in operands:
        common &= operand.mix
    if node.op in ("neg", "cast", "detach") or (node.op == "mul" and not node.inputs[1].shape):
        return common
    if node.op in ("add", "mul", "matmul"):
        return common & (Mix.SEPARABLE | (Mix.SUM if node.op == "add" else Mix.PRODUCT))
    if node.op == "where" and not operands[0].waits_for:
        return common & Mix.SEPARABLE
    # An element is the maximum if it is its tile's, and that is the row's: so argmax merges.
    if node.op == "eq" and node.inputs[1].op == "max" and node.inputs[1].inputs == node.inputs[:1]:
        return common & (Mix.PRODUCT | Mix.SEPARABLE)
    if node.op == "or" and node.inputs[1].op == "ne" and len(set(node.inputs[1].inputs)) == 1:
        return common  # a test for NaN, which no real number passes
    if node.op == "where" and not any(branch.waits_for for branch in operands[1:]):
        return common & (Mix.PRODUCT | Mix.SEPARABLE)
    if (node.op == "exp" and Mix.SUM in common) or (node.op == "pow" and Mix.PRODUCT in common):
        return Mix.PRODUCT | Mix.SEPARABLE
    if node.op == "log" and Mix.PRODUCT in common:
        return Mix.SUM | Mix.SEPARABLE
    return common & Mix.SEPARABLE if is_natural_power(node) else Mix.ENTANGLED


class Footprints(Walk):
    """Footprints for one choice of group sizes.

    Only the nodes in `active` depend on the accumulator. In a backward pass, `cotangents` maps
    each cotangent to its output, whose tile it shares, and the forward's statistics are given.
    """

    def __init__(
        self,
        accumulator: Node,
        group: Sequence[Size],
        active: Collection[Node],
        cotangents: Mapping[Node, Node],
        name: str,
    ) -> None:
        super().__init__()
        self.accumulator, self.group, self.active = accumulator, group, active
        self.cotangents, self.name = cotangents, name
        self.running = False
        """Whether a reduction uses another's result, as a sum of exp(x - max(x)) does."""

    def is_small(self, size: Size) -> bool:
        """Whether one tile can hold a whole axis of this size."""
        fixed = isinstance(size, int) and size <= MAX_GROUP and size not in self.accumulator.shape
        return fixed or size == 1 or size in self.group

    def named(self, element: Index, spanned: frozenset[Atom] = frozenset()) -> str:
        positions = (":" if position.free & spanned else show(position) for position in element)
        return f"{self.name}[{', '.join(positions)}]"

    def spread(self, shape: ir.Shape, index: Index, used: frozenset[Atom]) -> Size | None:
        """The size of a long axis along which the same groups are needed again and again."""
        axes = zip(shape, index, strict=True)
        repeats = (n for n, i in axes if i.free and i.free.isdisjoint(used))
        return next((size for size in repeats if not self.is_small(size)), None)

    def _element(self, node: Node, index: Index) -> Steps:
        if node is self.accumulator:
            sizes = map(from_sympy, self.group)
            group = tuple(indices.divide(i, n)[0] for i, n in zip(index, sizes, strict=True))
            return Footprint({group: index}, variables_of(index))
        if node in self.cotangents:
            output = yield self.cotangents[node], index
            fault = output.fault and "needs the gradient of an output that lies in no one tile"
            upstream = bool(output.groups) or output.is_mixed
            return Footprint(output.groups, variables_of(index), upstream=upstream, fault=fault)
        if node not in self.active:
            return Footprint(varying=variables_of(index))
        if not ir.is_elementwise(node.op):
            return (yield from getattr(self, f"_{node.op}")(node, index))
        operands = []
        for operand in node.inputs:
            operands.append((yield operand, broadcast_index(index, operand.shape)))
        return self._combined(operands, _mix(node, operands))

    def _combined(self, operands: Sequence[Footprint], mix: Mix = Mix.ENTANGLED) -> Footprint:
        result = joined(operands, mix)
        if len(result.groups) < 2 or result.fault:
            return result
        own, foreign = list(result.groups.values())[:2]
        fault = f"needs {self.named(own)} and also the tile that holds {self.named(foreign)}"
        return replace(result, fault=fault)

    def _opaque(self, node: Node, index: Index) -> Steps:
        yield from ()
        return Footprint(fault=f"comes from {node.attrs[0]}, which may need every tile")

    def _any_part(self, parts: Sequence[Node], axis: int, index: Index) -> Steps:
        yield from ()
        return Footprint(fault="comes from a part of a cat that depends on the sizes")

    def _sum(self, node: Node, index: Index) -> Steps:
        extents = [node.inputs[0].shape[axis] for axis in node.attrs[0]]
        return self._reduced(node, index, extents, (yield from self._reduction(node, index)))

    _max = _sum

    def _matmul(self, node: Node, index: Index) -> Steps:
        def times(*operands: Footprint) -> Footprint:
            return self._combined(operands, _mix(node, operands))

        pieces = yield from self._products(node, index, times)
        return self._reduced(node, index, node.inputs[0].shape[-1:], pieces)

    def _gather(self, node: Node, index: Index) -> Steps:
        """A gather is a sum over the axis, in which all terms but one are zero."""
        (source, selector), (axis,) = node.inputs, node.attrs
        chosen = yield selector, broadcast_index(index, selector.shape)

        def term(inner: Index) -> Steps:
            element = yield source, broadcast_index(with_size(index, axis, *inner), source.shape)
            mix = Mix.ENTANGLED if chosen.waits_for else element.mix
            return self._combined([element, chosen], mix)

        extent = source.shape[axis : axis + 1]
        return self._reduced(node, index, extent, (yield from self.over(extent, index, term)))

    def _reduced(
        self, node: Node, index: Index, extents: Sequence[Size], pieces: Pieces
    ) -> Footprint:
        terms = [term for _, term in pieces]
        separable = node.op != "max" and all(Mix.SEPARABLE in term.mix for term in terms)
        every = joined(terms, Mix.SEPARABLE if separable else Mix.ENTANGLED)
        bound = frozenset(variable for region, _ in pieces for variable in region.variables)
        across = len(every.groups) > 1 or any(bound & variables_of(group) for group in every.groups)
        if not across and (every.groups or all(map(self.is_small, extents))):
            return replace(every, varying=every.varying - bound)
        element = next(iter(every.groups.values()), None)
        reads = every.waits_for
        if element or every.upstream:
            tensor = self.named(element, bound) if element else "an output's gradient"
            reads = f"the other tiles of {tensor}"
        needed = Mix.SEPARABLE if node.op != "max" else Mix.SUM | Mix.PRODUCT
        fault = every.fault
        if any(not term.mix & needed for term in terms):
            fault = fault or f"reduces values that each need {every.waits_for}"
        used = frozenset().union(*map(variables_of, every.groups.values()))
        if element and (size := self.spread(node.shape, index, used)) is not None:
            fault = fault or f"is one of {size} that each need {reads}"
        self.running |= any(term.is_mixed and term.waits_for for term in terms)
        given = bool(self.cotangents) and not every.upstream
        waits_for = "" if given else reads
        return Footprint(
            {}, frozenset(), variables_of(index), waits_for, upstream=every.upstream, fault=fault
        )
