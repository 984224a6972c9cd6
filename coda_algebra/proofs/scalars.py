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
from fractions import Fraction
from typing import Any

import mpmath
import sympy
import torch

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
    values: dict[Node, list[Any]] = {}

    def shape(node: Node) -> list[int]:
        return [ir.size_value(size, sizes) for size in node.shape]

    def places(node: Node, start: int = 0) -> torch.Tensor:
        return torch.arange(start, start + len(values[node])).reshape(shape(node))

    def read(node: Node, where: torch.Tensor) -> list[Any]:
        return [values[node][i] for i in where.flatten().tolist()]

    def moved(node: Node, *operands: torch.Tensor) -> torch.Tensor:
        return ir.PRIMITIVES[node.op].meaning(Call(node, sizes, torch.int64, None), *operands)

    for node in ir.topological(roots):
        if time.monotonic() > deadline:
            raise TimeoutError
        kind, first = ir.PRIMITIVES[node.op].kind, node.inputs[0] if node.inputs else node
        if node.op == "input":
            result = inputs[node.attrs[0]]
        elif node.op == "const":
            value = node.attrs[0]
            result = [
                numbers.constant(bind(value, sizes) if isinstance(value, sympy.Expr) else value)
            ]
        elif node.op == "iota":
            result = [numbers.constant(i) for i in range(shape(node)[0])]
        elif kind == "elementwise":
            columns = [read(x, places(x).expand(shape(node))) for x in node.inputs]
            result = list(map(numbers.operation(node), *columns))
        elif kind == "reduction":
            axes = node.attrs[0]
            rows = places(first).movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
            groups = [
                read(first, row) for row in rows.reshape(math.prod(shape(node)), rows.shape[-1])
            ]
            zero = numbers.constant(0)
            fold = numbers.larger if node.op == "max" else operator.add
            result = [functools.reduce(fold, group or [zero]) for group in groups]
        elif kind == "matmul":
            second, zero = node.inputs[1], numbers.constant(0)
            left, right = torch.broadcast_tensors(
                places(first).unsqueeze(-2), places(second).mT.unsqueeze(-3)
            )
            terms = list(map(operator.mul, read(first, left), read(second, right)))
            k = left.shape[-1]
            result = [sum(terms[i * k : i * k + k], zero) for i in range(math.prod(shape(node)))]
        else:
            # Number the elements, and let PyTorch move the numbers.
            sources = node.inputs[:1] if kind == "gather" else node.inputs
            pool: list[Any] = []
            operands = []
            for source in sources:
                operands.append(places(source, len(pool)))
                pool += values[source]
            if kind == "gather":
                index = [numbers.index(i) for i in values[node.inputs[1]]]
                operands.append(torch.tensor(index).reshape(shape(node.inputs[1])))
            result = [pool[i] for i in moved(node, *operands).flatten().tolist()]
        values[node] = result
    return [values[root] for root in roots]
