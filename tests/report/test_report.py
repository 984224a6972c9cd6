"""A plan as text and as data."""

import json

import torch
import torch.nn.functional as F
from blocks import BLOCKS, Block
from planner.harness import planned

from coda_algebra.planner import Unfused
from coda_algebra.report import Plan

REAL = dict(M=16384, B=4, S=4096, H=2048, F=5632, D=128, Q=2048, G=512, V=32768)
ATTENTION = Unfused("attention", "it mixes tokens", "model.py:7", bytes=10, flops=20)


def schedule(name):
    return planned(BLOCKS[name], torch.bfloat16, **REAL)


def test_the_dict_lists_every_step_with_its_figures():
    layer = schedule("paper")
    steps = json.loads(json.dumps(Plan((layer, ATTENTION, layer)).to_dict()))
    assert [x["kind"] for x in steps["forward"]] == ["gemm"] * 4 + ["torch"] + ["gemm"] * 4
    assert len(steps["backward"]) == 21
    forward = 2 * 16384 * 2048 * (4 * 2048 + 3 * 5632)
    assert [sum(x["flops"] for x in part) for part in steps.values()] == [
        2 * forward + 20,
        4 * forward + 40,
    ]
    for step in steps["forward"] + steps["backward"]:
        assert step["ops"] and 0 < step["bytes"] <= step["unfused_bytes"]
        assert ("reason" in step) == (step["kind"] in ("rows", "torch"))


def test_a_gemms_bytes_are_its_operands_its_tiles_and_its_partials():
    first = Plan((schedule("paper"),)).to_dict()["forward"][0]
    tile, weight, gain, partials = 16384 * 2048 * 2, 2048 * 2048 * 2, 2048 * 2, 16384 * 16 * 4
    assert first["bytes"] == 4 * tile + weight + gain + partials


def test_formulas_use_the_users_names():
    def function(x, w, gain):
        z = F.linear(x, w) * gain
        scale = z.square().sum(-1)
        return z, scale

    block = Block(function, dict(x="M H", w="F H; weight", gain="F"))
    gemm = Plan((planned(block),)).to_dict()["forward"][0]
    assert gemm["formulas"] == [
        "acc1 = x @ w.T",
        "z = acc1 * gain",
        "scale_parts = sum(z ** 2, 1)  (partials)",
    ]
    assert gemm["primitives"] == ["maps", "vectors", "tiles", "tile reductions"]


def test_what_is_left_out_has_a_line_a_reason_and_a_remedy():
    block = Block(lambda x, w: (x @ w).amax(0), dict(x="M H", w="H F; weight"))
    text = " ".join(str(Plan((planned(block),))).split())
    assert "not fused at" in text and "test_report.py:" in text
    assert "it mixes rows; of such ops, only a sum over all tokens fuses" in text


def test_repeated_layers_are_shown_once():
    layers = (schedule("llama"), ATTENTION) * 80
    plan = Plan((schedule("norm_alone"), ATTENTION, *layers, schedule("last_layer")))
    text = str(plan)
    assert text.count("\n") < 100 and len(plan.schedules) == 3
    assert "region 2 (80 times)" in text and "attention (81 times) at model.py:7" in text
    assert "block log-sum-exp" in " ".join(plan.describe().split())
