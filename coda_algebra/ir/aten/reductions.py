"""ATen reductions and scans, and the softmaxes made of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten.layout import broadcast_tensors, flatten, narrow
from coda_algebra.ir.aten.pointwise import clamp
from coda_algebra.ir.aten.registry import (
    Unsupported,
    converted,
    translates,
    verifier_only,
    widened,
)
from coda_algebra.ir.aten.rounding import remainder
from coda_algebra.ir.constants import exact
from coda_algebra.ir.node import Node
from coda_algebra.ir.sizes import product

Dims = int | Sequence[int] | None
Reduce = Callable[[Node, tuple[int, ...]], Node]

_MAX_FACTORS = 64
_RENORM_EPS = 1e-7


def _axes(x: Node, dim: Dims) -> tuple[int, ...]:
    """To ATen an empty list means all axes, and a rank-0 tensor takes any `dim`."""
    is_given = isinstance(dim, int) or bool(dim)
    return b.axes_of(x, dim if x.rank and is_given else None)


def _reduction(reduce: Reduce) -> Callable[..., Node]:
    def handler(
        x: Node, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Node:
        axes = _axes(x, dim)
        result = converted(reduce(converted(x, dtype), axes), dtype)
        return result if keepdim else c.squeeze(result, axes)

    return handler


def _in_float32(function: Reduce) -> Reduce:
    def wide(x: Node, axes: tuple[int, ...]) -> Node:
        result = function(widened(x), axes)
        return b.cast(result, x.dtype) if x.dtype.is_floating_point else result

    return wide


def reversed_order(x: Node) -> Node:
    """Values whose maximum lies where the minimum of `x` does. It is its own inverse."""
    return b.logical_not(x) if x.dtype == torch.bool else -x


def _any(x: Node, axes: tuple[int, ...]) -> Node:
    return b.gt(b.sum(b.cast(x, torch.bool), axes), 0)


total = translates("sum")(_reduction(b.sum))
translates("mean")(_reduction(_in_float32(c.mean)))
translates("amax max.default")(_reduction(b.max))
translates("amin min.default")(
    _reduction(lambda x, axes: reversed_order(b.max(reversed_order(x), axes)))
)
translates("logsumexp special_logsumexp")(_reduction(_in_float32(c.logsumexp)))
translates("any")(_reduction(_any))
translates("all")(_reduction(lambda x, axes: b.logical_not(_any(b.logical_not(x), axes))))


@translates("max.dim")
def _max_and_position(x: Node, dim: int, keepdim: bool = False) -> tuple[Node, Node]:
    top = b.max(x, dim, first=True)
    position = c.position_of_max(x, top, dim)
    return (top, position) if keepdim else (c.squeeze(top, dim), c.squeeze(position, dim))


@translates("min.dim")
def _min_and_position(x: Node, dim: int, keepdim: bool = False) -> tuple[Node, Node]:
    top, position = _max_and_position(reversed_order(x), dim, keepdim)
    return reversed_order(top), position


@translates("var_mean")
def var_mean(
    x: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> tuple[Node, Node]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    axes, wide = _axes(x, dim), widened(x)
    centre = c.mean(wide, axes)
    count = product(x.shape[axis] for axis in axes)
    freedom = b.const(count, wide.dtype) - (int(unbiased) if correction is None else correction)
    if correction is not None and correction > 1:
        freedom = c.relu(freedom)
    results = b.sum((wide - centre) ** 2, axes) / freedom, centre
    variance, centre = (b.cast(y if keepdim else c.squeeze(y, axes), x.dtype) for y in results)
    return variance, centre


translates("var")(lambda *args, **options: var_mean(*args, **options)[0])


def _root(x: Node, exponent: Any) -> Node:
    """`x ** exponent`. Its gradient at 0 is 0, as that of PyTorch's norms and of `std` is."""
    return b.where(b.eq(x, 0), 0, x) ** exponent


@verifier_only("std_mean")
def _std_mean(*args: Any, **options: Any) -> tuple[Node, Node]:
    variance, centre = var_mean(*args, **options)
    return _root(variance, 0.5), centre


translates("std")(lambda *args, **options: _std_mean(*args, **options)[0])


