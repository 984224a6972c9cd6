"""ATen's normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten.reductions import var_mean
from coda_algebra.ir.aten.registry import (
    Unsupported,
    add,
    mul,
    translates,
    verifier_only,
    widened,
)
from coda_algebra.ir.node import Node
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import (
    ShapeError,
    Size,
    as_shape,
    format_shape,
)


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
    return b.cast(y if bias is None else add(y, bias), x.dtype), b.detach(centre), b.detach(scale)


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


def by_class(weight: Node, x: Node) -> Node:
    """Lay a vector along the axis of classes or channels."""
    return b.reshape(weight, with_size((1,) * x.rank, min(1, x.rank - 1), weight.shape[0]))


@verifier_only("batch_norm")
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
        variance, mean = var_mean(x, axes, False)
    y = (x - by_class(mean, x)) * c.rsqrt(by_class(variance, x) + eps)
    y = y if weight is None else y * by_class(weight, x)
    return y if bias is None else y + by_class(bias, x)
