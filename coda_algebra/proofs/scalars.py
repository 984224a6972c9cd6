"""Evaluating a small graph one scalar at a time, in numbers other than floats.

High precision confirms that a difference is not rounding error. z3's reals turn a graph into a
formula whose solutions are candidate counterexamples.
"""

from __future__ import annotations

import abc
import functools
import math
import operator
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import mpmath
import sympy
import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.constants import exact, is_rounded
from coda_algebra.ir.primitives import Call
from coda_algebra.ir.sizes import bind
from coda_algebra.proofs.readings import reading

_COMMON: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "neg": operator.neg,
    "detach": lambda x: x,
}


class Numbers(abc.ABC):
    """A number system. Booleans are its 0 and 1."""

    @abc.abstractmethod
    def constant(self, value: Any) -> Any: ...

    @abc.abstractmethod
    def choose(self, condition: Any, then: Any, otherwise: Any) -> Any: ...

    @abc.abstractmethod
    def function(self, name: str, x: Any) -> Any: ...

    @abc.abstractmethod
    def power(self, x: Any, exponent: Fraction) -> Any: ...

    def index(self, x: Any) -> int:
        return int(x)

    def operation(self, node: Node) -> Callable[..., Any]:
        """What an elementwise node does to scalars."""
        one, zero, op = self.constant(1), self.constant(0), node.op
        if op in ("lt", "le", "eq", "ne"):
            return lambda a, b: self.choose(getattr(operator, op)(a, b), one, zero)
        if op == "cast":
            exact_cast = node.dtype.is_floating_point or not node.inputs[0].dtype.is_floating_point
            return _COMMON["detach"] if exact_cast else functools.partial(self.function, "trunc")
        special: dict[str, Callable[..., Any]] = {
            "and": operator.mul,
            "or": lambda a, b: a + b - a * b,
            "not": lambda a: one - a,
            "where": lambda c, a, b: self.choose(c != zero, a, b),
            "abs": lambda a: self.choose(a < zero, -a, a),
            "maximum": self.larger,
            "minimum": lambda a, b: -self.larger(-a, -b),
            "pow": lambda a: self.power(a, node.attrs[0]),
        }
        return _COMMON.get(op) or special.get(op) or functools.partial(self.function, op)

    def larger(self, a: Any, b: Any) -> Any:
        return self.choose(a < b, b, a)


