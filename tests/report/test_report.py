"""A plan as text and as data."""

import json
import re

import torch
import torch.nn.functional as F
from blocks import BLOCKS, Block
from planner.harness import planned

from coda_algebra import lower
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
        "w_acc = x @ w.T",
        "z = w_acc * gain",
        "scale_parts = sum(z ** 2, 1)  (partials)",
    ]
    assert gemm["primitives"] == ["maps", "vectors", "tiles", "tile reductions"]


def normed(a, x, wo, gain, bias, w):
    h = x + F.linear(a, wo)
    return F.silu(F.linear(F.layer_norm(h, gain.shape, gain, bias), w))


NORMED = Block(
    normed, dict(a="M H", x="M H", wo="H H; weight", gain="H", bias="H", w="F H; weight")
)


def test_unnamed_values_are_named_after_their_neighbours_in_the_source_too():
    plan = Plan((planned(NORMED, torch.bfloat16),))
    stored = {x for steps in plan.to_dict().values() for step in steps for x in step["outputs"]}
    assert {"h_sum", "h_sumsq", "h_scaled", "w_acc", "out0", "dw_acc"} <= stored
    assert "h_sumsq" in plan.source() and plan.source() == lower.source(plan.parts)


def test_the_printed_formulas_compute_the_block_and_its_gradients():
    text = str(Plan((planned(NORMED, torch.bfloat16, H=64, F=128),)))
    shapes = dict(a=(5, 64), x=(5, 64), wo=(64, 64), gain=(1, 64), bias=(1, 64), w=(128, 64))
    given = {k: torch.randn(shape).double().requires_grad_() for k, shape in shapes.items()}
    values = vars(torch) | given | {"grad_out0": torch.randn(5, 128).double()}
    values |= {"sum": lambda x, axis: x.sum(axis, keepdim=True), "maximum": torch.clamp_min}
    steps = re.sub(r"\n {9}", " ", text[: text.index("not fused")]).replace("(partials)", "")
    for formula in re.findall(r"\w+ = [^;\n]+", steps.partition("\n")[2]):
        exec(formula.replace("_parts =", " =", 1).replace("_parts", ""), values)
    result = normed(*(x.squeeze(0) for x in given.values()))
    gradients = torch.autograd.grad(result, list(given.values()), values["grad_out0"])
    printed = [values[name] for name in ("out0", "da", "dh", "dwo", "dgain", "dbias", "dw")]
    torch.testing.assert_close(printed, [result, *gradients])


def test_what_is_left_out_has_a_line_a_reason_and_a_remedy():
    block = Block(lambda x, w: (x @ w).amax(0), dict(x="M H", w="H F; weight"))
    text = " ".join(str(Plan((planned(block),))).split())
    assert re.search(r"not fused into a GEMM region 1 forward 2 at \S*test_report.py:", text)
    assert "it mixes rows; of such ops, only a sum over all tokens fuses" in text


def test_repeated_layers_are_shown_once():
    layers = (schedule("llama"), ATTENTION) * 80
    plan = Plan((schedule("norm_alone"), ATTENTION, *layers, schedule("last_layer")))
    text = str(plan)
    assert text.count("\n") < 100 and len(plan.schedules) == 3
    assert "region 2 (80 times)" in text and "attention (81 times) at model.py:7" in text
    assert "pick by comparison" in " ".join(plan.describe().split())


def test_a_long_plan_gives_each_reason_once_and_fits_a_screen():
    others = [
        Unfused(f"op{i}", f"aten.op{i}.default has no translation", f"model.py:{i}: y = op{i}(x)")
        for i in range(150)
    ]
    plan = Plan((schedule("llama"), *others))
    text = str(plan)
    assert len(text.splitlines()) < 100 and text.count("has no") == 1
    assert "op0 at model.py:0, op1 at line 1," in text and "plan.describe() shows" in text
    assert "[2] row-scale commutation" in text and "y = op149(x)" in plan.describe()
