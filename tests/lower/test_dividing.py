"""A step that no one kernel takes runs as several, and only what none takes is left to PyTorch."""

import re

import pytest
import torch
import torch.nn.functional as F
from blocks import RAGGED, TOKENS, Block, block, heads, rms_norm
from models.parity import assert_matches
from planner.harness import kinds, planned, runner

import coda_algebra as ca
from coda_algebra.lower import module as lowering
from coda_algebra.lower.device import build
from coda_algebra.planner.verification import verify_schedules
from coda_algebra.runtime import gpu

BLOCKS = {}
START = {"x": "B S H", "g": "H; gain"}


def turned(x, cos, sin):
    """RoPE on the first columns of each head."""
    size = cos.shape[-1]
    u, v, rest = x[..., :size], x[..., size : 2 * size], x[..., 2 * size :]
    return torch.cat([u * cos - v * sin, v * cos + u * sin, rest], -1)


@block(BLOCKS, **START, w="F H; weight", w1="1 H; weight", w6="6 H; weight", b="6")
def narrow_siblings(x, g, w, w1, w6, b):
    n = rms_norm(x, g)
    return F.silu(F.linear(n, w)), F.linear(n, w1).sigmoid(), F.logsigmoid(F.linear(n, w6, b))


@block(BLOCKS, **START, w="F H; weight", wr="8 H; weight", w1="1 H; weight")
def router_and_gate(x, g, w, wr, w1):
    n = rms_norm(x, g)
    return F.silu(F.linear(n, w)), F.linear(n, wr).softmax(-1), F.linear(n, w1).sigmoid()


@block(BLOCKS, **START, w="576 H; weight", cos="S 32; table", sin="S 32; table")
def pairs_taken_apart(x, g, w, cos, sin):
    plain, paired = heads(F.linear(rms_norm(x, g), w), 192).split([128, 64], -1)
    u, v = paired[..., ::2], paired[..., 1::2]
    return torch.cat([plain, u * cos - v * sin, v * cos + u * sin], -1)


@block(BLOCKS, **START, w="1024 H; weight", gq="256; gain", cos="S 32; table", sin="S 32; table")
def query_beside_its_gate(x, g, w, gq, cos, sin):
    q, gate = heads(F.linear(rms_norm(x, g), w), 512).chunk(2, -1)
    return turned(rms_norm(q, gq), cos, sin), gate


@block(BLOCKS, a="B S 5 64", x="B S H", wg="5 H; weight", wo="H 320; weight")
def gate_per_head(a, x, wg, wo):
    return x + F.linear((a * F.linear(x, wg).sigmoid()[..., None]).flatten(2), wo)


@block(BLOCKS, y="B S 16 64", decay="B S 16 1", z="B S 1024", g="1024; gain", w="H 1024; weight")
def heads_within_groups(y, decay, z, g, w):
    gated = (y * decay.sigmoid()).flatten(2) * F.silu(z)
    return F.linear(rms_norm(gated.unflatten(-1, (2, 512)), 1).flatten(2) * g, w)


@block(BLOCKS, y="B S 1024", z="B S 1024", g="2 512; gain", w="H 1024; weight")
def norm_in_wide_groups(y, z, g, w):
    return F.linear(rms_norm((y * F.silu(z)).unflatten(-1, g.shape), g).flatten(2), w)


@block(BLOCKS, **START, w="512 H; weight", gq="256; gain", cos="S 128; table", sin="S 128; table")
def heads_too_wide_for_registers(x, g, w, gq, cos, sin):
    return turned(rms_norm(heads(F.linear(rms_norm(x, g), w), 256), gq), cos, sin)


@block(BLOCKS, x="B S H", w="128 H; weight", scale="B S 2 1")
def one_normalised_head(x, w, scale):
    normed = rms_norm(F.linear(x, w).unflatten(-1, (2, 64)), 1)
    return normed[:, :, 0] * 2, normed * scale


@block(BLOCKS, experts="B S 8 H", weights="B S 8 1", **START, w="F H; weight")
def experts_added_up(experts, weights, x, g, w):
    h = x + (experts * weights).sum(2)
    return h, F.linear(rms_norm(h, g), w)


ODD_ROPE = Block(
    lambda x, w, wv, cos, sin: (
        turned(heads(F.linear(x, w), 100), cos, sin),
        F.linear(x, wv).tanh(),
    ),
    dict(x="B S H", w="400 H; weight", wv="F H; weight", cos="S 10; table", sin="S 10; table"),
)


def source(block):
    return lowering.source([planned(block, torch.bfloat16)])


@pytest.mark.parametrize("name", BLOCKS)
def test_kernels_do_all_the_work_as_accurately_as_eager(name, device, emulated):
    block = BLOCKS[name]
    assert "# In parts" in source(block) and "# Unfused" not in source(block)
    fast = ca.compile(block.function)
    for batch, length in (2, 75), (1, 1), (3, 16):
        tensors = block.tensors(torch.bfloat16, device, B=batch, S=length)
        assert_matches(block.function, *tensors, fast=fast)


