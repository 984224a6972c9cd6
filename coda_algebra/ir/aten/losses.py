"""ATen's loss functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten.norms import by_class
from coda_algebra.ir.aten.pointwise import logaddexp
from coda_algebra.ir.aten.reductions import total
from coda_algebra.ir.aten.registry import (
    aligned,
    mul,
    sub,
    translates,
    verifier_only,
    widened,
)
from coda_algebra.ir.constants import exact
from coda_algebra.ir.node import Node
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import (
    ShapeError,
    Size,
    product,
)

_NONE, _MEAN = 0, 1  # values of a loss's `reduction`


def _reduced(losses: Node, reduction: int, count: Any = None) -> Node:
    """Apply a loss's reduction. A mean divides by `count`, by default the number of losses."""
    if reduction == _NONE:
        return losses
    return total(losses) / (count or product(losses.shape)) if reduction == _MEAN else total(losses)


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
    loss = _reduced(c.squeeze(losses, axis), reduction, count)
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
            spread = c.mean((normalizer - wide) * class_weights, axis)
            losses = losses * (1 - smoothing) + b.where(scored, spread, 0) * smoothing
    return b.cast(_reduced(c.squeeze(losses, axis), reduction, count), x.dtype)


translates("mse_loss")(lambda x, y, reduction=_MEAN: _reduced(sub(x, y) ** 2, reduction))
translates("l1_loss")(lambda x, y, reduction=_MEAN: _reduced(b.abs(sub(x, y)), reduction))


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
    return _reduced(losses if weight is None else mul(losses, weight), reduction)


@translates("xlogy special_xlogy")
def _xlogy(x: Node, y: Node) -> Node:
    """0 where `x` is. The gradient for `x` is still `log(y)` there, if that is defined."""
    x, y = aligned(x, y)
    no_log = b.le(y + y, y)  # y <= 0 or y is inf, with no constant that is not a real
    return mul(x, b.log(b.where(b.logical_and(b.eq(x, 0), no_log), 1, y)))


@verifier_only("huber_loss")
def _huber(x: Node, y: Node, reduction: int = _MEAN, delta: Any = 1.0) -> Node:
    gap = b.abs(sub(x, y))
    losses = b.where(b.lt(gap, delta), gap**2 / 2, (gap - b.const(delta, x.dtype) / 2) * delta)
    return _reduced(losses, reduction)
