"""Layers that PyTorch cannot run at symbolic sizes, written in operators that it can."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_algebra.ir.aten import Unsupported

Bias = Tensor | None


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


def _gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None
) -> Tensor:
    fresh, kept = F.linear(input, w_ih, b_ih).chunk(3, -1), F.linear(hx, w_hh, b_hh).chunk(3, -1)
    reset, update = (torch.sigmoid(fresh[gate] + kept[gate]) for gate in (0, 1))
    return (1 - update) * torch.tanh(fresh[2] + reset * kept[2]) + update * hx


def _gates(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None
) -> Tensor:
    return F.linear(input, w_ih, b_ih) + F.linear(hx, w_hh, b_hh)


def _lstm_cell(
    input: Tensor, hx: Sequence[Tensor], *args: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    enter, forget, new, leave = _gates(input, hx[0], *args, **options).chunk(4, -1)
    cell = forget.sigmoid() * hx[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Bias = None) -> Tensor:
    y = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return y if bias is None else y + bias


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    mode: str = "mean",
    per_sample_weights: Bias = None,
    **options: Any,
) -> Any:
    """Bags of one length, with no option that changes the table or its gradient."""
    if input.ndim != 2 or options["scale_grad_by_freq"]:
        return NotImplemented
    if any(options[name] is not None for name in ("offsets", "max_norm", "padding_idx")):
        return NotImplemented
    rows = F.embedding(input, weight)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(-1)
    return rows.max(1).values if mode == "max" else getattr(rows, mode)(1)


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Any, full: bool, eps: float, reduction: str
) -> Any:
    if not isinstance(var, Tensor):
        return NotImplemented
    var = var.unsqueeze(-1) if var.ndim < input.ndim else var
    # PyTorch refuses a negative variance, as a root does. Its floor is hidden from the gradient.
    floored = var.detach().clamp(min=eps) + 0 * var.detach().sqrt() + (var - var.detach())
    losses = (floored.log() + (input - target) ** 2 / floored + full * math.log(2 * math.pi)) / 2
    return losses if reduction == "none" else getattr(losses, reduction)()


LAYERS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: _attention,
    F.group_norm: _group_norm,
    F.bilinear: _bilinear,
    F.embedding_bag: _embedding_bag,
    F.gaussian_nll_loss: _gaussian_nll_loss,
    torch.gru_cell: _gru_cell,
    torch.lstm_cell: _lstm_cell,
    torch.rnn_tanh_cell: lambda *args, **options: _gates(*args, **options).tanh(),
    torch.rnn_relu_cell: lambda *args, **options: _gates(*args, **options).relu(),
}
