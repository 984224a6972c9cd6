"""ATen reductions, and the norms, softmaxes and losses made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten.layout import broadcast_tensors, chunk
from coda_algebra.ir.aten.pointwise import clamp, logaddexp
from coda_algebra.ir.aten.registry import (
    Unsupported,
    add,
    converted,
    mul,
    sub,
    translates,
    widened,
)
from coda_algebra.ir.constants import exact
from coda_algebra.ir.node import Node
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import ShapeError, Size, as_shape, format_shape, product

Dims = int | Sequence[int] | None
Reduce = Callable[[Node, tuple[int, ...]], Node]
_NONE, _MEAN = 0, 1  # values of a loss's `reduction`


def _axes(x: Node, dim: Dims) -> tuple[int, ...]:
    return b.axes_of(x, dim if x.rank and (isinstance(dim, int) or dim) else None)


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
mean = translates("mean")(_reduction(_in_float32(c.mean)))
translates("amax max.default")(_reduction(b.max))
translates("amin min.default")(
    _reduction(lambda x, axes: reversed_order(b.max(reversed_order(x), axes)))
)
translates("logsumexp special_logsumexp")(_reduction(_in_float32(c.logsumexp)))
translates("any")(_reduction(_any))
translates("all")(_reduction(lambda x, axes: b.logical_not(_any(b.logical_not(x), axes))))


@translates("max.dim")
def max_and_position(x: Node, dim: int, keepdim: bool = False) -> tuple[Node, Node]:
    top = b.max(x, dim, first=True)
    position = c.first_position(b.eq(x, top), dim)
    return (top, position) if keepdim else (c.squeeze(top, dim), c.squeeze(position, dim))


@translates("min.dim")
def _min_and_position(x: Node, dim: int, keepdim: bool = False) -> tuple[Node, Node]:
    top, position = max_and_position(reversed_order(x), dim, keepdim)
    return reversed_order(top), position


@translates("var_mean")
def _var_mean(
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


translates("var")(lambda *args, **options: _var_mean(*args, **options)[0])
translates("std")(lambda *args, **options: c.sqrt(_var_mean(*args, **options)[0]))


@translates("linalg_vector_norm norm")
def _vector_norm(
    x: Node,
    order: Any = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Node:
    power = exact(2 if order is None else order)
    if power <= 0:
        raise Unsupported(f"a norm of order {order}")

    def norm(x: Node, axes: tuple[int, ...]) -> Node:
        if power == math.inf:
            return b.max(b.abs(x), axes)
        powers = b.sum((x if power % 2 == 0 else b.abs(x)) ** power, axes)
        # The gradient of a norm is 0 at the origin, where that of a root is not defined.
        return powers if power == 1 else b.where(b.eq(powers, 0), 0, powers) ** (1 / power)

    return _reduction(_in_float32(norm))(x, dim, keepdim, dtype)


def _softmax(function: Reduce) -> Callable[..., Node]:
    def handler(x: Node, dim: int, dtype: torch.dtype | bool | None = None) -> Node:
        wanted = (torch.float32 if dtype else None) if isinstance(dtype, bool) else dtype
        return _in_float32(function)(converted(x, wanted), _axes(x, dim))

    return handler


softmax = translates("softmax _softmax special_softmax")(_softmax(c.softmax))
log_softmax = translates("log_softmax _log_softmax special_log_softmax")(_softmax(c.log_softmax))


@translates("glu")
def _glu(x: Node, dim: int = -1) -> Node:
    value, gate = chunk(x, 2, dim)
    return value * b.sigmoid(gate)


# ---- Norms --------------------------------------------------------------------------------------


def normalized_axes(x: Node, shape: Sequence[Size]) -> range:
    """The trailing axes that a norm's `normalized_shape` names."""
    axes = range(x.rank - len(shape), x.rank)
    if x.shape[axes.start :] != as_shape(shape):
        raise ShapeError(f"{x} does not end in the normalized shape {format_shape(tuple(shape))}")
    return axes


@translates("_fused_rms_norm")
def _rms_norm(
    x: Node, shape: Sequence[Size], weight: Node | None = None, eps: float | None = None
) -> tuple[Node, Node]:
    wide = widened(x)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = c.rsqrt(c.mean(wide**2, normalized_axes(x, shape)) + eps)
    y = wide * scale
    return b.cast(y if weight is None else mul(y, weight), x.dtype), scale


translates("rms_norm")(lambda *args, **options: _rms_norm(*args, **options)[0])


@translates("native_layer_norm")
def _native_layer_norm(
    x: Node, shape: Sequence[Size], weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, Node, Node]:
    wide, axes = widened(x), normalized_axes(x, shape)
    centre = c.mean(wide, axes)
    scale = c.rsqrt(c.mean((wide - centre) ** 2, axes) + eps)
    y = (wide - centre) * scale
    y = y if weight is None else mul(y, weight)
    return b.cast(y if bias is None else add(y, bias), x.dtype), centre, scale


