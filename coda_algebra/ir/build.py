"""Builders: one function per primitive. They check shapes, promote dtypes and fold trivial cases.

Several names here (`sum`, `max`, `slice`, ...) hide Python builtins, as they do in `torch`.
"""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch

from coda_algebra.ir.constants import exact, is_rounded
from coda_algebra.ir.node import Node, Operand
from coda_algebra.ir.sizes import (
    Shape,
    ShapeError,
    Size,
    as_shape,
    as_size,
    exact_quotient,
    product,
)

Axes = int | Iterable[int] | None

_MAX_FOLDED_POWER = 64


def make(
    op: str,
    inputs: Sequence[Node],
    attrs: tuple[Any, ...] = (),
    shape: Shape = (),
    dtype: torch.dtype | None = None,
) -> Node:
    """Return the node exactly as given, with its shape from the primitive's rule."""
    from coda_algebra.ir.primitives import PRIMITIVES  # gradients are written with the builders

    shape = PRIMITIVES[op].shape([x.shape for x in inputs], attrs, shape)
    return Node(op, tuple(inputs), attrs, shape, dtype or inputs[0].dtype)


def input(name: str, shape: Iterable[Any], dtype: torch.dtype = torch.float32) -> Node:
    """A named tensor. A string in `shape` is a size symbol."""
    return Node("input", (), (name,), as_shape(shape), dtype)


def const(value: Any, dtype: torch.dtype | None = None) -> Node:
    """A rank-0 constant. It stays exact in any float dtype, and is converted to any other."""
    number, dtype = exact(value), dtype or _natural_dtype(value)
    if not dtype.is_floating_point and not isinstance(number, float):
        if isinstance(number, Fraction):
            number = Fraction(bool(number) if dtype == torch.bool else int(number))
        elif dtype == torch.bool or not number.is_integer:
            return cast(const(number, torch.float64), dtype)
    return Node("const", (), (number,), (), dtype)


def _natural_dtype(value: Any) -> torch.dtype:
    if isinstance(value, bool):
        return torch.bool
    is_whole = isinstance(value, int) or (isinstance(value, sympy.Expr) and value.is_integer)
    return torch.int64 if is_whole else torch.float32


def iota(size: Size) -> Node:
    """The integers 0, 1, ..., size - 1."""
    return Node("iota", (), (), as_shape([size]), torch.int64)


def opaque(
    name: str, inputs: Sequence[Node], shape: Iterable[Any], dtype: torch.dtype, *attrs: Any
) -> Node:
    """An op without a stated meaning. Equal names, attrs and inputs give equal values."""
    return Node("opaque", tuple(inputs), (name, *attrs), as_shape(shape), dtype)


# ---- Dtypes -------------------------------------------------------------------------------------


def as_node(operand: Operand) -> Node:
    """Return a node as it is, and a number as a constant."""
    return operand if isinstance(operand, Node) else const(operand)


def _category(dtype: torch.dtype) -> int:
    """Booleans promote to integers, and integers to floats."""
    if dtype == torch.bool:
        return 0
    return 2 if dtype.is_floating_point else 1


def is_integer(dtype: torch.dtype) -> bool:
    """Whether the dtype holds whole numbers other than booleans."""
    return _category(dtype) == 1


def result_dtype(*operands: Operand) -> torch.dtype:
    """PyTorch's promotion: within a category, tensors outrank rank-0 tensors, then numbers."""
    ranked = []
    for operand in operands:
        dtype = as_node(operand).dtype
        is_tensor = isinstance(operand, Node)
        strength = (is_tensor, is_tensor and operand.rank > 0)
        ranked.append(((_category(dtype), strength), dtype))
    top = builtins.max(rank for rank, _ in ranked)
    return functools.reduce(torch.promote_types, (dtype for rank, dtype in ranked if rank == top))


def cast(x: Operand, dtype: torch.dtype) -> Node:
    """Convert to `dtype`. Between float dtypes this is the identity over the reals."""
    node = as_node(x)
    if node.dtype == dtype:
        return node
    if dtype == torch.bool:
        return ne(node, 0)
    if node.op == "const" and _category(dtype) >= _category(node.dtype):
        return const(node.attrs[0], dtype)
    return make("cast", [node], dtype=dtype)


def _promoted(*operands: Operand) -> list[Node]:
    if all(isinstance(x, Node) and x.dtype == operands[0].dtype for x in operands):
        return list(operands)
    dtype = result_dtype(*operands)
    return [cast(x, dtype) for x in operands]


