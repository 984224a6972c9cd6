"""Code grows no faster than a power of the depth, where values are used again and again."""

import pytest
import torch
from blocks import Block
from planner.harness import planned

from coda_algebra.lower import module as lowering

ROUNDS = {
    "row reductions": lambda x: x / x.sum(-1, keepdim=True) + x,
    "doubling": lambda x: x + x,
    "butterfly": lambda x: torch.cat([x[:, ::2] + x[:, 1::2], x[:, ::2] - x[:, 1::2]], -1),
}


@pytest.mark.parametrize("name", ROUNDS)
def test_thirty_rounds_are_lowered(name):
    def function(x, w):
        x = x @ w
        for _ in range(30):
            x = ROUNDS[name](x)
        return x

    schedule = planned(Block(function, {"x": "M 64", "w": "64 64; weight"}), torch.bfloat16)
    assert len(lowering.source([schedule])) < 500_000