class Precise(Numbers):
    """Floats with many digits and no limit of range, but IEEE's infinities and NaN.

    With `jitter`, the constants that Python has rounded are moved by that relative amount.
    """

    def __init__(self, digits: int, jitter: float = 0.0) -> None:
        self.mp, self.jitter = _context(digits), jitter

    def constant(self, value: Any) -> Any:
        mp, value = self.mp, exact(value)
        if isinstance(value, float):
            return mp.mpf(value)
        if isinstance(meaning := reading(value), sympy.Expr):
            return mp.mpf(str(meaning.evalf(mp.dps)))
        noise = zlib.crc32(str(abs(value)).encode()) / 2**32 if is_rounded(value) else 0
        return self.number(value) * (1 + mp.mpf(noise * self.jitter))

    def number(self, value: Any) -> Any:
        """An input's element. A float stands for the decimal that it prints as."""
        fraction: Any = exact(value)
        return self.mp.mpf(fraction.numerator) / fraction.denominator

    def choose(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return then if condition else otherwise

    def larger(self, a: Any, b: Any) -> Any:
        return b if a < b or self.mp.isnan(b) else a

    def power(self, x: Any, exponent: Fraction) -> Any:
        if x == 0 and exponent < 0:
            return self.mp.inf
        if exponent.denominator == 1:
            return x**exponent.numerator
        return self.mp.nan if x < 0 else x ** self.number(exponent)

    def function(self, name: str, x: Any) -> Any:
        mp = self.mp
        if mp.isnan(x) or (name == "log" and x < 0):
            return mp.nan
        if abs(x) > 1e300 and name != "log":
            x = mp.inf * mp.sign(x)
            if name in ("sin", "cos", "trunc"):
                return mp.nan
        if name == "trunc":
            return mp.sign(x) * mp.floor(abs(x))
        return 1 / (1 + mp.exp(-x)) if name == "sigmoid" else getattr(mp, name)(x)


@functools.cache
def _context(digits: int) -> Any:
    context = mpmath.mp.clone()
    context.dps = digits
    return context


def evaluate_scalars(
    roots: Sequence[Node],
    inputs: Mapping[str, list[Any]],
    sizes: ir.Sizes,
    numbers: Numbers,
    deadline: float = math.inf,
) -> list[list[Any]]:
    """Each root's elements in row-major order. Raises TimeoutError past the deadline."""
    evaluator = _Evaluator(inputs, sizes, numbers)
    for node in ir.topological(roots):
        if time.monotonic() > deadline:
            raise TimeoutError
        evaluator.values[node] = evaluator.computed(node)
    return [evaluator.values[root] for root in roots]


@dataclass
class _Evaluator:
    """Keeps each node's elements in a list, and lets PyTorch work out their places in it."""

    inputs: Mapping[str, list[Any]]
    sizes: ir.Sizes
    numbers: Numbers
    values: dict[Node, list[Any]] = field(default_factory=dict)

    def shape(self, node: Node) -> list[int]:
        return [ir.size_value(size, self.sizes) for size in node.shape]

    def places(self, node: Node, start: int = 0) -> Tensor:
        return torch.arange(start, start + len(self.values[node])).reshape(self.shape(node))

    def read(self, node: Node, places: Tensor) -> list[Any]:
        return [self.values[node][i] for i in places.flatten().tolist()]

    def computed(self, node: Node) -> list[Any]:
        match ir.PRIMITIVES[node.op].kind:
            case "leaf":
                return self.leaf(node)
            case "elementwise":
                shape = self.shape(node)
                columns = [self.read(x, self.places(x).expand(shape)) for x in node.inputs]
                return list(map(self.numbers.operation(node), *columns))
            case "reduction":
                return self.reduced(node)
            case "matmul":
                return self.multiplied(node)
        return self.moved(node)

    def leaf(self, node: Node) -> list[Any]:
        if node.op == "input":
            return self.inputs[node.attrs[0]]
        if node.op == "iota":
            return [self.numbers.constant(i) for i in range(self.shape(node)[0])]
        value = node.attrs[0]
        if isinstance(value, sympy.Expr):
            value = bind(value, self.sizes)
        return [self.numbers.constant(value)]

    def reduced(self, node: Node) -> list[Any]:
        (x,), axes = node.inputs, node.attrs[0]
        last = self.places(x).movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
        rows = last.reshape(math.prod(self.shape(node)), last.shape[-1])
        fold = self.numbers.larger if node.op == "max" else operator.add
        empty = [self.numbers.constant(0)]
        return [functools.reduce(fold, self.read(x, row) or empty) for row in rows]

    def multiplied(self, node: Node) -> list[Any]:
        left, right = node.inputs
        rows, columns = torch.broadcast_tensors(
            self.places(left).unsqueeze(-2), self.places(right).mT.unsqueeze(-3)
        )
        terms = list(map(operator.mul, self.read(left, rows), self.read(right, columns)))
        k, zero = rows.shape[-1], self.numbers.constant(0)
        return [sum(terms[i * k : i * k + k], zero) for i in range(math.prod(self.shape(node)))]

    def moved(self, node: Node) -> list[Any]:
        """Number the operands' elements, and apply the op to the numbers."""
        pool: list[Any] = []
        operands = []
        for source in node.inputs[:1] if node.op == "gather" else node.inputs:
            operands.append(self.places(source, len(pool)))
            pool += self.values[source]
        if node.op == "gather":
            index = [self.numbers.index(i) for i in self.values[node.inputs[1]]]
            operands.append(torch.tensor(index).reshape(self.shape(node.inputs[1])))
        places = ir.PRIMITIVES[node.op].meaning(
            Call(node, self.sizes, torch.int64, None), *operands
        )
        return [pool[i] for i in places.flatten().tolist()]
