"""Strided copies, which PyTorch makes at a third of memory's speed, or less if they transpose."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from coda_algebra.lower.device.build import build_scope
from coda_algebra.lower.device.kernel import Kernel
from coda_algebra.lower.device.operands import Transposing

_LONG_COPY = 1 << 21  # elements; a shorter copy takes less time than choosing how to make it
_FEW_PIECES = 8
_SHORTEST_SIDE = 16  # of a matrix that a kernel transposes

_transpose_2 = Kernel("source target", Transposing("bf16"))
_transpose_4 = Kernel("source target", Transposing("f32"))
_TRANSPOSERS = {2: _transpose_2, 4: _transpose_4}


def copied_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, for equal shapes."""
    alike = source.is_cuda and target.is_cuda and source.dtype == target.dtype
    if not alike or source.numel() < _LONG_COPY or source.is_neg():
        return target.copy_(source)
    if _is_in_pieces(source) and _is_in_pieces(target):  # then 16 bytes go as one element
        target.view(torch.complex128).copy_(source.view(torch.complex128))
    elif (kernel := _TRANSPOSERS.get(source.itemsize)) and (stacks := stacked(source, target)):
        if kernel.load is None:
            build_scope(globals())
        kernel(*stacks)
    else:
        target.copy_(source)
    return target


def stacked(source: Tensor, target: Tensor) -> tuple[int, Tensor, Tensor] | None:
    """If a copy transposes matrices: their count, and both tensors as stacks of them."""
    axes: list[tuple[int, int, int]] = []  # sizes and strides, with neighbours joined
    listed = zip(source.shape, source.stride(), target.stride(), strict=True)
    for size, read, written in sorted((x for x in listed if x[0] > 1), key=lambda x: -x[2]):
        continues = axes and axes[-1][1:] == (size * read, size * written)
        axes.append((size * (axes.pop()[0] if continues else 1), read, written))
    match axes:
        case [*outer, (width, 1, written), (height, read, 1)] if len(outer) < 2:
            count, *strides = outer[0] if outer else (1, height * read, width * written)
            fits = strides == [height * read, width * written]
            if fits and min(height, width) >= _SHORTEST_SIDE:
                source = source.as_strided((count * height, width), (read, 1))
                return count, source, target.as_strided((count * width, height), (written, 1))
    return None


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
