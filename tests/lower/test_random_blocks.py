"""Whatever the block, its generated module computes what the reference executor does."""

import random

import pytest
import torch
import torch.nn.functional as F
from blocks import Block, rms_norm
from planner.harness import planned, results, runner
from planner.random_blocks import random_block

from coda_algebra.lower.module import symbols
from coda_algebra.planner import Options
from coda_algebra.runtime import function, reference


def block_of_heads(seed):
    """Maps on heads, with operands that are shared in every way, and sums along any axes."""
    draw = random.Random(seed)
    count, size = draw.choice([2, 3, 6]), draw.choice([32, 40, 288])
    shapes = [f"M {count} 1", f"{count} {size}", f"{size}", f"M 1 {size}", f"{count} 1", "M 1 1"]
    shapes = [shapes[0], *draw.sample(shapes, 2)]
    moves = [
        lambda t: rms_norm(t, 1),
        lambda t: torch.cat([t[..., 16:], t[..., :16:2], -t[..., 1:16:2]], -1),
        lambda t: t.flatten(1).tanh().view(t.shape),
        lambda t: t.softmax(-1),
    ]
    chosen, axes = draw.choices(moves, k=3), draw.choice([2, 1, (1, 2), 0, (0, 1)])

    def run(x, w, *operands):
        t = F.linear(x, w).unflatten(-1, (count, size))
        for move, operand in zip(chosen, operands, strict=True):
            t = move(t) * operand
        return t, t.square().sum(axes)

    specs = {f"operand{i}": f"{shape}; gain" for i, shape in enumerate(shapes)}
    return Block(run, {"x": "M H", "w": f"{count * size} H; weight", **specs})


def block_of_sequences(seed):
    """Operands that sequences, positions or both share, and sums over each of those."""
    draw, size = random.Random(seed), 8 * (1 + seed % 2)
    shapes = ["B 1 F", "B 1 1", "1 S F", "B S 1", "F", "B S F"]
    moves = [
        lambda t, w: rms_norm(t, 1),
        lambda t, w: t @ w,
        lambda t, w: t - t.tanh().mean(1, keepdim=True),
        lambda t, w: t * t.mean(0).cos(),
        lambda t, w: t - t.amax(1, keepdim=True),
        lambda t, w: t.softmax(1) * 50,
        lambda t, w: torch.cat([t[..., size:], -t[..., :size]], -1),
    ]
    chosen, axes = draw.choices(moves, k=3), draw.choice([1, 1, 0, (1, 2), (0, 1)])

    def run(x, w, square, *operands):
        t = F.linear(x, w)
        for move, operand in zip(chosen, operands, strict=True):
            t = move(t, square) * operand
        return *[t][: seed % 3], t.square().sum(axes)

    specs = {f"operand{i}": f"{x}; gain" for i, x in enumerate(draw.choices(shapes, k=3))}
    return Block(run, {"x": "B S H", "w": "F H; weight", "square": "F F; weight", **specs})


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize(
    "draw", [block_of_heads, block_of_sequences, lambda seed: random_block(seed)[0]]
)
def test_random_block(draw, seed, emulated, monkeypatch):
    block, options = draw(seed), Options(kept_head_bytes=0)
    schedule = planned(block, torch.bfloat16, options=options)
    tensors = block.tensors(torch.bfloat16)
    got = results(runner(schedule), tensors)
    passes = [reference.executor(x, symbols(schedule)) for x in schedule.passes]
    monkeypatch.setattr(function, "executors", lambda *_: passes)
    function.bind.cache_clear()
    for ours, expected in zip(got, results(runner(schedule), tensors), strict=True):
        if expected is None:
            assert ours is None
            continue
        size = expected.float().norm() + 0.1  # a scale before a norm has a gradient near 0
        assert (ours.float() - expected.float()).norm() <= 0.02 * size
