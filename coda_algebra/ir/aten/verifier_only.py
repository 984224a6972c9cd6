"""Operators that the verifier gives a meaning to, though no plan would compute them this way."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten import indexing, layout, reductions
from coda_algebra.ir.aten.registry import (
    FUSIBLE,
    Unsupported,
    add,
    converted,
    mul,
    sub,
    translates,
)
from coda_algebra.ir.autodiff import gradients
from coda_algebra.ir.constants import exact
from coda_algebra.ir.graph import substitute
from coda_algebra.ir.node import Node
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import ShapeError, Size, as_size, at_most, whole_quotient


def extended(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return translates(names, extended=True)


@extended("cumsum")
def _cumsum(x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    axis = b.axis_of(x, dim)
    summed, position = (c.positions(x.shape[axis], a, x.rank + 1) for a in (axis, axis + 1))
    terms = c.unsqueeze(converted(x, dtype), axis + 1)
    return c.squeeze(b.sum(b.where(b.le(summed, position), terms, 0), axis), axis)


@extended("argmax")
def _argmax(x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None:
        return b.reshape(_argmax(layout.flatten(x), 0), (1,) * x.rank if keepdim else ())
    return reductions.max_and_position(x, dim, keepdim)[1]


extended("argmin")(lambda x, *args: _argmax(reductions.reversed_order(x), *args))


@extended("floor")
def _floor(x: Node) -> Node:
    if not x.dtype.is_floating_point:
        return x
    truncated = b.cast(b.cast(x, torch.int64), x.dtype)
    return truncated - b.cast(b.gt(truncated, x), x.dtype)


extended("ceil")(lambda x: -_floor(-x))
extended("trunc")(lambda x: b.cast(b.cast(x, torch.int64), x.dtype))


@extended("round.default")
def _round(x: Node) -> Node:
    """To the nearest integer, and at a tie to the even one."""
    up = _floor(x + 0.5)
    return b.where(b.eq(up, x + 0.5), _floor(up / 2) * 2, up)


@extended("floor_divide")
def _floor_divide(x: Any, y: Any) -> Node:
    quotient = mul(b.cast(x, torch.float64), b.cast(y, torch.float64) ** -1)
    return b.cast(_floor(quotient), b.result_dtype(x, y))


extended("remainder")(lambda x, y: add(x, -mul(_floor_divide(x, y), y)))


@extended("div.Tensor_mode div.Scalar_mode")
def _divide(x: Node, y: Any, rounding_mode: str | None = None) -> Node:
    result: Node = FUSIBLE["div"](x, y)
    if rounding_mode == "trunc":
        return b.cast(b.cast(result, torch.int64), b.result_dtype(x, y))
    return result if rounding_mode is None else _floor_divide(x, y)


# ---- The operators that autograd's formulas call ------------------------------------------------


def _pullback(forward: Callable[..., Node], grad: Node, *operands: Node) -> tuple[Node, ...]:
    """The gradients of `forward(*operands)`, derived from its translation."""
    holes = [b.input(f"operand {i}", x.shape, x.dtype) for i, x in enumerate(operands)]
    derived = gradients([forward(*holes)], [grad], holes)
    filled = [g or c.full(x.shape, 0, x.dtype) for g, x in zip(derived, operands, strict=True)]
    return substitute(filled, dict(zip(holes, operands, strict=True)))


def _derive_backward(name: str) -> None:
    """Translate `name_backward(grad, x, *options)` as the gradient of `name(x, *options)`."""

    @extended(f"{name}_backward")
    def backward(grad: Node, x: Node, *args: Any, **options: Any) -> Node:
        return _pullback(lambda x: FUSIBLE[name](x, *args, **options), grad, x)[0]


for _name in [
    "silu",
    "gelu",
    "softplus",
    "mish",
    "hardtanh",
    "hardsigmoid",
    "hardswish",
    "glu",
    "mse_loss",
]:
    _derive_backward(_name)


@extended("leaky_relu_backward")
def _leaky_relu_backward(grad: Node, x: Node, slope: Any, is_result: bool) -> Node:
    return b.where(b.gt(x, 0), grad, grad * slope)


@extended("_softmax_backward_data")
def _softmax_backward(grad: Node, y: Node, dim: int, dtype: torch.dtype) -> Node:
    return b.cast(y * (grad - b.sum(grad * y, dim)), dtype)


@extended("_log_softmax_backward_data")
def _log_softmax_backward(grad: Node, y: Node, dim: int, dtype: torch.dtype) -> Node:
    return b.cast(grad - b.exp(y) * b.sum(grad, dim), dtype)


@extended("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(grad: Node, x: Node, *args: Any) -> Node:
    return _pullback(lambda x: FUSIBLE["nll_loss"](x, *args[:-1]), grad, x)[0]


@extended("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Node,
    x: Node,
    shape: Sequence[Size],
    centre: Node,
    scale: Node,
    weight: Node | None,
    bias: Node | None,
    wanted: Sequence[bool],
) -> tuple[Node | None, ...]:
    axes = reductions.normalized_axes(x, shape)
    normalized = (x - centre) * scale
    inner = grad if weight is None else mul(grad, weight)
    dx = scale * (inner - c.mean(inner, axes) - normalized * c.mean(inner * normalized, axes))
    summed = (b.reshape(b.sum(y, range(axes.start)), shape) for y in (grad * normalized, grad))
    results = zip((dx, *summed), wanted, strict=True)
    return tuple(b.cast(y, x.dtype) if needed else None for y, needed in results)


@extended("slice_backward")
def _slice_backward(grad: Node, shape: Sequence[Size], *window: Any) -> Node:
    return indexing.slice_scatter(c.full(shape, 0, grad.dtype), grad, *window)


@extended("select_backward")
def _select_backward(grad: Node, shape: Sequence[Size], dim: int, index: Size) -> Node:
    return indexing.select_scatter(c.full(shape, 0, grad.dtype), grad, dim, index)


@extended("embedding_dense_backward")
def _embedding_backward(grad: Node, index: Node, rows: Size, padding: Size, by_count: bool) -> Node:
    if padding != -1 or by_count:
        raise Unsupported("the gradient of an embedding with padding_idx or scale_grad_by_freq")
    flat = b.reshape(grad, (-1, grad.shape[-1]))
    return c.scatter_sum(flat, b.reshape(index, with_size(flat.shape, 1, 1)), 0, rows)


# ---- Rarer spellings ----------------------------------------------------------------------------


@extended("prod.dim_int")
def _prod(x: Node, dim: int, keepdim: bool = False, dtype: torch.dtype | None = None) -> Node:
    result = functools.reduce(b.mul, FUSIBLE["unbind"](converted(x, dtype), dim))
    return c.unsqueeze(result, dim) if keepdim else result


@extended("kron")
def _kron(x: Node, y: Node) -> Node:
    x, y = (c.with_rank(z, max(x.rank, y.rank)) for z in (x, y))
    outer = b.reshape(x, [n for size in x.shape for n in (size, 1)])
    inner = b.reshape(y, [n for size in y.shape for n in (1, size)])
    return b.reshape(outer * inner, map(operator.mul, x.shape, y.shape))


@extended("block_diag")
def _block_diag(blocks: Sequence[Node]) -> Node:
    matrices = [c.with_rank(block, 2) for block in blocks]
    widths = [matrix.shape[1] for matrix in matrices]
    rows = (c.pad(x, 1, sum(widths[:i]), sum(widths[i + 1 :])) for i, x in enumerate(matrices))
    return b.cat(list(rows), 0)


@extended("unfold")
def _unfold(x: Node, dim: int, width: Size, step: Size) -> Node:
    axis = b.axis_of(x, dim)
    if not at_most(width, x.shape[axis]):
        raise ShapeError(f"a window of {width} does not fit axis {dim} of {x}")
    count = as_size(whole_quotient(as_size(x.shape[axis] - width), step) + 1)
    index = c.positions(count, axis, x.rank + 1) * step + c.positions(width, -1, x.rank + 1)
    return b.gather(c.unsqueeze(x, -1), index, axis)


@extended("unfold_backward")
def _unfold_backward(grad: Node, shape: Sequence[Size], *window: Any) -> Node:
    return _pullback(lambda x: _unfold(x, *window), grad, c.full(shape, 0, grad.dtype))[0]


@extended("addbmm")
def _addbmm(bias: Node, x: Node, y: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    scaled = reductions.total(x @ y, 0) * alpha
    return scaled if beta == 0 else add(scaled, bias * beta)


@extended("batch_norm")
def _batch_norm(
    x: Node,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Node:
    if training and mean is not None:
        raise Unsupported("batch_norm in training mode updates its running statistics")
    if training:
        axes = [axis for axis in range(x.rank) if axis != 1]
        variance, mean = FUSIBLE["var_mean"](x, axes, False)
    y = (x - reductions.by_class(mean, x)) * c.rsqrt(reductions.by_class(variance, x) + eps)
    y = y if weight is None else y * reductions.by_class(weight, x)
    return y if bias is None else y + reductions.by_class(bias, x)


def _huber(x: Node, y: Node, reduction: int = 1, delta: Any = 1.0) -> Node:
    gap = b.abs(sub(x, y))
    losses = b.where(b.lt(gap, delta), gap**2 / 2, (gap - b.const(delta, x.dtype) / 2) * delta)
    return reductions.reduced(losses, reduction)


_RARER: dict[str, Callable[..., Any]] = {
    "huber_loss": _huber,
    "isnan": lambda x: b.ne(x, x),
    "isposinf": lambda x: b.eq(x, math.inf),
    "isneginf": lambda x: b.eq(x, -math.inf),
    "isinf": lambda x: b.logical_or(b.eq(x, math.inf), b.eq(x, -math.inf)),
    "celu": lambda x, alpha=1.0: FUSIBLE["elu"](x, alpha, 1, 1 / exact(alpha)),
    "softshrink": lambda x, limit=0.5: c.relu(x - limit) - c.relu(-x - limit),
    "hardshrink": lambda x, limit=0.5: b.where(b.le(b.abs(x), limit), 0, x),
    "logit": lambda x: b.log(x / (1 - x)),
    "atanh": lambda x: b.log((1 + x) / (1 - x)) / 2,
    "asinh": lambda x: b.log(x + c.sqrt(x**2 + 1)),
    "count_nonzero": lambda x, dim=None: reductions.total(b.ne(x, 0), dim),
    "logcumsumexp": lambda x, dim: b.log(_cumsum(b.exp(x), dim)),
    "std_mean": lambda *args, **kw: (
        FUSIBLE["std"](*args, **kw),
        FUSIBLE["var_mean"](*args, **kw)[1],
    ),
    "addr": lambda x, u, v, **kw: FUSIBLE["addmv"](x, c.unsqueeze(u, 1), c.unsqueeze(v, 0), **kw),
}
for _name, _function in _RARER.items():
    extended(_name)(_function)