@translates("layer_norm")
def _layer_norm(
    x: Node,
    shape: Sequence[Size],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Node:
    return _native_layer_norm(x, shape, weight, bias, eps)[0]


# ---- Losses -------------------------------------------------------------------------------------


def reduced(losses: Node, reduction: int, count: Any = None) -> Node:
    """Apply a loss's reduction. A mean divides by `count`, by default the number of losses."""
    if reduction == _NONE:
        return losses
    return total(losses) / (count or product(losses.shape)) if reduction == _MEAN else total(losses)


def by_class(weight: Node, x: Node) -> Node:
    """Lay a vector along the axis of classes or channels."""
    return b.reshape(weight, with_size((1,) * x.rank, min(1, x.rank - 1), weight.shape[0]))


def _label_losses(
    losses_at: Callable[[Node], Node], x: Node, target: Node, weight: Node | None, ignored: Size
) -> tuple[Node, Node, Node]:
    """Return each label's loss, whether it is scored, and the total weight of the scored ones."""
    axis = min(1, x.rank - 1)
    if target.shape != with_size(x.shape, axis):
        raise ShapeError(f"the labels {target} do not fit the scores {x}")
    labels = c.unsqueeze(target, axis)
    scored = b.ne(labels, ignored)
    labels = b.where(scored, labels, 0)
    losses = losses_at(labels)
    weights = b.cast(scored, losses.dtype)
    if weight is not None:
        weights = b.where(scored, b.gather(by_class(weight, x), labels, axis), 0)
        losses = losses * weights
    return b.where(scored, losses, 0), scored, total(weights)


@translates("nll_loss_forward nll_loss2d_forward")
def _nll_loss_forward(
    x: Node,
    target: Node,
    weight: Node | None = None,
    reduction: int = _MEAN,
    ignore_index: Size = -100,
) -> tuple[Node, Node]:
    axis = min(1, x.rank - 1)
    losses, _, count = _label_losses(
        lambda labels: -widened(b.gather(x, labels, axis)), x, target, weight, ignore_index
    )
    loss = reduced(c.squeeze(losses, axis), reduction, count)
    return b.cast(loss, x.dtype), b.cast(count, x.dtype)


translates("nll_loss nll_loss_nd nll_loss2d")(lambda *a, **k: _nll_loss_forward(*a, **k)[0])


@translates("cross_entropy_loss")
def _cross_entropy(
    x: Node,
    target: Node,
    weight: Node | None = None,
    reduction: int = _MEAN,
    ignore_index: Size = -100,
    label_smoothing: float = 0.0,
) -> Node:
    """`logsumexp(x) - x[label]`, which needs no second pass over the logits."""
    wide, axis = widened(x), min(1, x.rank - 1)
    normalizer, smoothing = c.logsumexp(wide, axis), exact(label_smoothing)
    class_weights = 1 if weight is None else by_class(widened(weight), x)
    if target.dtype.is_floating_point:
        shares = widened(target)
        if smoothing:
            shares = shares * (1 - smoothing) + b.const(smoothing, wide.dtype) / x.shape[axis]
        losses, count = b.sum((normalizer - wide) * shares * class_weights, axis), None
    else:
        losses, scored, count = _label_losses(
            lambda labels: normalizer - b.gather(wide, labels, axis),
            x,
            target,
            weight,
            ignore_index,
        )
        if smoothing:
            spread = normalizer * c.mean(b.as_node(class_weights), axis) if weight else normalizer
            spread = spread - c.mean(wide * class_weights, axis)
            losses = losses * (1 - smoothing) + b.where(scored, spread, 0) * smoothing
    return b.cast(reduced(c.squeeze(losses, axis), reduction, count), x.dtype)


translates("mse_loss")(lambda x, y, reduction=_MEAN: reduced(sub(x, y) ** 2, reduction))
translates("l1_loss")(lambda x, y, reduction=_MEAN: reduced(b.abs(sub(x, y)), reduction))


@translates("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    x: Node,
    target: Node,
    weight: Node | None = None,
    pos_weight: Node | None = None,
    reduction: int = _MEAN,
) -> Node:
    positive = logaddexp(-x, b.const(0, x.dtype))
    if pos_weight is not None:
        positive = positive * (mul(pos_weight - 1, target) + 1)
    losses = (1 - target) * x + positive
    return reduced(losses if weight is None else mul(losses, weight), reduction)


@translates("xlogy special_xlogy")
def _xlogy(x: Node, y: Node) -> Node:
    product_ = mul(x, b.log(y))
    return b.where(b.eq(c.with_rank(b.as_node(x), product_.rank), 0), 0, product_)


@translates("cosine_similarity")
def _cosine_similarity(x: Node, y: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    x, y = (z / clamp(_vector_norm(z, 2, dim, True), eps) for z in broadcast_tensors([x, y]))
    return total(x * y, dim)
