"""Every tiling covers its GEMM once, in whole waves and in halved ones."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from blocks import BLOCKS
from kernel_cases import (
    check,
    draw,
    gate_backward_then_norm_backward,
    residual_norm_swiglu,
    three_projections_with_rope,
    weight_gradient_with_epilogue,
)
from planner.harness import planned

from coda_algebra.lower import module as lowering
from coda_algebra.lower import tiling as tilings
from coda_algebra.lower.device.operands import BAND, GemmTiling, Staging
from coda_algebra.planner import Options
from coda_algebra.runtime import gpu

DEEP = {
    "two accumulators": lambda: residual_norm_swiglu(k=840, h=520, f=424),
    "segments": lambda: three_projections_with_rope(k=648, head=64),
    "summed factors": lambda: gate_backward_then_norm_backward(h=520, f=712),
    "sum over rows": lambda: weight_gradient_with_epilogue(n=2312, k=2056),
}


def test_the_pairs_take_each_part_of_the_result_once(monkeypatch):
    pytest.importorskip("cutlass", reason="needs the gpu extra")
    from coda_algebra.lower.device import order

    arch, pick = SimpleNamespace(), random.Random(0)
    plain = {"divide": divmod, "lesser": min, "choose": lambda c, a, b: a if c else b}
    for name, value in (plain | {"cute": SimpleNamespace(arch=arch)}).items():
        monkeypatch.setattr(order, name, value)
    for _ in range(200):
        pingpong, rows, across = pick.random() < 0.3, pick.randint(1, 6000), pick.randint(1, 40)
        tiling = GemmTiling("bf16", 128, 128, pingpong, 4, pick.choice([8, 16]), Staging(0, 0, 0))
        pairs = min(pick.choice([57, 66, 66]), order.most_items(tiling, rows, across))
        rows = pick.choice([rows, pick.randint(0, rows)])  # a loop skips rows after the launch
        taken = Counter()
        for block in range(2 * pairs):
            arch.block_idx, arch.grid_dim = [block].copy, [2 * pairs].copy
            own = order.Order(tiling, rows, across)
            for item in range(own.first, own.stop, own.step):
                row, column = own.locate(item)
                assert item < own.whole or item + own.step >= own.stop  # a half comes last
                taken.update((row + r, column) for r in ((0, 64) if item < own.whole else (0,)))
        wanted = itertools.product(range(0, -(-rows // BAND) * BAND, 64), range(across))
        assert taken == Counter(wanted)


def test_a_product_that_is_computed_twice_is_summed_in_one_order():
    block, sizes = BLOCKS["head_per_token"], {"M": 8192, "H": 4096, "V": 32768}
    for limit, staggers in (1 << 40, True), (0, False):
        schedule = planned(block, torch.bfloat16, options=Options(kept_head_bytes=limit), **sizes)
        assert ("stagger=" in lowering.source([schedule])) == staggers


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [256, 192, 64])
@pytest.mark.parametrize("in_order", [False, True])
def test_two_groups_that_share_a_tile_are_right_and_repeatable(columns, in_order, monkeypatch):
    def distance(body, choice):
        return choice.tiling.pingpong, abs(choice.tiling.columns - columns)

    monkeypatch.setattr(tilings, "_cost", distance)
    cases = [SimpleNamespace(**vars(x()) | {"recomputes": in_order}) for x in DEEP.values()]
    for case, (run,) in [(x, gpu.executors(x, torch.device("cuda"))) for x in cases]:
        assert ("stagger=" in lowering.source([case])) != in_order
        for tokens in (1, 200, 4400, 6000, 20001):
            check(case, run, tokens, "cuda")
        first, second = (run(*draw(case, 6000, "cuda")) for _ in range(2))
        assert all(map(torch.equal, first, second))
