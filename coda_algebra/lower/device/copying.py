"""Strided copies. PyTorch works out the place of each element, so 16 bytes go as one element."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

_LONG_COPY = 1 << 21  # elements; a shorter copy takes less time than its two views on the host
_FEW_PIECES = 8


def copied_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, for equal shapes and dtypes."""
    if source.numel() >= _LONG_COPY and _is_in_pieces(source) and _is_in_pieces(target):
        target.view(torch.complex128).copy_(source.view(torch.complex128))
        return target
    return target.copy_(source)


def _is_in_pieces(x: Tensor) -> bool:
    *strides, step = x.stride()
    counts = *strides, x.shape[-1], int(x.storage_offset())
    return step == 1 and not x.data_ptr() % 16 and not any(n * x.itemsize % 16 for n in counts)


def reshaped(x: Tensor, *shape: int) -> Tensor:
    """`x.reshape(shape)`."""
    if x.is_contiguous() or x.numel() < _LONG_COPY:
        return x.reshape(shape)
    with contextlib.suppress(RuntimeError):
        return x.view(shape)
    return copied_into(x.new_empty(x.shape), x).view(shape)


def concatenated(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """`torch.cat`, which is fast only if all pieces are contiguous."""
    is_short = sum(map(Tensor.numel, pieces)) < _LONG_COPY
    if is_short or len(pieces) > _FEW_PIECES or all(map(Tensor.is_contiguous, pieces)):
        return torch.cat([*pieces], axis)
    shape, sizes = [*pieces[0].shape], [x.shape[axis] for x in pieces]
    shape[axis] = sum(sizes)
    whole = pieces[0].new_empty(shape)
    for place, piece in zip(whole.split_with_sizes(sizes, axis), pieces, strict=True):
        copied_into(place, piece)
    return whole
