"""The LM head: loops, the backward inside the forward, and labels."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from blocks import BLOCKS, Block, rms_norm
from planner.harness import assert_like_eager, errors, kinds, planned, runner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from coda_algebra.planner import Loop, Options, unrolled
from coda_algebra.report import Plan
from coda_algebra.runtime.function import bind

HEAD = BLOCKS["head"]


def loop_of(pass_):
    (loop,) = [part for part in pass_.steps if isinstance(part, Loop)]
    return loop


def bare_head(reduction="mean", scale=1):
    def function(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels, reduction=reduction) * scale

    return Block(function, dict(x="M H", w="V H; weight", labels="M; label"))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("name", ["head", "head_with_everything", "shifted_head"])
def test_a_scalar_loss_takes_three_gemms_and_never_holds_all_logits(name):
    block, sizes = BLOCKS[name], {"M": 600, "B": 2, "S": 300, "H": 16}
    schedule = planned(block, **sizes)
    assert kinds(loop_of(schedule.forward)).count("g") == 3
    assert "g" not in kinds(schedule.backward)
    tensors = block.tensors(**sizes)
    with Largest() as largest:
        runner(schedule, **sizes)(*tensors)[0].backward()
    assert largest.elements < 600 * 301 / 2


def test_chunks_follow_the_vocabulary():
    sizes = [dict(M=16384, H=2048, V=32768), *(dict(M=16384, H=h, V=128256) for h in (4096, 2048))]
    loops = [loop_of(planned(HEAD, torch.bfloat16, **x).forward) for x in sizes]
    assert [loop.rows for loop in loops] == [5632, 5632, 2048]
    narrow = planned(HEAD, torch.bfloat16, M=16384, H=768, V=50257)
    assert loop_of(narrow.forward).rows <= 4608
    assert all(x.dtype == torch.float32 for loop in loops for x in loop.summed)


def test_rows_are_skipped_only_if_no_term_needs_them():
    assert loop_of(planned(HEAD).forward).live is not None
    assert loop_of(planned(BLOCKS["head_with_everything"]).forward).live is None


def test_a_per_token_loss_recomputes_logits_that_are_too_large_to_keep():
    block = BLOCKS["head_per_token"]
    kept, again = (planned(block, options=Options(kept_head_bytes=n)) for n in (1 << 30, 0))
    assert [any(x.shape[1:] == (301,) for x in s.saved) for s in (kept, again)] == [True, False]
    assert kinds(loop_of(again.backward)).count("g") == 3
    assert_like_eager(block, again)
    assert Plan((again,)).verify()


@pytest.mark.parametrize(
    "reduced",
    [
        lambda z, y: z.amax(-1),
        lambda z, y: (z - z.amax(-1, keepdim=True).detach()).abs().sum(-1),
        lambda z, y: torch.where(z >= z.gather(1, y.clamp(min=0)[:, None]), z, 0).sum(-1),
    ],
)
def test_logits_that_are_compared_with_one_of_their_own_are_kept(reduced):
    block = Block(lambda x, w, y: reduced(F.linear(x, w), y), bare_head().specs)
    schedule = planned(block, options=Options(loop_rows=50, kept_head_bytes=0))
    assert not schedule.recomputes
    assert_like_eager(block, schedule)


def test_evaluation_stores_no_logits_and_has_no_gradient_work():
    schedule = planned(HEAD)
    tensors = HEAD.tensors()
    with torch.no_grad():
        torch.testing.assert_close(runner(schedule)(*tensors)[0], HEAD.function(*tensors))
    forward = bind(schedule).without_gradients.schedule.forward
    assert kinds(forward).count("g") == 1
    assert not any(x.shape[1:] == (301,) for step in unrolled(forward.steps) for x in step.outputs)


def test_the_weight_gradients_error_does_not_grow_with_the_chunk_count():
    tensors = HEAD.tensors(torch.bfloat16)
    schedules = [planned(HEAD, torch.bfloat16, options=Options(loop_rows=n)) for n in (256, 2)]
    one, many = (errors(HEAD, schedule, tensors)[-1][0] for schedule in schedules)
    assert many < 1.01 * one


def test_confident_predictions_are_no_less_exact_than_eagers():
    block = bare_head()
    x, w, labels = tensors = block.tensors(torch.bfloat16)
    x.data.copy_(20 * w[labels.clamp(min=0)] / w.square().sum(-1).mean())
    gradients = errors(block, planned(block, torch.bfloat16), tensors)[1:]
    assert all(ours <= 1.05 * eager for ours, eager in gradients)


def test_a_loss_scale_reaches_float16_gradients_before_they_round():
    sizes = dict(M=2048, H=1, V=4096)
    schedule = planned(bare_head(), torch.float16, **sizes)
    x, w = torch.ones(2048, 1).half(), torch.zeros(4096, 1).half()
    (loss,) = runner(schedule, **sizes)(
        x.requires_grad_(), w.requires_grad_(), torch.zeros(2048).long()
    )
    (loss * 8192).backward()
    assert w.grad[1].item() == 2


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_with_every_label_ignored_the_gradients_are_zero(reduction):
    block = bare_head(reduction)
    x, w, labels = block.tensors(torch.float32)
    (loss,) = runner(planned(block, torch.float32))(x, w, labels.fill_(-100))
    loss.sum().backward()
    assert loss.isnan().all() if reduction == "mean" else not loss.any()
    assert not x.grad.any() and not w.grad.any()


@pytest.mark.parametrize("label", [301, -1])
def test_a_label_out_of_range_is_an_error(label):
    *rest, labels = HEAD.tensors()
    labels[5] = label
    with pytest.raises(IndexError, match=f"label {label} is out of bounds"):
        runner(planned(HEAD))(*rest, labels)


def test_a_whole_tile_of_masked_logits_adds_nothing():
    block = Block(
        lambda x, w, b: (F.linear(x, w) + b).logsumexp(-1), dict(x="M H", w="V H; weight", b="V")
    )
    x, w, b = block.tensors()
    b.data[:256] = -math.inf
    torch.testing.assert_close(runner(planned(block))(x, w, b)[0], block.function(x, w, b))


@pytest.mark.parametrize(("outer", "early"), [(lambda x: 2 * x, True), (F.logsigmoid, False)])
def test_the_backward_moves_only_if_each_rows_gradient_is_its_own(outer, early):
    sequences = BLOCKS["log_probabilities"]
    block = Block(lambda *xs: outer(sequences.function(*xs) / 100).mean(), sequences.specs)
    schedule = planned(block)
    assert ("[" in kinds(schedule.forward), "g" in kinds(schedule.backward)) == (early, not early)
    assert_like_eager(block, schedule)


def test_a_statistic_that_only_a_recomputed_tile_reads_is_still_merged():
    def normalized(x, w, labels):
        return F.cross_entropy(30 * F.normalize(F.linear(x, w), dim=-1), labels)

    block = Block(normalized, bare_head().specs)
    assert_like_eager(block, planned(block))
    assert Plan((planned(block, torch.bfloat16),)).verify()


@pytest.mark.parametrize(
    ("reduction", "scale", "skipped"),
    [("mean", 1, True), ("sum", 1, True), ("mean", 0.25, True), ("mean", 1e-25, False)],
)
def test_only_a_modest_factor_of_the_loss_moves_into_the_forward(reduction, scale, skipped):
    bare = bare_head(reduction, scale)
    normed = Block(lambda x, w, labels: bare.function(rms_norm(x, 1), w, labels), bare.specs)
    for block, wanted in (normed, skipped), (bare, reduction == "sum"):
        schedule = planned(block, torch.bfloat16, H=64, V=1024)
        finishes = [step.finish for step in schedule.backward.steps if step.finish]
        assert {x.scale is not None for x in finishes} == {wanted}
        assert len(loop_of(schedule.forward).split) == 1
        assert Plan((schedule,)).verify()


def test_nearby_token_counts_share_their_chunks():
    counts = (8200, 9001, 13000, 16384)
    schedules = (planned(HEAD, torch.bfloat16, M=m, H=2048, V=32768) for m in counts)
    assert len({loop_of(x.forward).rows for x in schedules}) == 1


def test_a_sum_that_is_returned_beside_its_mean_keeps_its_three_gemms():
    summed = bare_head("sum")

    def both(x, w, labels):
        total = summed.function(rms_norm(x, 1), w, labels)
        return total, total / (labels >= 0).sum()

    block, sizes = Block(both, summed.specs), {"H": 64, "V": 1024}
    schedule = planned(block, torch.bfloat16, **sizes)
    assert kinds(loop_of(schedule.forward)).count("g") == 3 and "g" not in kinds(schedule.backward)
    assert Plan((schedule,)).verify()


def test_a_mean_rounds_a_bare_heads_gradients_no_more_than_eager():
    block = bare_head()
    gradients = errors(block, planned(block, torch.bfloat16), block.tensors(torch.bfloat16))[1:]
    assert all(ours <= eager for ours, eager in gradients)


@pytest.mark.parametrize("label", [300, 301, -1, -100, 2**40])
def test_the_region_that_a_gpu_checks_labels_with(label, device, emulated):
    labels = HEAD.tensors(torch.bfloat16, device)[-1]
    labels[-1] = label
    ((test, positions, size),) = bind(planned(HEAD, torch.bfloat16)).checks
    assert (positions, size) == ([3], 301)
    assert test(labels)[0].item() == (label in (300, -100))


_BAD_LABEL = """
import torch, coda_algebra as ca
x, w = (torch.randn(n, 64, device="cuda", dtype=torch.bfloat16) for n in (300, 512))
labels = torch.full((300,), 512, device="cuda")
ca.compile(lambda x, w, y: torch.nn.functional.cross_entropy(x @ w.T, y))(x, w, labels).item()
"""


@pytest.mark.gpu
def test_a_label_out_of_range_stops_a_gpu_and_says_so():
    done = subprocess.run([sys.executable, "-c", _BAD_LABEL], capture_output=True, text=True)
    assert done.returncode and "label is outside 0..511" in done.stdout + done.stderr