def _floating(x: Operand) -> Node:
    node = as_node(x)
    return node if node.dtype.is_floating_point else cast(node, torch.get_default_dtype())


# ---- Elementwise --------------------------------------------------------------------------------


def _foldable(node: Node) -> bool:
    """Infinities and rounded floats such as sqrt(2) stay as written, for the prover to read."""
    if node.op != "const":
        return False
    return not isinstance(node.attrs[0], float) and not is_rounded(node.attrs[0])


def _commutative(op: str, fold: Callable[[Any, Any], Any], unit: int, a: Node, b: Node) -> Node:
    if _foldable(a) and _foldable(b):
        return const(fold(a.attrs[0], b.attrs[0]), a.dtype)
    if a.op == "const":
        a, b = b, a
    return a if b.op == "const" and b.attrs[0] == unit else make(op, [a, b])


def add(a: Operand, b: Operand) -> Node:
    """`a + b`. A constant operand comes second."""
    a, b = _promoted(a, b)
    return logical_or(a, b) if a.dtype == torch.bool else _commutative("add", operator.add, 0, a, b)


def mul(a: Operand, b: Operand) -> Node:
    """`a * b`. A constant operand comes second, and `x * x` is `x ** 2`."""
    a, b = _promoted(a, b)
    if a.dtype == torch.bool:
        return logical_and(a, b)
    return pow(a, 2) if a is b else _commutative("mul", operator.mul, 1, a, b)


def neg(x: Operand) -> Node:
    """`-x`."""
    node = as_node(x)
    if node.op == "const":
        return const(-node.attrs[0], node.dtype)
    return node.inputs[0] if node.op == "neg" else make("neg", [node])


def sub(a: Operand, b: Operand) -> Node:
    """`a + (-b)`."""
    a, b = _promoted(a, b)
    return add(a, neg(b))


def div(a: Operand, b: Operand) -> Node:
    """`a * b ** -1`."""
    a, b = _promoted(a, b)
    return mul(_floating(a), pow(b, -1))


def pow(x: Operand, exponent: Any) -> Node:
    """`x` to a constant rational power. `1 / sqrt(x)` is `x ** (-1/2)`."""
    power = exact(exponent)
    if not isinstance(power, Fraction):
        raise TypeError(f"pow needs a constant rational exponent, got {exponent}")
    natural = power.denominator == 1 and power >= 0 and not isinstance(exponent, float)
    node = as_node(x) if natural else _floating(x)
    if power == 1:
        return node
    if _foldable(node) and -_MAX_FOLDED_POWER <= power <= _MAX_FOLDED_POWER:
        value = node.attrs[0]
        if isinstance(value, Fraction) and power.denominator == 1 and (value or natural):
            return const(value**power.numerator, node.dtype)
        if isinstance(value, sympy.Expr) and value.is_positive:
            return const(value ** sympy.sympify(power), node.dtype)
    if power == -1 and node.op == "pow" and node.attrs[0] == Fraction(1, 2):
        return make("pow", node.inputs, (Fraction(-1, 2),))
    return make("pow", [node], (power,))


def _real_function(op: str) -> Callable[[Operand], Node]:
    return lambda x: make(op, [_floating(x)])


def _binary(op: str, dtype: torch.dtype | None = None) -> Callable[[Operand, Operand], Node]:
    return lambda a, b: make(op, _promoted(a, b), dtype=dtype)


exp, log, tanh, sigmoid, erf, sin, cos = map(
    _real_function, ("exp", "log", "tanh", "sigmoid", "erf", "sin", "cos")
)
maximum, minimum = _binary("maximum"), _binary("minimum")
lt, le, eq, ne = (_binary(op, torch.bool) for op in ("lt", "le", "eq", "ne"))


def gt(a: Operand, b: Operand) -> Node:
    """`b < a`."""
    return lt(b, a)


def ge(a: Operand, b: Operand) -> Node:
    """`b <= a`."""
    return le(b, a)


def abs(x: Operand) -> Node:
    """`|x|`."""
    return make("abs", [as_node(x)])


def logical_and(a: Operand, b: Operand) -> Node:
    """The op `and`."""
    return make("and", [cast(a, torch.bool), cast(b, torch.bool)])


def logical_or(a: Operand, b: Operand) -> Node:
    """The op `or`."""
    return make("or", [cast(a, torch.bool), cast(b, torch.bool)])


def logical_not(x: Operand) -> Node:
    """The op `not`."""
    node = cast(x, torch.bool)
    return node.inputs[0] if node.op == "not" else make("not", [node])


