"""The table of primitives: each one's shape rule, meaning, domain, gradient and printed form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import Tensor

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir import shape_rules, transposes
from coda_algebra.ir.node import Node
from coda_algebra.ir.sizes import Shape, Size, Sizes, bind, size_value

Kind = Literal["leaf", "elementwise", "reduction", "matmul", "layout", "gather", "opaque"]
Domain = Literal["nonzero", "nonnegative", "positive"]
Gradient = Callable[[Node, Node, int], Node | None]


class Call(NamedTuple):
    """What a primitive's meaning may read besides its operands."""

    node: Node
    sizes: Sizes
    dtype: torch.dtype
    device: torch.device | str | None

    def value(self, size: Size) -> int:
        return size_value(size, self.sizes)

    @property
    def shape(self) -> list[int]:
        return [self.value(size) for size in self.node.shape]


@dataclass(frozen=True)
class Primitive:
    """Everything that the IR knows about one op."""

    kind: Kind
    shape: Callable[[Sequence[Shape], tuple[Any, ...], Shape], Shape]
    """(operand shapes, attrs, declared shape) -> shape; raises ShapeError."""
    meaning: Callable[..., Tensor]
    """(call, *operand tensors) -> tensor."""
    gradient: Gradient | None = None
    """(node, its cotangent, operand position) -> that operand's cotangent, before unbroadcast."""
    infix: tuple[str, int] | None = None
    """A format string and its precedence. Without one the op prints as a call."""
    domain: Callable[[Node], Domain | None] = lambda node: None
    """What the first operand must be for the result to be a real number."""


def _elementwise(
    function: Callable[..., Tensor], gradient: Gradient | None = None, **rest: Any
) -> Primitive:
    return Primitive(
        "elementwise", shape_rules.elementwise, lambda _, *xs: function(*xs), gradient, **rest
    )


def _unary(
    function: Callable[[Tensor], Tensor], slope: Callable[[Node, Node], Node], **rest: Any
) -> Primitive:
    """A function of one operand, with its derivative in terms of the operand and the result."""
    return _elementwise(function, lambda y, grad, _: grad * slope(y.inputs[0], y), **rest)


def _extremum(function: Callable[..., Tensor], loses: Callable[[Node, Node], Node]) -> Primitive:
    def gradient(node: Node, grad: Node, which: int) -> Node:
        own, other = node.inputs[which], node.inputs[1 - which]
        return b.where(loses(own, other), 0, b.where(b.eq(own, other), grad / 2, grad))

    return _elementwise(function, gradient)


def _no_meaning(call: Call, *operands: Tensor) -> Tensor:
    raise ValueError(f"no value is given for {call.node}")


def _const(call: Call) -> Tensor:
    value = call.node.attrs[0]
    if isinstance(value, sympy.Expr):
        value = bind(value, call.sizes)
    if call.dtype.is_floating_point:
        return torch.full((), float(value), dtype=torch.float64, device=call.device)
    return torch.full((), int(value), dtype=call.dtype, device=call.device)


def _pow(call: Call, x: Tensor) -> Tensor:
    power: Fraction = call.node.attrs[0]
    return x ** (power.numerator if power.denominator == 1 else float(power))


def _pow_gradient(node: Node, grad: Node, which: int) -> Node | None:
    power = node.attrs[0]
    return grad * (node.inputs[0] ** (power - 1) * power) if power else None


def _pow_domain(node: Node) -> Domain | None:
    power = node.attrs[0]
    if power.denominator == 1:
        return "nonzero" if power < 0 else None
    return "positive" if power < 0 else "nonnegative"


def _where_gradient(node: Node, grad: Node, which: int) -> Node:
    condition = node.inputs[0]
    return b.where(condition, grad, 0) if which == 1 else b.where(condition, 0, grad)


def _slice(call: Call, x: Tensor) -> Tensor:
    axis, *bounds = call.node.attrs
    return x[(slice(None),) * axis + (slice(*map(call.value, bounds)),)]


def _gather(call: Call, x: Tensor, index: Tensor) -> Tensor:
    axis, shape = call.node.attrs[0], call.shape
    source = x.expand(*shape[:axis], -1, *shape[axis + 1 :])
    return source.gather(axis, index.long().expand(shape))


def _pass_through(node: Node, grad: Node, which: int) -> Node:
    return grad


_SQRT_PI = math.sqrt(math.pi)

