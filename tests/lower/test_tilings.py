"""Every tiling covers its GEMM once, in whole waves and in halved ones."""

import itertools
import random
from collections import defaultdict
from types import SimpleNamespace

import emulator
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
from coda_algebra.lower.device.operands import BAND, GemmTiling, Segment, Staging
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

    pick = random.Random(0)
    plain = {
        "divide": lambda a, b: divmod(a % 2**32, b),
        "lesser": min,
        "greater": max,
        "choose": lambda c, a, b: a if c else b,
        "Int32": int,
    }
    for name, value in plain.items():
        monkeypatch.setattr(order, name, value)
    relays = 0
    for _ in range(300):
        pingpong, rows, across = pick.random() < 0.3, pick.randint(1, 6000), pick.randint(1, 40)
        relay, slab = not pingpong and pick.random() < 0.7, pick.choice([8, 16])
        tiling = GemmTiling("bf16", 128, 128, pingpong, 4, slab, Staging(0, 0, 0), relay=relay)
        depths = [pick.randint(1, 120) for _ in range(pick.randint(1, 2))]
        segment = Segment(None, 128 * across, 32, [], [], right=[[]])
        pairs = min(pick.choice([57, 66, 66, 72]), tiling.most_pairs(rows, [segment]))
        rows = pick.choice([rows, pick.randint(0, rows)])  # a loop skips rows after the launch
        taken = defaultdict(list)
        for block in range(2 * pairs):
            own = order.Order(tiling, across, block, 2 * pairs, rows, depths[0], sum(depths))
            for item in range(own.first, own.stop, own.step):
                work = order.Work.unpacked(tiling, *own.work(item).packed())
                assert not work.half or item >= own.last  # halves come last
                assert not work.half or own.work(item + own.step).half  # and no tile follows one
                for r in (0,) if work.half else (0, 64):
                    taken[work.row + r, work.column].append(work)
        wanted = itertools.product(range(0, -(-rows // BAND) * BAND, 64), range(across))
        assert set(taken) == set(wanted)
        slots = {}
        for works in taken.values():
            assert all(work.stages(0, depths[0])[1] for work in works)
            for i, depth in enumerate(depths):
                spans = (work.stages(i, depth) for work in works)
                assert sorted(a + k for a, n in spans for k in range(n)) == [*range(depth)]
            assert len(works) == 1 + bool(works[0].lead)
            for work in (work for work in works if work.lead):
                assert work.slot == works[0].slot < tiling.scratch[0] // 8
                assert slots.setdefault(work.slot, work[:2]) == work[:2]
        relays += bool(slots)
    assert relays > 30


def test_a_product_that_is_computed_twice_is_summed_in_one_order():
    block, sizes = BLOCKS["head_per_token"], {"M": 8192, "H": 4096, "V": 32768}
    for limit, staggers in (1 << 40, True), (0, False):
        schedule = planned(block, torch.bfloat16, options=Options(kept_head_bytes=limit), **sizes)
        assert ("stagger=" in lowering.source([schedule])) == staggers


RELAYED = {
    "two accumulators": lambda: residual_norm_swiglu(k=4360, h=520, f=424),
    "segments": lambda: three_projections_with_rope(k=4104, head=64),
    "summed factors": lambda: gate_backward_then_norm_backward(h=520, f=2568),
    "sum over rows": lambda: weight_gradient_with_epilogue(n=2312, k=1032),
}


@pytest.mark.parametrize("name", RELAYED)
def test_a_relay_is_right_and_repeatable(name, device, monkeypatch):
    monkeypatch.setattr(tilings, "_cost", lambda body, x: (not x.tiling.relay, -x.tiling.columns))
    case = RELAYED[name]()
    assert "relay=True" in lowering.source([case])
    if device == "cpu":
        check(case, emulator.executors(case)[0], 77, device)
        return
    (run,) = gpu.executors(case, torch.device(device))
    for tokens in (1, 200, 1700, 3000, 4400, 6000, 9000, 20001):
        check(case, run, tokens, device)
        first, second = (run(*draw(case, tokens, device)) for _ in range(2))
        assert all(map(torch.equal, first, second))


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