@translates("linalg_vector_norm norm")
def _vector_norm(
    x: Node,
    order: Any = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Node:
    power = exact(2 if order is None else order)
    if -math.inf < power < 0:
        raise Unsupported(f"a norm of order {order}")

    def norm(x: Node, axes: tuple[int, ...]) -> Node:
        if power == math.inf:
            return b.max(b.abs(x), axes)
        if power == -math.inf:
            return -b.max(-b.abs(x), axes)
        if power == 0:
            return b.sum(b.cast(b.ne(x, 0), x.dtype), axes)
        size = x if power % 2 == 0 else b.abs(x)
        powers = b.sum(_root(size, power) if power < 1 else size**power, axes)
        return powers if power == 1 else _root(powers, 1 / power)

    return _reduction(_in_float32(norm))(x, dim, keepdim, dtype)


@translates("cosine_similarity")
def _cosine_similarity(x: Node, y: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    x, y = (z / clamp(_vector_norm(z, 2, dim, True), eps) for z in broadcast_tensors([x, y]))
    return total(x * y, dim)


def _softmax(function: Reduce) -> Callable[..., Node]:
    def handler(x: Node, dim: int, dtype: torch.dtype | bool | None = None) -> Node:
        if isinstance(dtype, bool):  # `_softmax` takes `half_to_float` in its place
            dtype = torch.float32 if dtype else None
        return _in_float32(function)(converted(x, dtype), _axes(x, dim))

    return handler


translates("softmax _softmax special_softmax")(_softmax(c.softmax))
translates("log_softmax _log_softmax special_log_softmax")(_softmax(c.log_softmax))


@verifier_only("cumsum")
def _cumsum(x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    axis = b.axis_of(x, dim)
    summed, position = (c.positions(x.shape[axis], a, x.rank + 1) for a in (axis, axis + 1))
    terms = c.unsqueeze(converted(x, dtype), axis + 1)
    return c.squeeze(b.sum(b.where(b.le(summed, position), terms, 0), axis), axis)


@verifier_only("argmax")
def _argmax(x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None:
        return b.reshape(_argmax(flatten(x), 0), (1,) * x.rank if keepdim else ())
    return _max_and_position(x, dim, keepdim)[1]


verifier_only("argmin")(lambda x, *args: _argmax(reversed_order(x), *args))


verifier_only("logcumsumexp")(lambda x, dim: b.log(_cumsum(b.exp(x), dim)))
verifier_only("count_nonzero")(lambda x, dim=None: total(b.ne(x, 0), dim))


def _multiplied(x: Node, summed: Callable[[Node], Node]) -> Node:
    """A product of any length: add up the logs, and count the zeros and the negative factors."""
    if not x.dtype.is_floating_point:
        raise Unsupported("a product of integers along an axis of symbolic or great length")
    zero = b.eq(x, 0)
    size = b.exp(summed(b.log(b.where(zero, 1, b.abs(x)))))
    signed = b.where(b.eq(remainder(summed(b.lt(x, 0)), 2), 0), size, -size)
    return b.where(b.eq(summed(zero), 0), signed, 0)


def _factors(x: Node, dim: int) -> Sequence[Node]:
    """The slices along a short axis of fixed size, or none."""
    size = x.shape[dim]
    is_short = isinstance(size, int) and size <= _MAX_FACTORS
    return [narrow(x, dim, i, 1) for i in range(size if is_short else 0)]


def _accumulated(x: Node, dtype: torch.dtype | None) -> Node:
    return b.cast(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))


@verifier_only("prod")
def _prod(
    x: Node, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Node:
    x = _accumulated(x, dtype)
    x, axis = (flatten(x), 0) if dim is None else (x, dim)
    if factors := _factors(x, axis):
        result = functools.reduce(b.mul, factors)
    else:
        result = _multiplied(x, lambda terms: b.sum(terms, axis))
    return result if keepdim else c.squeeze(result, axis)


@verifier_only("cumprod")
def _cumprod(x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    x = _accumulated(x, dtype)
    if factors := _factors(x, dim):
        return b.cat(list(itertools.accumulate(factors, b.mul)), dim)
    return _multiplied(x, lambda terms: _cumsum(terms, dim))


@verifier_only("renorm")
def _renorm(x: Node, order: Any, dim: int, limit: Any) -> Node:
    others = [axis for axis in range(x.rank) if axis != b.axis_of(x, dim)]
    norm = _vector_norm(x, order, others, keepdim=True)
    return x * b.where(b.gt(norm, limit), limit / (norm + _RENORM_EPS), 1)
