"""Functions that PyTorch cannot run at symbolic sizes, written in operators that it can."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_algebra.ir import build
from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.tracing.complex_pairs import Complex, polar
from coda_algebra.ir.tracing.symbolic import SYMBOLIC, from_torch
from coda_algebra.ir.tracing.tensor import Traced


def _tensor(data: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if not isinstance(data, SYMBOLIC):
        return NotImplemented
    real = torch.get_default_dtype() if isinstance(data, torch.SymFloat) else None
    return Traced(build.cast(build.const(from_torch(data), real), dtype or real or torch.int64))


def _one_hot(labels: Tensor, num_classes: Any = -1) -> Any:
    if not isinstance(num_classes, torch.SymInt):
        return NotImplemented
    return (labels.unsqueeze(-1) == torch.arange(num_classes)).long()  # type: ignore[call-overload]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise Unsupported("dropout is random")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal and attn_mask is not None:
        raise Unsupported("attention with both attn_mask and is_causal, on which backends differ")
    if is_causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ value
    if attn_mask is None:
        return scores.softmax(-1) @ value
    if attn_mask.dtype != torch.bool:
        bias, attn_mask = attn_mask, attn_mask > -math.inf
        scores = scores + bias.masked_fill(~attn_mask, 0)
    # A row that is hidden altogether gives zeros.
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp() * attn_mask
    total = weights.sum(-1, keepdim=True)
    return weights / total.masked_fill(total == 0, 1) @ value


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    grouped = input.unflatten(1, (num_groups, -1)).flatten(2)
    y = F.layer_norm(grouped, grouped.shape[-1:], eps=eps).reshape(input.shape).movedim(1, -1)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1)


def _conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Any:
    if isinstance(padding, str):
        return NotImplemented
    stride, padding, dilation = (
        n[0] if isinstance(n, Sequence) else n for n in (stride, padding, dilation)
    )
    span = (weight.size(-1) - 1) * dilation + 1
    windows = F.pad(input, (padding, padding)).unfold(-1, span, stride)[..., ::dilation]
    grouped = windows.unflatten(-3, (groups, -1)), weight.unflatten(0, (groups, -1))
    y = torch.einsum("...gclk,gock->...gol", *grouped).flatten(-3, -2)
    return y if bias is None else y + bias.unsqueeze(-1)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _linspace(
    start: Any, end: Any, steps: Any, dtype: torch.dtype | None = None, **options: Any
) -> Any:
    if options.get("requires_grad") or (dtype is not None and not dtype.is_floating_point):
        return NotImplemented
    share = torch.arange(steps, dtype=dtype or torch.get_default_dtype()) / torch.sym_max(
        steps - 1, 1
    )
    return share * end + (1 - share) * start


def _times(x: Tensor, y: Any) -> Any:
    return Complex.of(x) * y if isinstance(y, complex) else NotImplemented


SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
    F.one_hot: _one_hot,
    F.scaled_dot_product_attention: _attention,
    F.group_norm: _group_norm,
    F.conv1d: _conv1d,
    torch.cdist: _cdist,
    torch.linspace: _linspace,
    torch.linalg.multi_dot: lambda tensors: functools.reduce(torch.matmul, tensors),
    torch.complex: lambda real, imag: Complex(*torch.broadcast_tensors(real, imag)),
    torch.polar: polar,
    torch.view_as_complex: lambda pairs: Complex(*pairs.unbind(-1)),
    torch.Tensor.mul: _times,
}
"""Each returns NotImplemented for arguments that PyTorch's own function can take."""
