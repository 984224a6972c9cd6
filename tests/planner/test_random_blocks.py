"""Whatever the block, its schedule equals eager PyTorch and is proved to."""

import random

import pytest
from planner.harness import assert_like_eager, planned
from planner.random_blocks import random_block

from coda_algebra.planner import Options
from coda_algebra.report import Plan

# Token counts of one, and counts that equal a width, make shapes ambiguous.
TOKENS = [(2, 7, 13), (2, 7, 13), (1, 1, 1), (3, 8, 24), (8, 1, 8), (1, 24, 301)]
# Adapters on heads, attention written out, maxima over tokens, and groups that combine.
UNUSUAL = [186, 229, 329, 348, 479, 545, 1037, 1108, 1147, 4565]


@pytest.mark.parametrize("seed", [*range(150), *UNUSUAL])
def test_random_block(seed):
    block, source = random_block(seed)
    print(source, block.specs)
    choose = random.Random(seed).choice
    sizes = dict(zip("BSM", choose(TOKENS), strict=True))
    options = Options(choose([0, 1.25]), loop_rows=50, kept_head_bytes=choose([0, 1 << 30]))
    schedule = planned(block, symbolic=choose([True, False]), options=options, **sizes)
    assert_like_eager(block, schedule, **sizes)
    verdict = Plan((schedule,)).verify()
    assert verdict, verdict
