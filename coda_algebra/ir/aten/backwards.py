"""The ATen operators that autograd's formulas call. Plans derive their own backward instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten import indexing, norms
from coda_algebra.ir.aten.registry import (
    FUSIBLE,
    Unsupported,
    mul,
    verifier_only,
)
from coda_algebra.ir.autodiff import gradients
from coda_algebra.ir.graph import substitute
from coda_algebra.ir.node import Node
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.ir.sizes import (
    Size,
)


def _pullback(forward: Callable[..., Node], grad: Node, *operands: Node) -> tuple[Node, ...]:
    """The gradients of `forward(*operands)`, derived from its translation."""
    holes = [b.input(f"operand {i}", x.shape, x.dtype) for i, x in enumerate(operands)]
    derived = gradients([forward(*holes)], [grad], holes)
    filled = [g or c.full(x.shape, 0, x.dtype) for g, x in zip(derived, operands, strict=True)]
    return substitute(filled, dict(zip(holes, operands, strict=True)))


def _derive_backward(name: str) -> None:
    """Translate `name_backward(grad, x, *options)` as the gradient of `name(x, *options)`."""

    @verifier_only(f"{name}_backward")
    def backward(grad: Node, x: Node, *args: Any, **options: Any) -> Node:
        return _pullback(lambda x: FUSIBLE[name](x, *args, **options), grad, x)[0]


_ACTIVATIONS = ("silu", "gelu", "softplus", "mish", "hardtanh", "hardsigmoid", "hardswish", "glu")
for _name in (*_ACTIVATIONS, "mse_loss"):
    _derive_backward(_name)


@verifier_only("leaky_relu_backward")
def _leaky_relu_backward(grad: Node, x: Node, slope: Any, is_result: bool) -> Node:
    return b.where(b.gt(x, 0), grad, grad * slope)


@verifier_only("_softmax_backward_data")
def _softmax_backward(grad: Node, y: Node, dim: int, dtype: torch.dtype) -> Node:
    return b.cast(y * (grad - b.sum(grad * y, dim)), dtype)


@verifier_only("_log_softmax_backward_data")
def _log_softmax_backward(grad: Node, y: Node, dim: int, dtype: torch.dtype) -> Node:
    return b.cast(grad - b.exp(y) * b.sum(grad, dim), dtype)


@verifier_only("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(grad: Node, x: Node, *args: Any) -> Node:
    return _pullback(lambda x: FUSIBLE["nll_loss"](x, *args[:-1]), grad, x)[0]


@verifier_only("native_layer_norm_backward")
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
    axes = norms.normalized_axes(x, shape)
    normalized = (x - centre) * scale
    inner = grad if weight is None else mul(grad, weight)
    dx = scale * (inner - c.mean(inner, axes) - normalized * c.mean(inner * normalized, axes))
    summed = (b.reshape(b.sum(y, range(axes.start)), shape) for y in (grad * normalized, grad))
    results = zip((dx, *summed), wanted, strict=True)
    return tuple(b.cast(y, x.dtype) if needed else None for y, needed in results)


@verifier_only("slice_backward")
def _slice_backward(grad: Node, shape: Sequence[Size], *window: Any) -> Node:
    return indexing.slice_scatter(c.full(shape, 0, grad.dtype), grad, *window)


@verifier_only("select_backward")
def _select_backward(grad: Node, shape: Sequence[Size], dim: int, index: Size) -> Node:
    return indexing.select_scatter(c.full(shape, 0, grad.dtype), grad, dim, index)


@verifier_only("embedding_dense_backward")
def _embedding_backward(grad: Node, index: Node, rows: Size, padding: Size, by_count: bool) -> Node:
    if padding != -1 or by_count:
        raise Unsupported("the gradient of an embedding with padding_idx or scale_grad_by_freq")
    flat = b.reshape(grad, (-1, grad.shape[-1]))
    return c.scatter_sum(flat, b.reshape(index, with_size(flat.shape, 1, 1)), 0, rows)


@verifier_only("unfold_backward")
def _unfold_backward(grad: Node, shape: Sequence[Size], *window: Any) -> Node:
    return _pullback(lambda x: indexing.unfold(x, *window), grad, c.full(shape, 0, grad.dtype))[0]
