"""A head may be cut at any column, and its step is still one kernel."""

import random

import pytest
import torch
import torch.nn.functional as F
from blocks import Block, block, heads, rms_norm
from models.parity import assert_matches
from planner.harness import planned

from coda_algebra.lower import module as lowering
from coda_algebra.lower.device import build
from coda_algebra.runtime import gpu

BLOCKS = {}
START = {"x": "B S H", "g": "H; gain"}


def turned(x, cos, sin):
    """RoPE on the first columns of each head, as GPT-NeoX spells it."""
    first, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    u, v = first.chunk(2, -1)
    first = first * cos + torch.cat([-v, u], -1) * sin
    return torch.cat([first, rest], -1) if rest.shape[-1] else first


@block(BLOCKS, **START, w="480 H; weight", b="480", cos="S 20; table", sin="S 20; table")
def a_quarter_of_stacked_heads(x, g, w, b, cos, sin):
    q, k, v = heads(F.linear(rms_norm(x, g), w, b), 240).chunk(3, -1)
    return turned(q, cos, sin), turned(k, cos, sin), v


@block(BLOCKS, **START, w="216 H; weight", gq="72; gain", cos="S 72; table", sin="S 72; table")
def halves_of_normalised_heads(x, g, w, gq, cos, sin):
    return turned(rms_norm(heads(F.linear(rms_norm(x, g), w), 72), gq), cos, sin)


@block(BLOCKS, x="B S H", w="160 H; weight", scale="13; frozen", shift="B 1 1 27; frozen")
def odd_parts_with_vectors(x, w, scale, shift):
    low, high = F.linear(x, w).unflatten(-1, (-1, 40)).split([13, 27], -1)
    return torch.cat([high + shift, low * scale], -1)


def shuffled(seed):
    """Random slices of each head, some times a slice of a table, in a random order."""
    choose = random.Random(seed)
    size, total = (8 * choose.randint(2, 10) for _ in range(2))
    parts = []
    while left := total - sum(width for width, *_ in parts):
        width = choose.randint(1, min(left, size, 30))
        starts = choose.randint(0, size - width), choose.randint(0, 37 - width)
        parts.append((width, *starts, choose.random() < 0.4))

    def function(x, w, table):
        y = F.linear(x, w).unflatten(-1, (3, size))
        cut = ((y.narrow(-1, a, n), table.narrow(-1, b, n), flag) for n, a, b, flag in parts)
        return torch.cat([z * t if flag else z for z, t, flag in cut], -1)

    return Block(function, dict(x="B S H", w=f"{3 * size} H; weight", table="S 1 37; table"))


def source(block):
    return lowering.source([planned(block, torch.bfloat16)])


@pytest.mark.parametrize("name", BLOCKS)
def test_one_kernel_is_as_accurate_as_eager(name, device, emulated):
    block = BLOCKS[name]
    text = source(block)
    assert "take(" in text and "# In parts" not in text and "# Unfused" not in text
    assert_matches(block.function, *block.tensors(torch.bfloat16, device))


@pytest.mark.parametrize("seed", range(6))
def test_random_slices_of_heads(seed, device, emulated):
    block = shuffled(seed)
    assert "take(" in source(block)
    assert_matches(block.function, *block.tensors(torch.bfloat16, device))


def test_the_shuffles_compile_without_a_gpu():
    pytest.importorskip("cutlass", reason="needs the gpu extra")
    module = gpu.imported(source(BLOCKS["odd_parts_with_vectors"]))
    assert all(build.finished(build.entry(x)).exists() for x in build.kernels_of(module).values())