def test_a_sum_over_experts_stores_none_of_its_terms():
    schedule = planned(BLOCKS["experts_added_up"], torch.bfloat16)
    assert (kinds(schedule.forward), kinds(schedule.backward).count("t")) == ("rg", 0)
    assert all(x.shape[1:] != (8, RAGGED["H"]) for x in schedule.forward.steps[0].outputs)
    assert verify_schedules([schedule])


def test_a_norm_in_wide_groups_is_one_row_kernel_each_way():
    schedule = planned(BLOCKS["norm_in_wide_groups"], torch.bfloat16)
    assert (kinds(schedule.forward), sorted(kinds(schedule.backward))) == ("rg", [*"ggmr"])
    assert verify_schedules([schedule])


def test_the_parts_store_no_accumulator_twice_and_need_no_join():
    def function(x, g, wq, wk, gq, cos, sin):
        return tuple(heads_too_wide_for_registers(x, g, w, gq, cos, sin) for w in (wq, wk))

    weights = dict.fromkeys(["wq", "wk"], "512 H; weight")
    specs = dict(**START, **weights, gq="256; gain", cos="S 128; table", sin="S 128; table")
    text = source(Block(function, specs))
    assert "# In parts" in text and "concatenated" not in text
    assert not re.search(r'Tile\("\w+", "f32"', text)


def test_a_plan_counts_the_bytes_of_the_parts():
    block = BLOCKS["pairs_taken_apart"]
    plan = ca.plan(block.function, *block.tensors(torch.bfloat16))
    (step,) = (x for x in plan.to_dict()["forward"] if x["kind"] == "gemm")
    accumulator = TOKENS["B"] * TOKENS["S"] * 576 * 4
    assert step["bytes"] > 2 * accumulator


def test_the_parts_compile_without_a_gpu():
    pytest.importorskip("cutlass", reason="needs the gpu extra")
    module = gpu.imported(source(BLOCKS["query_beside_its_gate"]))
    assert all(build.finished(build.entry(x)).exists() for x in build.kernels_of(module).values())


def test_what_no_kernel_takes_leaves_its_siblings_fused(device, emulated):
    text = source(ODD_ROPE)
    assert "# Unfused" in text and "torch.tanh" not in text
    assert_matches(ODD_ROPE.function, *ODD_ROPE.tensors(torch.bfloat16, device))


def test_a_number_on_the_cpu_may_meet_pytorchs_part(device, emulated):
    def scaled(x, w, wv, cos, sin, scale):
        return turned(heads(F.linear(x, w) * scale, 100), cos, sin)

    tensors = *ODD_ROPE.tensors(torch.bfloat16, device), torch.tensor(1.5, requires_grad=True)
    assert_matches(scaled, *tensors)


def test_pytorch_widens_only_the_columns_that_it_computes_with(emulated):
    tensors = ODD_ROPE.tensors(torch.bfloat16, S=2048)
    outputs = runner(planned(ODD_ROPE, torch.bfloat16), S=2048)(*tensors)
    with torch.profiler.profile(record_shapes=True) as profile:
        outputs[0].backward(torch.ones_like(outputs[0]))
    converted = [x.input_shapes[0] for x in profile.events() if x.name == "aten::_to_copy"]
    widths = {shape[-1] for shape in converted if shape[:2] == [4096, 4]}
    assert widths == {10}


@pytest.mark.parametrize(
    ("block", "dtype", "key", "words"),
    [
        (BLOCKS["pairs_taken_apart"], torch.bfloat16, "divided_on_gpu", "several launches"),
        (BLOCKS["pairs_taken_apart"], torch.float32, "unfused_on_gpu", "unfused"),
        (ODD_ROPE, torch.bfloat16, "unfused_on_gpu", "unfused"),
    ],
)
def test_the_plan_says_what_becomes_of_the_step(block, dtype, key, words):
    plan = ca.plan(block.function, *block.tensors(dtype))
    (step,) = (x for x in plan.to_dict()["forward"] if x["kind"] == "gemm")
    assert [name for name in step if name.endswith("_on_gpu")] == [key]
    assert f"{words}: {step[key]}" in str(plan)
    assert f"since {step[key]}" in plan.html()


def test_a_result_of_parts_may_be_changed_in_place(emulated):
    def scaled(x, w, scale):
        return (F.linear(x, w).unflatten(-1, (4, 64)) * scale).flatten(1)

    block = Block(scaled, dict(x="M H", w="256 H; weight", scale="M 4 1"))
    fast = ca.compile(scaled)
    assert_matches(
        lambda *xs: scaled(*xs).mul_(2),
        *block.tensors(torch.bfloat16),
        fast=lambda *xs: fast(*xs).mul_(2),
    )