PRIMITIVES: dict[str, Primitive] = {
    "input": Primitive("leaf", shape_rules.declared, _no_meaning),
    "const": Primitive("leaf", shape_rules.declared, _const),
    "iota": Primitive(
        "leaf", shape_rules.declared, lambda call: torch.arange(call.shape[0], device=call.device)
    ),
    "add": _elementwise(torch.add, _pass_through, infix=("{} + {}", 5)),
    "mul": _elementwise(torch.mul, lambda y, g, i: g * y.inputs[1 - i], infix=("{} * {}", 6)),
    "neg": _elementwise(torch.neg, lambda y, g, i: -g, infix=("-{}", 7)),
    "pow": Primitive(
        "elementwise", shape_rules.elementwise, _pow, _pow_gradient, domain=_pow_domain
    ),
    "exp": _unary(torch.exp, lambda x, y: y),
    "log": _unary(torch.log, lambda x, y: x**-1, domain=lambda node: "positive"),
    "tanh": _unary(torch.tanh, lambda x, y: 1 - y**2),
    "sigmoid": _unary(torch.sigmoid, lambda x, y: y * (1 - y)),
    "erf": _unary(torch.erf, lambda x, y: b.exp(-(x**2)) * (2 / _SQRT_PI)),
    "sin": _unary(torch.sin, lambda x, y: b.cos(x)),
    "cos": _unary(torch.cos, lambda x, y: -b.sin(x)),
    "abs": _unary(torch.abs, lambda x, y: c.sign(x)),
    "maximum": _extremum(torch.maximum, b.lt),
    "minimum": _extremum(torch.minimum, b.gt),
    "lt": _elementwise(torch.lt, infix=("{} < {}", 1)),
    "le": _elementwise(torch.le, infix=("{} <= {}", 1)),
    "eq": _elementwise(torch.eq, infix=("{} == {}", 1)),
    "ne": _elementwise(torch.ne, infix=("{} != {}", 1)),
    "or": _elementwise(torch.logical_or, infix=("{} | {}", 2)),
    "and": _elementwise(torch.logical_and, infix=("{} & {}", 3)),
    "not": _elementwise(torch.logical_not, infix=("~{}", 7)),
    "where": _elementwise(torch.where, _where_gradient),
    "cast": Primitive(
        "elementwise",
        shape_rules.elementwise,
        lambda call, x: x.to(call.dtype),
        lambda y, g, i: b.cast(g, y.inputs[0].dtype),
    ),
    "detach": _elementwise(torch.detach),
    "sum": Primitive(
        "reduction",
        shape_rules.reduction,
        lambda call, x: x.sum(call.node.attrs[0], keepdim=True),
        lambda y, g, i: b.expand(g, y.inputs[0].shape),
    ),
    "max": Primitive(
        "reduction",
        shape_rules.reduction,
        lambda call, x: x.amax(call.node.attrs[0], keepdim=True),
        transposes.of_max,
    ),
    "matmul": Primitive(
        "matmul", shape_rules.matmul, lambda _, x, y: x @ y, transposes.of_matmul, ("{} @ {}", 6)
    ),
    "reshape": Primitive(
        "layout",
        shape_rules.reshape,
        lambda call, x: x.reshape(call.shape),
        lambda y, g, i: b.reshape(g, y.inputs[0].shape),
    ),
    "permute": Primitive(
        "layout",
        shape_rules.permute,
        lambda call, x: x.permute(call.node.attrs[0]),
        transposes.of_permute,
    ),
    "expand": Primitive(
        "layout",
        shape_rules.expand,
        lambda call, x: x.to(call.dtype).expand(call.shape),
        _pass_through,
    ),
    "slice": Primitive("layout", shape_rules.sliced, _slice, transposes.of_slice),
    "cat": Primitive(
        "layout",
        shape_rules.cat,
        lambda call, *parts: torch.cat(parts, call.node.attrs[0]),
        transposes.of_cat,
    ),
    "gather": Primitive("gather", shape_rules.gather, _gather, transposes.of_gather),
    "opaque": Primitive("opaque", shape_rules.declared, _no_meaning),
}


def is_elementwise(op: str) -> bool:
    """Whether each element of the op's result depends only on that element of its operands."""
    return PRIMITIVES[op].kind == "elementwise"


def is_natural_power(node: Node) -> bool:
    """Whether the node is `x ** n` for a whole `n >= 0`, and so a polynomial in `x`."""
    return node.op == "pow" and _pow_domain(node) is None
