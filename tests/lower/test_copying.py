"""Copies that transpose, or move 16 bytes at a time, give the bits that PyTorch's own give."""

import random

import pytest
import torch
import torch.nn.functional as F
from models.parity import assert_matches, leaf, weight

import coda_algebra as ca
from coda_algebra.lower.device import build, copying


def strided(draw, shape, dtype, device):
    """Any bits, NaNs too, with the axes in any order, and gaps and an offset in the last."""
    order, (start, gap) = draw.sample(range(3), 3), draw.choices([0, 0, 3, 8, 16], k=2)
    sizes = [shape[axis] for axis in order]
    room = [*sizes[:2], (start + sizes[2] + gap) * dtype.itemsize]
    bits = torch.randint(256, room, dtype=torch.uint8, device=device).view(dtype)
    return bits[..., start : start + sizes[2]].permute(*map(order.index, range(3)))


def as_bytes(x):
    return x.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_any_layout_is_copied_bit_for_bit(dtype, device, monkeypatch):
    monkeypatch.setattr(copying, "_LONG_COPY", 1)
    draw = random.Random(0)
    for _ in range(200):
        shape, axis = draw.choices([1, 5, 16, 32, 131], k=3), draw.randrange(3)
        x, y = (strided(draw, shape, dtype, device) for _ in range(2))
        y = y[:1].expand(shape) if draw.random() < 0.3 else y
        rows = copying.reshaped(y, shape[0] * shape[1], shape[2])
        assert rows.shape == y.flatten(0, 1).shape and as_bytes(rows).equal(as_bytes(y))
        joined, expected = copying.concatenated([x, y], axis), torch.cat([x, y], axis)
        assert joined.shape == expected.shape and as_bytes(joined).equal(as_bytes(expected))


def test_stacks_show_the_elements_of_both_tensors():
    draw, found = random.Random(0), 0
    for _ in range(300):
        shape = draw.choices([1, 5, 16, 33], k=3)
        source, target = (strided(draw, shape, torch.int16, "cpu") for _ in range(2))
        if stacks := copying.stacked(source, target):
            count, read, written = stacks
            written.unflatten(0, (count, -1)).copy_(read.unflatten(0, (count, -1)).mT)
            assert target.equal(source)
            found += 1
    assert found > 20


def test_the_transposing_kernels_compile_without_a_gpu():
    pytest.importorskip("cutlass", reason="needs the gpu extra")
    build.build(copying)
    entries = [build.finished(build.entry(x)) for x in build.kernels_of(copying).values()]
    assert len(entries) == 2 and all(x.exists() for x in entries)


def test_a_gradient_that_two_gemms_read_is_brought_into_rows_once():
    x, w = (
        torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in [(2, 64, 32), (48, 32)]
    )
    text = ca.plan(lambda x, w: F.linear(x, w).mT.cumsum(2), x, w).source()
    assert text.split("def backward")[1].count("reshaped(grad_") == 1


def test_a_convolution_after_a_region_copies_its_input_in_neither_pass(device, monkeypatch):
    monkeypatch.setattr(copying, "_LONG_COPY", 1)

    def mixed(x, w, taps):
        y = F.linear(x, w).mT
        return F.conv1d(y, taps, padding=3, groups=len(taps)), y.mT.view(-1)

    tensors = leaf(2, 70, 32, device=device), weight(48, 32, device), leaf(48, 1, 4, device=device)
    fast = ca.compile(mixed)
    assert_matches(mixed, *tensors, fast=fast)
    saved = fast(*tensors)[0].grad_fn._saved_input
    assert saved.shape == (2, 48, 70) and saved.is_contiguous()
