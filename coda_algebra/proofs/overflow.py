"""Whether integers stay within their dtypes, by interval arithmetic.

The normal form takes integers to be unbounded. That is exact if they fit in every program that
memory can hold, and a printed condition if they fit at ordinary sizes and values. Otherwise the
program may mean them to wrap around, as a hash does, and nothing is proved.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import sympy
import torch

from coda_algebra import ir
from coda_algebra.ir import Graph, Node
from coda_algebra.ir.build import is_integer
from coda_algebra.ir.sizes import always_at_most, symbols_in
from coda_algebra.proofs.algebra.workspace import GaveUp
from coda_algebra.proofs.errors import at_users_line
from coda_algebra.proofs.specs import IGNORE_INDEX, Domain

Interval = tuple[Any, Any]
"""The least and the greatest value: exact numbers, or infinities."""


class _Scale(NamedTuple):
    """How large things are taken to be."""

    size: int
    real: float
    unbounded: float
    """An integer that is converted from a real with no known bound, such as a quotient."""


_MAX_ELEMENTS = 2**48
"""No memory holds a tensor with more."""
_ANY_SCALE = _Scale(_MAX_ELEMENTS, math.inf, math.inf)
_ORDINARY_SCALES = {4: _Scale(2**10, 4, 2**10), 8: _Scale(2**20, 4, 2**20)}
"""By the bytes of an integer. A product of three sizes fits."""
_EVERYTHING: Interval = (-math.inf, math.inf)
_HUGE = 2**256
_MAX_POWER = 64
_ROUNDED_UP = 1 + 1e-9
_SELECTIONS = ("reshape", "permute", "expand", "slice", "gather", "detach", "max")
_RANGES = {"sigmoid": (0, 1)} | dict.fromkeys(("tanh", "erf", "sin", "cos"), (-1, 1))


def conditions(graphs: Sequence[Graph], domains: Mapping[str, Domain]) -> list[str]:
    """What must be assumed of the integers that traced functions compute. May raise GaveUp."""
    origins = {x: graph.origins.get(x) for graph in graphs for x in graph.conduct.integers}
    doubtful = _exceeding([x for x in origins if x.dtype.itemsize >= 4], domains, _ANY_SCALE)
    for width, scale in _ORDINARY_SCALES.items():
        for node in _exceeding([x for x in doubtful if x.dtype.itemsize == width], domains, scale):
            raise GaveUp(at_users_line(_complaint(node), origins[node]))
    refuse_narrow_overflow(origins, domains)
    return sorted({f"{ir.dtype_name(node.dtype)} does not overflow" for node in doubtful})


def refuse_narrow_overflow(nodes: Iterable[Node], domains: Mapping[str, Domain]) -> None:
    """Give up unless each integer of 8 or 16 bits is known to fit."""
    narrow = [x for x in nodes if is_integer(x.dtype) and x.dtype.itemsize < 4]
    for node in _exceeding(narrow, domains, _ANY_SCALE):
        raise GaveUp(_complaint(node))


def _complaint(node: Node) -> str:
    return f"{node.op} in {node.dtype} may wrap around"


def _exceeding(nodes: Sequence[Node], domains: Mapping[str, Domain], scale: _Scale) -> list[Node]:
    if not nodes:
        return []
    bounds = _Bounds(ir.topological(nodes), domains, scale).of
    return [x for x in nodes if _hull(bounds[x] + _limits(x.dtype)) != _limits(x.dtype)]


def _limits(dtype: torch.dtype) -> Interval:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _hull(values: Iterable[Any]) -> Interval:
    ends = sorted(values)
    return ends[0], ends[-1]


def _times(a: Interval, b: Interval) -> Interval:
    return _hull(x * y if x and y else 0 for x, y in itertools.product(a, b))


def _magnitude(a: Interval) -> Interval:
    return max(a[0], -a[1], 0), max(-a[0], a[1])


def _power(a: Interval, exponent: Fraction) -> Interval:
    if exponent.denominator != 1 or abs(exponent) > _MAX_POWER:
        return _EVERYTHING
    if exponent < 0 and a[0] <= 0 <= a[1]:
        return _EVERYTHING
    ends = a if exponent.numerator % 2 else _magnitude(a)
    powers = ((x if abs(x) == math.inf else Fraction(x)) ** exponent.numerator for x in ends)
    return _hull(powers)


class _Bounds:
    """An interval for the elements of each node."""

    def __init__(self, order: Sequence[Node], domains: Mapping[str, Domain], scale: _Scale) -> None:
        self.domains, self.scale = domains, scale
        self.axes = set(symbols_in(size for node in order for size in node.shape))
        self.of: dict[Node, Interval] = {}
        for node in order:
            low, high = self._interval(node, [self.of[x] for x in node.inputs])
            self.of[node] = -self._capped(-low), self._capped(high)

    def _capped(self, high: Any) -> Any:
        """Keep an upper bound small enough to compute with. Only proven bounds must stay valid."""
        if high <= _HUGE:
            return max(high, -_HUGE)
        return math.inf if self.scale is _ANY_SCALE or high == math.inf else _HUGE

    def _interval(self, node: Node, operands: list[Interval]) -> Interval:
        if node.dtype == torch.bool:
            return 0, 1
        match node.op:
            case "input":
                return self._input(node)
            case "const":
                return self._constant(node.attrs[0])
            case "iota":
                return 0, self._count(node.shape)[1] - 1
            case "add":
                return operands[0][0] + operands[1][0], operands[0][1] + operands[1][1]
            case "mul":
                return _times(*operands)
            case "neg":
                return -operands[0][1], -operands[0][0]
            case "abs":
                return _magnitude(operands[0])
            case "pow":
                return _power(operands[0], node.attrs[0])
            case "exp" if operands[0][1] == math.inf:
                return 0, math.inf
            case "exp":
                return 0, math.exp(min(max(operands[0][1], 0), math.log(2 * _HUGE))) * _ROUNDED_UP
            case "log" if operands[0][0] >= 1:
                return 0, math.log(operands[0][1]) * _ROUNDED_UP
            case "maximum" | "minimum":
                return tuple(map(max if node.op == "maximum" else min, *operands))
            case "where":
                return _hull(self._branch(node, 1) + self._branch(node, 2))
            case "cat":
                return _hull(itertools.chain(*operands))
            case "sum" | "matmul":
                axes = node.attrs[0] if node.op == "sum" else [-1]
                count = self._count([node.inputs[0].shape[axis] for axis in axes])
                return functools.reduce(_times, operands, count)
            case "cast" if is_integer(node.dtype):
                cap = self.scale.unbounded
                return _hull(
                    math.copysign(cap, x) if math.isinf(x) else int(x) for x in operands[0]
                )
        if node.op in (*_SELECTIONS, "cast"):
            return operands[0]
        return _RANGES.get(node.op, _limits(node.dtype) if is_integer(node.dtype) else _EVERYTHING)

    def _input(self, node: Node) -> Interval:
        domain = self.domains.get(node.attrs[0], Domain())
        if node.dtype.is_floating_point:
            return -self.scale.real if -1 in domain.sign else 0, self.scale.real
        low, high = _limits(node.dtype)
        if domain.limit is None:
            return low, high
        return IGNORE_INDEX * domain.ignorable, min(self._constant(domain.limit)[1] - 1, high)

    def _count(self, sizes: Sequence[ir.Size]) -> Interval:
        return 0, min(self._constant(ir.product(sizes))[1], _MAX_ELEMENTS)

    def _constant(self, value: Any) -> Interval:
        if not isinstance(value, sympy.Expr):
            return (value, value) if abs(value) < math.inf else _EVERYTHING
        if value.is_Rational:
            return (Fraction(value.p, value.q),) * 2
        if value.is_Symbol:
            # A limit of labels that is no tensor's size is not bound by memory.
            return 1, self.scale.size if value in self.axes else max(self.scale.unbounded, 1)
        parts = [self._constant(part) for part in value.args]
        if value.is_Add:
            low, high = map(sum, zip(*parts, strict=True))
            return 0 if low < 0 and always_at_most(0, value) else low, high
        if value.is_Pow and value.exp.is_Integer:
            return _power(parts[0], Fraction(int(value.exp)))
        return functools.reduce(_times, parts) if value.is_Mul else _EVERYTHING

    def _branch(self, node: Node, which: int) -> Interval:
        """One branch of a `where`, given that a comparison of it chose it, as in a clamp."""
        test, branch = node.inputs[0], node.inputs[which]
        low, high = self.of[branch]
        if test.op not in ("lt", "le") or branch not in test.inputs:
            return low, high
        first = branch is test.inputs[0]
        other = self.of[test.inputs[first]]
        if first == (which == 1):
            return min(low, other[1]), min(high, other[1])
        return max(low, other[0]), max(high, other[0])
