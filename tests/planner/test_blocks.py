"""Whole blocks: the steps that they get, and their results."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from blocks import ALIGNED, BLOCKS, Block, rms_norm
from planner.harness import assert_like_eager, errors, kinds, planned, results, runner

from coda_algebra import lower
from coda_algebra.planner import Options, plan_region, unrolled
from coda_algebra.report import Plan

LAYER = "gggg", "rggggggggm"
STEPS = {
    **dict.fromkeys(["paper", "paper_interleaved", "llama", "qwen2", "qwen3", "phi3"], LAYER),
    "gemma2": ("grggrg", "rggrggggrggm"),
    "gpt2": ("gggggggg", LAYER[1]),
    "relu_squared": ("ggg", "ggggggm"),
    "max_norm": ("gg", "rgggg"),
    "centred": ("ggg", "rggggm"),
    "bare_layer_norm": ("gmgg", "rgggg"),
    "parallel": ("gg", "ggggg"),
    "lora": ("ggg", "rggggg"),
    "stacked_lora": ("rgg", "rgggg"),
    "norm_alone": ("r", "rm"),
    "logsumexp": ("gm", "rgg"),
    "softmax": ("gr", "rgg"),
}


def written(schedule):
    return [x for step in schedule.backward.steps for x in step.outputs]


def products(pass_):
    return [x for step in unrolled(pass_.steps) for x in step.body if x.op == "matmul"]


@pytest.mark.parametrize("name", BLOCKS)
def test_results_and_gradients_equal_eager_at_ragged_sizes(name):
    assert_like_eager(BLOCKS[name], planned(BLOCKS[name]))


@pytest.mark.parametrize("name", ["paper", "llama", "qwen3", "gpt2", "head", "log_probabilities"])
@pytest.mark.parametrize("tokens", [(1, 1), (3, 1), (1, 16), (9, 16)])
def test_fixed_token_counts_may_equal_one_or_a_width(name, tokens):
    sizes = {"B": tokens[0], "S": tokens[1], "M": tokens[0] * tokens[1]}
    schedule = planned(BLOCKS[name], symbolic=False, **sizes)
    assert_like_eager(BLOCKS[name], schedule, **sizes)
    assert "t" not in kinds(schedule.forward) + kinds(schedule.backward)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("sizes", [{}, ALIGNED], ids=["ragged", "aligned"])
def test_steps(name, sizes):
    schedule = planned(BLOCKS[name], torch.bfloat16, **sizes)
    assert (kinds(schedule.forward), kinds(schedule.backward)) == STEPS[name]


@pytest.mark.parametrize("name", BLOCKS)
def test_every_plan_is_proved_and_has_kernels(name):
    schedule = planned(BLOCKS[name], torch.bfloat16, **ALIGNED)
    verdict = Plan((schedule,)).verify()
    assert verdict, verdict
    steps = [*unrolled(schedule.forward.steps), *unrolled(schedule.backward.steps)]
    assert not any(lower.refusal(step) for step in steps if step.kind != "torch")


@pytest.mark.parametrize(
    "name", ["paper", "llama", "qwen2", "qwen3", "gemma2", "gpt2", "logits", "head"]
)
def test_bf16_error_is_no_larger_than_eagers(name):
    block = BLOCKS[name]
    found = errors(block, planned(block, torch.bfloat16), block.tensors(torch.bfloat16))
    tensors = found[1:] if name == "head" else found  # one number's error is a matter of luck
    assert all(ours <= 1.001 * eager for ours, eager in tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mean", [10, 100, 1000])
def test_a_large_mean_costs_a_deferred_layer_norm_at_most_one_bit(dtype, mean):
    block = BLOCKS["layer_norm_linear"]
    tensors = block.tensors(dtype)
    tensors[1].data += mean
    limit = 2 if dtype == torch.bfloat16 else 8  # a float32 GEMM's own rounding shows too
    assert all(
        ours <= limit * eager for ours, eager in errors(block, planned(block, dtype), tensors)
    )


def test_returned_logits_cost_the_backward_no_scaled_copy():
    schedule = planned(BLOCKS["logits"], torch.bfloat16, V=8192)
    assert kinds(schedule.forward) == "gg"
    assert not any(x.shape[0] != 1 and x.shape[1:] == (8192,) for x in written(schedule))


def test_a_mean_stays_in_front_of_returned_logits_at_any_token_count():
    def function(a, x, wo, g, w, b):
        return F.linear(F.layer_norm(x + F.linear(a, wo), g.shape, g), w)

    block = Block(function, BLOCKS["logits"].specs)
    few, many = (planned(block, torch.bfloat16, V=8192, S=length) for length in (2, 65536))
    assert kinds(few.forward) == "grg" and few.forward == many.forward
    assert not any(x.shape[1:] == (8192,) for x in written(few))
    assert Plan((few,)).verify()


def test_a_deferred_layer_norm_of_constant_rows_is_finite():
    block = BLOCKS["layer_norm_linear"]
    tensors = block.tensors(torch.bfloat16)
    tensors[0].data.zero_()
    tensors[1].data.copy_(torch.linspace(50, 900, len(tensors[1]))[:, None])
    outputs = results(runner(planned(block, torch.bfloat16)), tensors)
    assert all(x.isfinite().all() for x in outputs)


def test_a_mean_stays_in_front_of_a_gemm_that_rounds_more_than_the_residual_does():
    def function(a, x, wo, g, b, w):
        return F.linear(F.layer_norm(x.float() + F.linear(a, wo), g.shape).bfloat16(), w)

    block = Block(function, BLOCKS["layer_norm_linear"].specs)
    assert kinds(planned(block, torch.bfloat16).forward) == "grg"


def test_an_adapters_scale_does_not_store_a_gradient_twice():
    schedule = planned(BLOCKS["stacked_lora"], torch.bfloat16, **ALIGNED)
    widths = [x.shape[1] for x in schedule.backward.steps[0].outputs]
    assert [width for width in widths if width > 1] == [2 * ALIGNED["F"]]


def test_float16_delays_no_scale():
    schedule = planned(BLOCKS["paper"], torch.float16)
    assert kinds(schedule.forward) == "grggrg"
    tensors = BLOCKS["paper"].tensors(torch.float16)
    tensors[1].data.fill_(30000)
    tensors[6].data.fill_(4)
    assert all(x.isfinite().all() for x in runner(schedule)(*tensors))


def _by_powers(h, g):
    return g * (h / (h.square().sum(-1) / h.shape[-1] + 1e-6).sqrt().unsqueeze(-1))


@pytest.mark.parametrize("norm", [rms_norm, _by_powers, lambda h, g: F.rms_norm(h, g.shape, g)])
@pytest.mark.parametrize(
    "linear",
    [
        F.linear,
        lambda x, w: torch.einsum("nk,mk->mn", w, x),
        lambda x, w: (w @ x.T).T,
        lambda x, w: torch.addmm(x.new_zeros(()), x, w.T, beta=0),
    ],
)
def test_spellings_give_the_same_plan(norm, linear):
    def spelled(norm, linear, silu):
        def function(a, x, wo, g, w):
            h = x + linear(a, wo)
            return h, silu(linear(norm(h, g), w))

        specs = dict(a="M H", x="M H", wo="H H; weight", g="H; gain", w="F H; weight")
        steps = Plan((planned(Block(function, specs), torch.bfloat16),)).to_dict()
        return [(x["kind"], x["bytes"], x["flops"]) for part in steps.values() for x in part]

    expected = spelled(rms_norm, F.linear, F.silu)
    assert spelled(norm, linear, lambda z: z * torch.sigmoid(z)) == expected


def test_what_the_papers_layer_saves():
    def widths(price):
        schedule = planned(BLOCKS["paper"], torch.bfloat16, options=Options(memory_price=price))
        made = [x for x in schedule.saved if x.op not in ("input", "sum")]
        assert {x.dtype for x in made} == {torch.bfloat16}
        return sorted(x.shape[1] * (x.shape[2:] or [1])[0] for x in made)

    # h and h * g twice, then q, k and v; gate and up; SwiGLU's output only if memory is free.
    assert widths(1.25) == [144] * 7 + [200] * 2
    assert widths(0) == [144] * 7 + [200] * 3


def test_a_gain_moves_into_a_large_weight_gradient_and_its_product_is_not_saved():
    def function(a, x, wo, g, w):
        h = x + F.linear(a, wo)
        return h, F.silu(F.linear(F.rms_norm(h, g.shape, g, 1e-6), w))

    block = Block(function, dict(a="M H", x="M H", wo="H H; weight", g="H; gain", w="F H; weight"))
    large, small = (planned(block, torch.bfloat16, H=1024, F=width) for width in (4096, 128))
    assert ["h_scaled" in map(s.names.get, s.saved) for s in (large, small)] == [False, True]
    assert Plan((large,)).verify()
    tensors = block.tensors(torch.bfloat16, H=1024, F=4096)
    assert all(ours <= eager for ours, eager in errors(block, large, tensors))


def test_frozen_weights_cost_no_gemm():
    region = BLOCKS["llama"].region()
    gains = tuple(x.attrs[0] in ("g1", "g2") for x in region.graph.inputs)
    schedule = plan_region(dataclasses.replace(region, requires_grad=gains))
    assert kinds(schedule.backward) == "rgggm"
    assert all(
        x.shape[0] == products(schedule.forward)[0].shape[0] for x in products(schedule.backward)
    )


def test_an_output_without_a_cotangent_costs_nothing():
    region = dataclasses.replace(BLOCKS["max_norm"].region(), differentiable_outputs=(True, False))
    schedule = plan_region(region)
    assert (kinds(schedule.backward), schedule.seeded, schedule.receivers) == (
        "gg",
        (0,),
        (0, 1, 2),
    )


def test_equal_regions_share_a_schedule_and_token_counts_share_steps():
    few, same, many = (plan_region(BLOCKS["paper"].region(M=n)) for n in (1, 1, 10**5))
    assert few is same
    assert (few.forward, few.backward) == (many.forward, many.backward)


def test_a_float32_adapter_does_not_take_the_epilogue():
    def function(x, w, down, up):
        return F.silu(F.linear(x, w) + (x.float() @ down.float().T @ up.float().T).to(x.dtype))

    block = Block(function, dict(x="M H", w="F H; frozen", down="R H; weight", up="F R; weight"))
    last = planned(block, torch.bfloat16, **ALIGNED).forward.steps[-1]
    assert last.kind == "gemm" and not lower.refusal(last)


def test_quantising_casts_are_kept():
    def function(x, w):
        return x.to(torch.float8_e4m3fn).to(x.dtype) @ w

    block = Block(function, dict(x="M H; table", w="H F; weight"))
    schedule = plan_region(block.region())
    assert_like_eager(block, schedule)
    assert "f8" in schedule.forward.steps[0].reason


def test_a_fault_of_the_planner_leaves_the_region_to_pytorch(monkeypatch):
    monkeypatch.setattr("coda_algebra.planner.pipeline.scheduled", None)
    with pytest.warns(UserWarning, match="runs unfused"):
        schedule = plan_region(BLOCKS["max_norm"].region(H=40))
    assert kinds(schedule.forward) == "t"
    assert_like_eager(BLOCKS["max_norm"], schedule, H=40)
    assert Plan((schedule,)).verify()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("normalized", [False, True])
def test_the_gradient_of_a_maximum_finds_it_again_despite_rounding(dtype, axis, normalized):
    def function(x, w, g):
        z = x @ w
        return (rms_norm(z, g) if normalized else z.tanh() * g).abs().amax(axis), x @ w

    block = Block(function, dict(x="M H", w="H F; weight", g="F; gain"))
    tensors = block.tensors(dtype)
    top, _ = runner(planned(block, dtype))(*tensors)
    (dg,) = torch.autograd.grad(top.sum(), tensors[2])
    # Each maximum is proportional to one gain, whichever of several equal values it is.
    torch.testing.assert_close(
        (dg * tensors[2]).float().sum(), top.float().sum(), rtol=0.01, atol=0
    )


def test_a_maximum_over_tokens_is_not_rounded_apart_from_its_operand():
    block = Block(lambda x, w: (x @ w).sum(-1).amax(), dict(x="M H", w="H F; weight"))
    x, w = block.tensors(torch.bfloat16)
    runner(planned(block, torch.bfloat16))(x, w)[0].backward()
    assert x.grad.isfinite().all() and x.grad.any(-1).sum() == 1


def wide_heads(x, w, v):
    """Its gradients are joined within heads too wide for a tile, and then joined with another."""
    a, b = F.linear(x, w).unflatten(-1, (2, -1)).split([160, 128], -1)
    return a.sin(), b.cos(), F.linear(x, v).sin()


def stacked_copies(x, w, v):
    y = F.linear(x, w)
    return torch.stack([y, y], -2).view(-1, 4, 288) @ w[:288], y.matmul(w), F.linear(x, v)


@pytest.mark.parametrize("function", [wide_heads, stacked_copies])
def test_joins_of_gemm_operands(function):
    block = Block(function, {"x": "M 64", "w": "576 64; weight", "v": "64 64; weight"})
    schedule = planned(block)
    assert_like_eager(block, schedule)
    assert Plan((schedule,)).verify()


def test_a_gemm_stacked_with_an_input_is_proved():
    specs = {"x": "M 512", "w": "512 512; weight"}
    block = Block(lambda x, w: torch.stack([x @ w, x]).mean(0), specs)
    assert Plan((planned(block),)).verify()


@pytest.mark.parametrize(
    "function",
    [
        torch.tril,
        lambda y: y.log_softmax(-1) @ y.new_ones(8, 2),
        lambda y: y * torch.arange(8).to(y.dtype).softmax(0),
    ],
)
def test_values_made_from_no_input_are_waited_for(function):
    block = Block(lambda x, w: function(x @ w), {"x": "M 8", "w": "8 8; weight"})
    assert_like_eager(block, planned(block, symbolic=False))
