"""A value per sequence is read where it lies, and a sum over each sequence starts in a kernel."""

import pytest
import torch
import torch.nn.functional as F
from blocks import Block, block, heads, rms_norm
from models.parity import assert_matches
from planner.harness import assert_like_eager, kinds, planned

import coda_algebra as ca
from coda_algebra.lower import module as lowering
from coda_algebra.lower.device import build
from coda_algebra.planner.verification import verify_schedules
from coda_algebra.runtime import gpu

BLOCKS = {}
TOKENS, WEIGHT = "B S H", "F H; weight"


@block(BLOCKS, a=TOKENS, x=TOKENS, c="B H", wc="3*H H; weight", wo="H H; weight", w=WEIGHT)
def adaptive_norm(a, x, c, wc, wo, w):
    gate, scale, shift = F.linear(c, wc)[:, None].chunk(3, -1)
    h = x + gate * F.linear(a, wo)
    return h, F.linear(F.layer_norm(h, h.shape[-1:]) * (1 + scale) + shift, w)


@block(BLOCKS, x=TOKENS, w=WEIGHT, mask="B S 1; mask")
def masked_mean(x, w, mask):
    return (F.linear(x, w).tanh() * mask).mean(1)


@block(BLOCKS, x=TOKENS, w=WEIGHT, down="H F; weight")
def norm_along_tokens(x, w, down):
    z = F.linear(x, w)
    return F.linear(z * (z.square().mean(1, keepdim=True) + 1).rsqrt(), down)


@block(BLOCKS, x=TOKENS, w=WEIGHT, kept="B 1 1; table", g="B 1 F")
def dropped_paths(x, w, kept, g):
    return F.linear(x, w) * kept * g


@block(BLOCKS, x=TOKENS, w="Q H; weight", g="B 1 1 D; table")
def gain_for_all_heads(x, w, g):
    return rms_norm(heads(F.linear(x, w), g.shape[-1]), g)


@pytest.mark.parametrize("name", BLOCKS)
def test_no_table_is_copied_and_no_sum_is_left_to_pytorch(name):
    schedule = planned(BLOCKS[name], torch.bfloat16)
    assert "t" not in kinds(schedule.forward) + kinds(schedule.backward)
    assert ".expand(" not in (text := lowering.source([schedule])) and "# Unfused" not in text
    assert verify_schedules([schedule])


@pytest.mark.parametrize("name", BLOCKS)
def test_the_reference_executor_adds_up_the_partials(name):
    assert_like_eager(BLOCKS[name], planned(BLOCKS[name]), B=3, S=300)


@pytest.mark.parametrize("name", BLOCKS)
def test_sequences_may_end_anywhere_in_a_strip(name, device, emulated):
    block, fast = BLOCKS[name], ca.compile(BLOCKS[name].function)
    for batch, length in (2, 75), (3, 197), (4, 64), (41, 3), (5, 17):
        tensors = block.tensors(torch.bfloat16, device, B=batch, S=length)
        assert_matches(block.function, *tensors, fast=fast)


def test_a_pooled_tile_is_not_stored():
    block = BLOCKS["masked_mean"]
    with torch.no_grad():
        plan = ca.plan(block.function, *block.tensors(torch.bfloat16))
    assert [len(x["outputs"]) for x in plan.to_dict()["forward"] if x["kind"] == "gemm"] == [1]


@pytest.mark.parametrize("before", [torch.positive, torch.tanh, F.relu])
def test_a_maximum_over_each_sequence_has_its_gradient_from_kernels(before, device, emulated):
    block = Block(lambda x, w: before(F.linear(x, w)).amax(1), {"x": TOKENS, "w": WEIGHT})
    schedule = planned(block, torch.bfloat16)
    assert "t" not in kinds(schedule.backward) and verify_schedules([schedule])
    assert_matches(block.function, *block.tensors(torch.bfloat16, device, F=201))


def test_short_sequences_are_summed_by_pytorch():
    assert "t" in kinds(planned(BLOCKS["masked_mean"], S=8).forward)


def test_the_kernels_compile_without_a_gpu():
    pytest.importorskip("cutlass", reason="needs the gpu extra")
    module = gpu.imported(lowering.source([planned(BLOCKS["dropped_paths"], torch.bfloat16)]))
    assert all(build.finished(build.entry(x)).exists() for x in build.kernels_of(module).values())
