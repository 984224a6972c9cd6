"""A replayed pass gives the very bits that its generated function gives."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from blocks import ALIGNED, BLOCKS, Block
from lower.test_dividing import BLOCKS as DIVIDED
from lower.test_dividing import ODD_ROPE
from models.parity import results
from torch.utils.checkpoint import checkpoint

import coda_algebra as ca
from coda_algebra.lower.device import copying
from coda_algebra.lower.device.operands import FOLLOWS, HOLDS_BACK
from coda_algebra.runtime import recording, replay

SIZES = ALIGNED | {"H": 128, "F": 192, "Q": 128, "M": 48, "S": 32}
PAPER = BLOCKS["paper"]


@pytest.fixture
def plays(emulated):
    with mock.patch.object(replay.Tape, "play", autospec=True, side_effect=replay.Tape.play) as spy:
        yield spy


def warmed(block, tensors):
    """A compiled block, and its results without a replay."""
    fast = ca.compile(block.function)
    with mock.patch.object(replay.Replayed, "_tape", return_value=None):
        return fast, results(fast, tensors, {})


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("name", ["paper", "relu_squared", "max_norm", "lora", "parallel"])
def test_a_replay_reads_its_own_inputs_and_keeps_earlier_results(name, device, plays):
    block = BLOCKS[name]
    tensors, others = (block.tensors(torch.bfloat16, device, **SIZES) for _ in range(2))
    fast, expected = warmed(block, tensors)
    assert not plays.called
    results(fast, others, {})
    got = results(fast, tensors, {})
    results(fast, others, {})
    assert plays.call_count >= 3
    assert_identical(got, expected)


@pytest.mark.parametrize("name", [*DIVIDED, "odd_rope"])
def test_pytorchs_ops_between_the_launches_are_replayed_too(name, device, plays, monkeypatch):
    monkeypatch.setattr(copying, "_LONG_COPY", 1)
    block = DIVIDED.get(name, ODD_ROPE)
    tensors, others = (block.tensors(torch.bfloat16, device) for _ in range(2))
    fast, expected = warmed(block, tensors)
    results(fast, others, {})
    got = results(fast, tensors, {})
    results(fast, others, {})
    assert plays.call_count >= 5
    assert_identical(got, expected)


def test_a_tape_that_saw_one_tensor_twice_takes_two(device, plays):
    a, x, *rest = PAPER.tensors(torch.bfloat16, device, **SIZES)
    fast = ca.compile(PAPER.function)
    expected = results(fast, [a, x, *rest], {})
    for _ in range(3):
        results(fast, [a, a.detach().requires_grad_(), *rest], {})
    assert_identical(results(fast, [a, x, *rest], {}), expected)
    assert plays.called


@pytest.mark.parametrize("form", ["transposed", "misaligned", "offset", "wider rows"])
def test_inputs_that_lie_otherwise_are_read_where_they_are(form, device, plays):
    a, *rest = tensors = PAPER.tensors(torch.bfloat16, device, **SIZES)
    fast, expected = warmed(PAPER, tensors)
    results(fast, tensors, {})
    room = a.new_zeros(3 * a.numel())
    moved = {
        "transposed": room[: a.numel()].view(a.shape[::-1]).T,
        "misaligned": room[1 : a.numel() + 1].view_as(a),
        "offset": room[64 : a.numel() + 64].view_as(a),
        "wider rows": room.view(len(a), -1)[:, : a.shape[1]],
    }[form].copy_(a.detach())
    for _ in range(4):
        got = results(fast, [moved.detach().requires_grad_(), *rest], {})
        torch.testing.assert_close(got, expected)


def test_a_retained_graph_can_run_its_backward_again(device, plays):
    tensors = PAPER.tensors(torch.bfloat16, device, **SIZES)
    total = sum(x.float().sum() for x in ca.compile(PAPER.function)(*tensors))
    gradients = [torch.autograd.grad(total, tensors[:8], retain_graph=True) for _ in range(4)]
    assert plays.called
    assert_identical(gradients[-1], gradients[0])


def test_a_new_layout_is_recorded_once_it_has_come_up_three_times(plays):
    fast, counts = ca.compile(PAPER.function), []
    a, *rest = PAPER.tensors(torch.bfloat16, **SIZES)
    for x in [a, *[a.repeat(1, 2)[:, : a.shape[1]]] * 3]:
        fast(x.detach().requires_grad_(), *rest)
        counts.append(plays.call_count)
    assert counts == [1, 1, 1, 2]


def test_a_full_gemm_starts_early_only_after_a_kernel_that_holds_it_back():
    def launch(rows):
        return recording.Launch(
            SimpleNamespace(wants_idle_gpu=lambda rows: rows > 1000), [0, 0, rows]
        )

    small, full, product = launch(8), launch(4096), recording.Call(None, [])
    flags = replay._overlaps([full, full, full, small, product, full, small, full])
    both = HOLDS_BACK | FOLLOWS
    assert flags == [HOLDS_BACK, both, FOLLOWS, 0, HOLDS_BACK, 0, HOLDS_BACK, both]


def test_a_pass_that_needs_much_memory_frees_it_as_it_goes(monkeypatch, plays):
    monkeypatch.setattr(recording, "MAX_BYTES", 0)
    tensors = PAPER.tensors(torch.bfloat16, **SIZES)
    fast, expected = warmed(PAPER, tensors)
    assert_identical(results(fast, tensors, {}), expected)
    assert not plays.called


@pytest.mark.parametrize("weight", ["V H; weight", "V H; frozen"])
def test_a_loop_is_not_replayed_since_it_would_hold_all_chunks(weight, plays):
    block = Block(lambda x, w: (x.tanh() @ w.T).logsumexp(1).sum(), {"x": "M H", "w": weight})
    tensors = block.tensors(torch.bfloat16, H=64, V=512, M=1024)
    assert "for start in range" in ca.plan(block.function, *tensors).source()
    ca.compile(block.function)(*tensors)
    assert not plays.called


def test_a_replay_saves_its_own_values_as_one_tensor_that_any_backward_reads(device, plays):
    tensors = PAPER.tensors(torch.bfloat16, device, **SIZES)
    fast, expected = warmed(PAPER, tensors)
    outputs = fast(*tensors)
    own = [x for x in outputs[0].grad_fn.saved_tensors if not x.requires_grad]
    assert [x.dtype for x in own].count(torch.uint8) == 1 and len(own) == 3  # with RoPE's tables
    with mock.patch.object(replay.Replayed, "_tape", return_value=None):
        assert_identical(results(fast, tensors, {}), expected)
    assert plays.call_count == 2  # the forwards alone


def test_a_checkpoint_may_replay_only_its_second_forward(device, plays):
    tensors = PAPER.tensors(torch.bfloat16, device, **SIZES)
    fast, expected = warmed(PAPER, tensors)
    fast(*tensors)
    a, *rest = tensors
    tensors = [a.detach().repeat(1, 2)[:, : a.shape[1]].requires_grad_(), *rest]  # a later layout
    checkpointed = functools.partial(checkpoint, fast, use_reentrant=False)
    checkpointed(*tensors)  # so that its third call is a recomputation
    for _ in range(3):
        assert_identical(results(checkpointed, tensors, {}), expected)
