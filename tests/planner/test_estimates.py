"""A cross-entropy whose head stores exponentials, shifted by a guarded estimate."""

import math

import pytest
import torch
import torch.nn.functional as F
from blocks import BLOCKS, HEAD, Block, rms_norm, wide
from models.parity import assert_matches, error, results
from planner.harness import planned, widened
from torch.utils.flop_counter import FlopCounterMode

import coda_algebra as ca
from coda_algebra.cli.floor import floor
from coda_algebra.planner import unrolled
from coda_algebra.report import Plan

SIZES = {"H": 128, "F": 64, "V": 1100, "M": 600, "S": 300}


def logits(x, g, w):
    return wide(F.linear(rms_norm(x, g), w))


def capped(x, g, w, labels):
    return F.cross_entropy(30 * torch.tanh(logits(x, g, w) / 30), labels, reduction="sum")


def log_likelihood(x, g, w, labels):
    scores = (logits(x, g, w) / 0.7).log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])
    return (scores[:, 0] * (labels >= 0)).sum()


def weight_by_columns(x, g, w, labels):
    return F.cross_entropy(wide(rms_norm(x, g) @ w), labels)


def own_temperature(x, g, w, labels, v):
    return F.cross_entropy(logits(x, g, w) * wide(F.linear(x, v)).sigmoid(), labels)


def biased(x, g, w, labels, b):
    return F.cross_entropy(logits(x, g, w) + b, labels)


def smoothed(x, g, w, labels):
    return F.cross_entropy(logits(x, g, w), labels, label_smoothing=0.1)


def with_top_logit(x, g, w, labels):
    z = logits(x, g, w)
    return F.cross_entropy(z, labels), z.detach().amax(-1)


ESTIMATED = {name: BLOCKS[name] for name in ("head", "last_layer", "layer_norm_head")} | {
    "capped": Block(capped, HEAD),
    "log likelihood": Block(log_likelihood, HEAD),
    "weight by columns": Block(weight_by_columns, HEAD | {"w": "H V; weight"}),
    "own temperature": Block(own_temperature, HEAD | {"v": "1 H; weight"}),
    "frozen weight": Block(BLOCKS["head"].function, HEAD | {"w": "V H; frozen"}),
    "frozen bias": Block(biased, HEAD | {"b": "V; frozen"}),
}
PLAIN = {name: BLOCKS[name] for name in ("head_by_hand", "head_per_token")} | {
    "trained bias": Block(biased, HEAD | {"b": "V"}),
    "smoothed": Block(smoothed, HEAD),
    "with top logit": Block(with_top_logit, HEAD),
}


def is_estimated(schedule):
    return any(step.guards for step in unrolled(schedule.forward.steps))


@pytest.mark.parametrize("name", ESTIMATED | PLAIN)
def test_the_plan_is_proved_and_right(name, device, emulated):
    block = (ESTIMATED | PLAIN)[name]
    schedule = planned(block, torch.bfloat16, **SIZES)
    assert is_estimated(schedule) == (name in ESTIMATED)
    assert Plan((schedule,)).verify()
    assert_matches(block.function, *block.tensors(torch.bfloat16, device, **SIZES))


def test_float16_has_too_little_range():
    assert not is_estimated(planned(BLOCKS["head"], torch.float16, **SIZES))


def row_steps(block, dtype=torch.bfloat16, **sizes):
    steps = Plan((planned(block, dtype, **SIZES | sizes),)).to_dict()
    return [x for x in steps["forward"] + steps["backward"] if x["kind"] == "rows"]


@pytest.mark.parametrize(
    ("name", "changes", "remedy"),
    [
        ("smoothed", {}, "a plain cross-entropy"),
        ("head", {"dtype": torch.float16}, "given a head in bfloat16"),
        ("head", {"V": 1000}, "given at least 64 features and 1024 classes"),
        ("head_by_hand", {}, "given the norm before the head"),
        ("head_per_token", {}, "given a loss that is a sum or a mean"),
    ],
)
def test_a_pass_over_the_logits_says_what_would_spare_it(name, changes, remedy):
    steps = row_steps((ESTIMATED | PLAIN)[name], **changes)
    (reason,) = [x["reason"] for x in steps if "turns logits into their gradient" in x["reason"]]
    assert remedy in reason


def test_the_patch_is_no_pass_over_the_logits():
    small, large = (row_steps(BLOCKS["head"], V=classes)[1] for classes in (1024, 65536))
    assert "dexps" in small["outputs"] and "no pass over the logits" in small["reason"]
    assert (small["bytes"], small["seconds"]) == (large["bytes"], large["seconds"])


def test_a_benchmarks_floor_leaves_out_the_sample():
    bare = floor(Plan((planned(BLOCKS["head"], torch.bfloat16, **SIZES),)), lambda: None, "cpu")
    with FlopCounterMode(display=False) as counter:
        bare()
    assert counter.get_total_flops() == 3 * 2 * SIZES["M"] * SIZES["H"] * SIZES["V"]


def spoil(case, x, g, w, labels, b):
    if case == "confident":
        x.copy_(w[labels.clamp(min=0)])
        w.mul_(6)
    elif case == "unit gain":
        g.fill_(1)
        labels[512:], labels[:512] = -100, labels[:512].clamp(min=0)
    elif case == "masked sample":
        b[:200] = -math.inf
        labels.clamp_(min=200)
    elif case == "one row far above":
        w[700] = 2 * x[400] / x[400].norm() * 10
    elif isinstance(case, str):
        b += float(case)
    else:
        w.mul_(case)


@pytest.mark.parametrize(
    "case", ["confident", "unit gain", "masked sample", "one row far above", "-300", 300, 1e6]
)
@pytest.mark.parametrize("executor", ["reference", "generated"])
def test_any_logits_are_at_least_as_exact_as_eagers(case, executor, device, request):
    if executor == "generated":
        request.getfixturevalue("emulated")
    block = ESTIMATED["frozen bias"]
    tensors = block.tensors(torch.bfloat16, device, **SIZES)
    with torch.no_grad():
        spoil(case, *tensors)
    got, eager = (results(f, tensors, {}) for f in (ca.compile(block.function), block.function))
    exact = results(block.function, widened(tensors), {})
    for name in (name for name in exact if name != "output 0"):
        assert error(got[name], exact[name]) <= 1.02 * error(eager[name], exact[name]), name
    torch.testing.assert_close(got["output 0"].double(), exact["output 0"], rtol=2e-3, atol=1e-5)
