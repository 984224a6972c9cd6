"""Convolutions, pools and the like, written as slices and products at symbolic sizes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_algebra.ir.aten import Unsupported

_POSITIONS, _OFFSETS = "xyz", "uvw"
_MAX_SLICES = 8


def _per_axis(rank: int, value: Any) -> list[Any]:
    listed = list(value) if isinstance(value, Sequence) else [value]
    return listed * rank if len(listed) == 1 else listed


def _padded(x: Tensor, margins: Sequence[tuple[Any, Any]], value: float = 0.0) -> Tensor:
    return F.pad(x, [n for margin in reversed(margins) for n in margin], value=value)


def _windows(x: Tensor, kernel: Sequence[Any], stride: Any, dilation: Any = 1) -> Tensor:
    """Replace the last axes by the windows' positions, followed by the offsets within them."""
    rank = len(kernel)
    for size, step, gap in zip(
        kernel, *(_per_axis(rank, n) for n in (stride, dilation)), strict=True
    ):
        span = (size - 1) * gap + 1
        windows = x.unfold(-rank, span, step)[..., ::gap]
        # The gradient of a slice is a padding, which is easier to prove equal than a scatter.
        if x.requires_grad and isinstance(size, int) and size <= _MAX_SLICES:
            count, last = windows.size(-rank - 1), x.movedim(-rank, -1)
            starts = (offset * gap for offset in range(size))
            taps = [last[..., n : n + (count - 1) * step + 1 : step] for n in starts]
            windows = torch.stack(taps, -1).movedim(-2, -rank - 1)
        x = windows
    return x


def _with_bias(y: Tensor, bias: Tensor | None, rank: int) -> Tensor:
    return y if bias is None else y + bias.view(-1, *[1] * rank)


def _convolved(x: Tensor, weight: Tensor, stride: Any, dilation: Any, groups: Any) -> Tensor:
    rank = weight.ndim - 2
    windows = _windows(x, weight.shape[2:], stride, dilation)
    grouped = windows.unflatten(-2 * rank - 1, (groups, -1)), weight.unflatten(0, (groups, -1))
    at, within = _POSITIONS[:rank], _OFFSETS[:rank]
    y = torch.einsum(f"...gc{at}{within},goc{within}->...go{at}", *grouped)
    return y.flatten(-rank - 2, -rank - 1)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    rank = weight.ndim - 2
    if padding == "same":
        spans = [
            (n - 1) * gap
            for n, gap in zip(weight.shape[2:], _per_axis(rank, dilation), strict=True)
        ]
        margins = [(span // 2, span - span // 2) for span in spans]
    else:
        margins = [(n, n) for n in _per_axis(rank, 0 if padding == "valid" else padding)]
    y = _convolved(_padded(input, margins), weight, stride, dilation, groups)
    return _with_bias(y, bias, rank)


def _transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    """Spread the input out with zeros, and convolve it with the mirrored weight."""
    rank, margins = weight.ndim - 2, []
    options = (_per_axis(rank, n) for n in (stride, padding, output_padding, dilation))
    for axis, step, crop, extra, gap in zip(range(-rank, 0), *options, strict=True):
        spread = F.pad(input.movedim(axis, -1).unsqueeze(-1), (0, step - 1))
        input = spread.flatten(-2).movedim(-1, axis)
        margin = (weight.size(axis) - 1) * gap - crop
        margins.append((margin, margin + extra - (step - 1)))
    mirrored = weight.flip(list(range(-rank, 0))).unflatten(0, (groups, -1)).transpose(1, 2)
    y = _convolved(_padded(input, margins), mirrored.flatten(0, 1), 1, dilation, groups)
    return _with_bias(y, bias, rank)


def _pooled(
    x: Tensor, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1, fill: float = 0
) -> Tensor:
    """Each window's elements along the last axis."""
    padded = _padded(x, [(n, n) for n in _per_axis(rank, padding)], fill)
    stride = kernel if stride in (None, [], ()) else stride
    return _windows(padded, _per_axis(rank, kernel), stride, dilation).flatten(-rank)


def _average_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if ceil_mode or not input.is_floating_point():  # an average of integers is truncated
        return NotImplemented
    windows = _pooled(input, rank, kernel_size, stride, padding)
    if divisor_override or count_include_pad:
        return windows.sum(-1) / (divisor_override or windows.size(-1))
    return windows.sum(-1) / _pooled(
        torch.ones_like(input), rank, kernel_size, stride, padding
    ).sum(-1)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if ceil_mode or return_indices or not input.is_floating_point():  # it pads with -inf
        return NotImplemented
    return _pooled(input, rank, kernel_size, stride, padding, dilation, -math.inf).max(-1).values


def _pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    parts = input.unflatten(-3, (-1, upscale_factor, upscale_factor))
    return torch.einsum("...uvxy->...xuyv", parts).flatten(-2).flatten(-3, -2)


def _pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    parts = input.unflatten(-1, (-1, downscale_factor)).unflatten(-3, (-1, downscale_factor))
    return torch.einsum("...xuyv->...uvxy", parts).flatten(-5, -3)


def _channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def _pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    if mode == "constant":
        return NotImplemented
    if any(n < 0 for n in pad):
        raise Unsupported(f"negative padding in mode {mode!r}")
    for axis, before, after in zip(itertools.count(-1, -1), pad[::2], pad[1::2]):
        x = input.movedim(axis, -1)
        size = x.size(-1)
        if mode == "replicate":
            head, tail = (
                x[..., :1].expand(*x.shape[:-1], before),
                x[..., -1:].expand(*x.shape[:-1], after),
            )
        elif mode == "reflect":
            head, tail = x.narrow(-1, 1, before).flip(-1), x.flip(-1).narrow(-1, 1, after)
        else:
            head, tail = x.narrow(-1, size - before, before), x.narrow(-1, 0, after)
        input = torch.cat([head, x, tail], -1).movedim(-1, axis)
    return input


WINDOWS: dict[Any, Callable[..., Any]] = {
    F.pixel_shuffle: _pixel_shuffle,
    F.pixel_unshuffle: _pixel_unshuffle,
    F.channel_shuffle: _channel_shuffle,
    F.pad: _pad,
}
for _rank in (1, 2, 3):
    WINDOWS[getattr(F, f"conv{_rank}d")] = _convolution
    WINDOWS[getattr(F, f"conv_transpose{_rank}d")] = _transposed_convolution
    WINDOWS[getattr(F, f"avg_pool{_rank}d")] = functools.partial(_average_pool, _rank)
    WINDOWS[getattr(F, f"max_pool{_rank}d")] = functools.partial(_max_pool, _rank)

OPERATORS = {
    torch.ops.aten.avg_pool2d.default: WINDOWS[F.avg_pool2d],
    torch.ops.aten.avg_pool3d.default: WINDOWS[F.avg_pool3d],
}
"""Those that PyTorch's own functions reach, as `lp_pool2d` does, unseen above autograd."""
