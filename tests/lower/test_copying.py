"""Copies that move 16 bytes at a time give the bits that PyTorch's own give."""

import random

import pytest
import torch

from coda_algebra.lower.device import copying


def strided(draw, shape, dtype, device):
    """Any bits, NaNs too, with the axes in any order, and gaps and an offset in the last."""
    order, (start, gap) = draw.sample(range(3), 3), draw.choices([0, 0, 3, 8, 16], k=2)
    sizes = [shape[axis] for axis in order]
    room = [*sizes[:2], (start + sizes[2] + gap) * dtype.itemsize]
    bits = torch.randint(256, room, dtype=torch.uint8, device=device).view(dtype)
    return bits[..., start : start + sizes[2]].permute(*map(order.index, range(3)))


def as_bytes(x):
    return x.contiguous().flatten().view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_any_layout_is_copied_bit_for_bit(dtype, device, monkeypatch):
    monkeypatch.setattr(copying, "_LONG_COPY", 1)
    draw = random.Random(0)
    for _ in range(200):
        shape, axis = draw.choices([2, 5, 16, 32], k=3), draw.randrange(3)
        x, y = (strided(draw, shape, dtype, device) for _ in range(2))
        y = y[:1].expand(shape) if draw.random() < 0.3 else y
        rows = copying.reshaped(y, shape[0] * shape[1], shape[2])
        assert rows.shape == y.flatten(0, 1).shape and as_bytes(rows).equal(as_bytes(y))
        joined, expected = copying.concatenated([x, y], axis), torch.cat([x, y], axis)
        assert joined.shape == expected.shape and as_bytes(joined).equal(as_bytes(expected))