def where(condition: Node, a: Operand, b: Operand) -> Node:
    """`a` where the condition holds, else `b`."""
    a, b = _promoted(a, b)
    return make("where", [cast(condition, torch.bool), a, b], dtype=a.dtype)


def detach(x: Node) -> Node:
    """`x`, with no gradient flowing back."""
    inert = x.op in ("detach", "const") or not x.dtype.is_floating_point
    return x if inert else make("detach", [x])


# ---- Reductions ---------------------------------------------------------------------------------


def axis_of(x: Node, axis: int) -> int:
    """Return `axis` counted from the front."""
    if not -x.rank <= axis < x.rank:
        raise ShapeError(f"axis {axis} is out of range for {x}")
    return axis % x.rank


def axes_of(x: Node, axes: Axes) -> tuple[int, ...]:
    """Return the axes sorted and counted from the front. None means all of them."""
    if axes is None:
        return tuple(range(x.rank))
    listed = [axes] if isinstance(axes, int) else axes
    return tuple(sorted({axis_of(x, axis) for axis in listed}))


def _reduce(op: str, x: Node, axes: Axes, *attrs: Any) -> Node:
    proper = tuple(axis for axis in axes_of(x, axes) if x.shape[axis] != 1)
    return make(op, [x], (proper, *attrs)) if proper else x


def sum(x: Node, axes: Axes = None) -> Node:
    """Sum over `axes`, which stay with size 1."""
    return _reduce("sum", x if x.dtype.is_floating_point else cast(x, torch.int64), axes)


def max(x: Node, axes: Axes = None, *, first: bool = False) -> Node:
    """The largest element along `axes`, which stay with size 1.

    Ties share the gradient, as in `amax`. With `first` it goes to the first of them, as in
    `max(dim)`, and the node has a second attribute, `"first"`.
    """
    return _reduce("max", x, axes, "first") if first else _reduce("max", x, axes)


def matmul(a: Node, b: Node) -> Node:
    """The matrix product over the last two axes. Leading axes of size 1 broadcast."""
    return make("matmul", _promoted(a, b))


# ---- Layout -------------------------------------------------------------------------------------


def reshape(x: Node, shape: Iterable[Any]) -> Node:
    """The same elements in row-major order. One size may be -1."""
    target = as_shape(shape)
    if -1 in target:
        rest = exact_quotient(product(x.shape), product(n for n in target if n != -1))
        if rest is None:
            raise ShapeError(f"cannot reshape {x} to {list(target)}")
        target = tuple(rest if n == -1 else n for n in target)
    source = x.inputs[0] if x.op == "reshape" else x
    return source if source.shape == target else make("reshape", [source], shape=target)


def permute(x: Node, order: Iterable[int]) -> Node:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    axes = tuple(axis_of(x, axis) for axis in order)
    if x.op == "permute" and len(axes) == x.rank:
        x, axes = x.inputs[0], tuple(x.attrs[0][axis] for axis in axes)
    return x if axes == tuple(range(x.rank)) else make("permute", [x], (axes,))


def expand(x: Operand, shape: Iterable[Any]) -> Node:
    """Repeat a rank-0 value, or the axes of size 1, to `shape`."""
    node, target = as_node(x), as_shape(shape)
    if node.shape == target:
        return node
    expanded = make("expand", [node], shape=target)
    return make("expand", node.inputs, shape=target) if node.op == "expand" else expanded


def slice(x: Node, axis: int, start: Size, stop: Size, step: Size = 1) -> Node:
    """Elements `start, start + step, ...` below `stop`. Needs `0 <= start <= stop <= size`."""
    axis = axis_of(x, axis)
    start, stop, step = as_size(start), as_size(stop), as_size(step)
    if (start, stop, step) == (0, x.shape[axis], 1):
        return x
    if x.op == "cat" and x.attrs[0] == axis and step == 1:
        offset: Size = 0
        for part in x.inputs:
            end = as_size(offset + part.shape[axis])
            if (offset, end) == (start, stop):
                return part
            offset = end
    return make("slice", [x], (axis, start, stop, step))


def cat(parts: Sequence[Node], axis: int) -> Node:
    """Join along `axis`."""
    axis = axis_of(parts[0], axis)
    kept = [part for part in _promoted(*parts) if part.shape[axis] != 0] or [parts[0]]
    return kept[0] if len(kept) == 1 else make("cat", kept, (axis,))


def gather(x: Node, index: Node, axis: int) -> Node:
    """`x` at `index` along `axis`. On the other axes the two operands broadcast."""
    return make("gather", [x, index], (axis_of(x, axis),))
