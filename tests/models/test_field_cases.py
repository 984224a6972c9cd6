"""Faults that users of fused kernels have met, each with its right value.

On a GPU a tiny case may have widths that no kernel takes. So each kind of fault is also tested
at widths that they do take, against eager.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from models.parity import DTYPES, assert_matches, error, fused, leaf, rms_norm, weight

import coda_algebra as ca
from coda_algebra.capture import rewriting
from coda_algebra.planner import Options, plan_region

LN2 = math.log(2)


@pytest.fixture
def tensor(device):
    def make(values, dtype=None):
        return torch.as_tensor(values).to(device, dtype or DTYPES[device]).requires_grad_()

    return make


def assert_about(got, expected):
    tolerance = 1e-3 if got.device.type == "cpu" else 1e-2
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(got.shape)
    got = got.detach().cpu().double()
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=1e-6, equal_nan=True)


def upcast(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def head_loss(x, w, labels, **options):
    return F.cross_entropy(upcast(F.linear(x, w)), labels, **options)


def block(x, residual, w1, gain, w2):
    h = residual + F.linear(x, w1)
    return h, F.linear(rms_norm(h, gain), w2)


def block_operands(device, tokens=77):
    x, residual = leaf(tokens, 128, device=device), leaf(tokens, 128, device=device)
    return x, residual, weight(128, 128, device), leaf(128, device=device), weight(256, 128, device)


# ---- A match that overlooks a detail ----


def test_addmm_keeps_its_scalars(tensor, device):
    def scaled(c, a, b):
        return torch.addmm(c, a, b, alpha=0.5, beta=0.25)

    ones = [tensor(torch.ones(shape)) for shape in [(2, 2), (2, 3), (3, 2)]]
    assert_about(ca.compile(scaled)(*ones), 1.75)
    assert_matches(lambda *xs: scaled(*xs).tanh(), *block_operands(device)[:3])


def test_a_norm_down_the_columns_is_no_row_norm(tensor):
    def column_norm(x, w):
        return (x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6)) @ w

    x, w = tensor([[3.0, 4], [0, 5]]), tensor(torch.eye(2))
    assert_about(ca.compile(column_norm)(x, w), [[1.414, 0.883], [0, 1.104]])
    assert_matches(column_norm, leaf(8, 8), weight(8, 8))


def test_a_permuted_operand_is_not_a_transposed_one():
    assert_matches(lambda x, w: rms_norm(x.permute(0, 2, 3, 1)) @ w, leaf(4, 4, 4, 4), weight(4, 4))


def test_a_product_broadcast_over_the_residuals_rows():
    args = leaf(1, 4), weight(4, 4), leaf(5, 4)
    assert_matches(lambda x, w, residual: rms_norm(x @ w + residual), *args)


def test_a_gain_of_one_plus_w(tensor):
    fast = ca.compile(lambda x, gain, w: rms_norm(x, 1 + gain) @ w)
    assert_about(fast(tensor([[3.0, 4]]), tensor([0.0, 0]), tensor(torch.eye(2))), [[0.849, 1.131]])


# ---- Range and precision ----


@pytest.mark.parametrize(
    ("entry", "gain", "weights", "expected"),
    [(300, 1, 1 / 64, 1), (2000, 1, 1, 64), (30000, 4, 1 / 64, 4)],
)
@pytest.mark.parametrize("produced", [False, True])
def test_fp16_norms_do_not_overflow(entry, gain, weights, expected, produced, tensor, device):
    def normalised(x, identity, gain, w):
        return rms_norm(x @ identity if produced else x, gain) @ w

    values = [
        torch.full((3, 64), entry), torch.eye(64), torch.full((64,), gain),
        torch.full((64, 64), weights),
    ]  # fmt: skip
    with fused(device):
        assert_about(ca.compile(normalised)(*(tensor(x, torch.float16) for x in values)), expected)


@pytest.mark.parametrize("width", [1, 8])
def test_fp16_loss_scaling_reaches_the_logit_gradient(width, tensor, device):
    x = tensor(torch.ones(2048, width), torch.float16)
    w = tensor(torch.zeros(32768, width), torch.float16)
    labels = torch.zeros(2048, dtype=torch.long, device=device)
    (ca.compile(head_loss)(x, w, labels) * 65536).backward()
    assert_about(w.grad[1], 2)


def test_the_weight_gradients_error_does_not_grow_with_the_chunks(device, monkeypatch):
    x = leaf(8192, 16, device=device, dtype=torch.bfloat16)
    w = leaf(64, 16, device=device, dtype=torch.bfloat16, scale=0.25)
    labels = torch.randint(8, (8192,), device=device)
    (exact,) = torch.autograd.grad(head_loss(x.double(), wide := w.double(), labels), wide)

    def gradient_error(chunks):
        options = Options(loop_rows=8192 // chunks)
        monkeypatch.setattr(rewriting, "plan_region", lambda region: plan_region(region, options))
        with fused(device):
            return error(torch.autograd.grad(ca.compile(head_loss)(x, w, labels), w)[0], exact)

    assert gradient_error(512) < 1.2 * gradient_error(1)


# ---- Cross-entropy ----


@pytest.mark.parametrize("width", [1, 8])
def test_per_token_losses_take_any_upstream_gradient(width, tensor, device):
    x, w = tensor(torch.ones(3, width)), tensor(torch.zeros(2, width))
    losses = ca.compile(head_loss)(
        x, w, torch.tensor([-100, 0, 1], device=device), reduction="none"
    )
    losses.backward(torch.tensor([0.0, 1, 3]).to(losses))
    assert_about(losses, [0, LN2, LN2])
    assert_about(w.grad, [[1], [-1]])


@pytest.mark.parametrize(("reduction", "expected"), [("mean", math.nan), ("sum", 0), ("none", 0)])
def test_every_label_ignored(reduction, expected, device):
    x, w = leaf(74, 128, device=device), weight(264, 128, device)
    with fused(device):
        loss = ca.compile(head_loss)(
            x, w, torch.full((74,), -100, device=device), reduction=reduction
        )
        loss.sum().backward()
    assert_about(loss, expected)
    assert not x.grad.any()
    assert not w.grad.any()


@pytest.mark.parametrize("label", [11, -1])
def test_a_label_out_of_range_is_an_error(label):
    with pytest.raises(IndexError):
        ca.compile(head_loss)(leaf(2, 8), weight(11, 8), torch.tensor([0, label]))


def test_the_last_tiles_padding_adds_nothing(tensor, device):
    x, w = tensor(torch.ones(2, 8)), tensor(torch.full((50257, 8), -2.5))
    with fused(device):
        loss = ca.compile(head_loss)(x, w, torch.tensor([0, 50256], device=device))
    assert loss.item() == pytest.approx(10.8249, abs=1e-3)


@pytest.mark.gpu
def test_more_logits_than_32_bits_can_count():
    x, w = leaf(42731, 8, device="cuda"), weight(50257, 8, "cuda")
    labels = torch.randint(50257, (42731,), device="cuda")
    with fused("cuda"):
        losses = ca.compile(head_loss)(x, w, labels, reduction="none")
    alone = head_loss(x[-64:].float(), w.float(), labels[-64:], reduction="none")
    torch.testing.assert_close(losses[-64:], alone, rtol=0, atol=0.05)


def test_label_smoothing(tensor, device):
    args = tensor([[1.0]]), tensor([[0], [math.log(3)]]), torch.tensor([1], device=device)
    assert_about(ca.compile(head_loss)(*args, label_smoothing=0.2), 0.3975)


def log_probabilities(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp_min(0)[..., None])[..., 0]


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


LOSSES = {
    "sum": lambda z, y: flat_loss(z, y, reduction="sum"),
    "per token": lambda z, y: flat_loss(z, y, reduction="none"),
    "smoothed": lambda z, y: flat_loss(z, y, label_smoothing=0.1),
    "z-loss": lambda z, y: flat_loss(z, y) + 1e-2 * z.logsumexp(-1).square().mean(),
    "soft cap": lambda z, y: flat_loss(3 * torch.tanh(z / 3), y),
    "shifted": lambda z, y: flat_loss(z[:, :-1], y[:, 1:]),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "preference": lambda z, y: -F.logsigmoid(0.1 * log_probabilities(z, y).sum(-1).diff()).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_on_a_head_with_a_bias(name, device):
    def loss(x, gain, w, bias, labels):
        return LOSSES[name](upcast(F.linear(rms_norm(x, gain), w, bias)), labels)

    labels = torch.randint(264, (2, 37), device=device)
    labels[0, :9] = -100
    x, gain, bias = (leaf(*shape, device=device) for shape in [(2, 37, 128), (128,), (264,)])
    assert_matches(loss, x, gain, weight(264, 128, device), bias, labels)


# ---- Autograd ----


def test_backward_twice_doubles_every_gradient(device):
    def model(*args):
        return head_loss(block(*args)[1], head, labels)

    args = block_operands(device)
    head, labels = weight(264, 256, device), torch.randint(264, (77,), device=device)
    with fused(device):
        loss = ca.compile(model)(*args)
        loss.backward(retain_graph=True)
        once = [x.grad.clone() for x in (*args, head)]
        loss.backward()
    for x, first in zip((*args, head), once, strict=True):
        assert error(x.grad, 2 * first) < 1e-3


def test_an_unused_norm_leaves_the_sums_gradient_unscaled(device):
    args = block_operands(device)
    upstream = torch.randn_like(args[1])
    with fused(device):
        ca.compile(block)(*args)[0].backward(upstream)
    assert torch.equal(args[1].grad, upstream)
    assert args[3].grad is None
    assert args[4].grad is None


# ---- Layout and RoPE ----


@pytest.mark.parametrize("layout", [lambda g: g[:1, :1].expand(77, 256), lambda g: g[:, ::2]])
def test_strided_gradients_act_like_their_copies(layout, device):
    args, fast = block_operands(device), ca.compile(block)
    upstream = layout(leaf(77, 512, device=device).detach())
    with fused(device):
        got, expected = (
            torch.autograd.grad(fast(*args)[1], args, g) for g in (upstream, upstream.contiguous())
        )
    assert all(error(a, b) < 1e-3 for a, b in zip(got, expected, strict=True))


@pytest.mark.parametrize(
    "layout",
    [
        lambda flat: flat.view(78, 128)[1:],
        lambda flat: flat[1 : 1 + 77 * 128].view(77, 128),
        lambda flat: flat.view(128, 78).T[:77],
    ],
)
def test_offset_inputs_act_like_their_copies(layout, device):
    x = layout(leaf(78 * 128, device=device).detach())
    fast, weights = ca.compile(block), block_operands(device)[2:]
    with fused(device):
        got, expected = (fast(y, y, *weights)[1] for y in (x, x.clone().contiguous()))
    assert error(got.detach(), expected.detach()) < 1e-3


def test_the_backward_of_scaled_rope_is_its_transpose(tensor):
    def rope(x, w, cos, sin):
        u, v = (x @ w).chunk(2, -1)
        return torch.cat([u * cos - v * sin, u * sin + v * cos], -1)

    x, tables = tensor([[1.0, 0]]), [tensor([[1.2 * f(1)]]).detach() for f in (math.cos, math.sin)]
    out = ca.compile(rope)(x, tensor(torch.eye(2)), *tables)
    out.backward(x.detach())
    assert_about(out, [[0.648, 1.010]])
    assert_about(x.grad, [[0.648, -1.010]])


# ---- Launching ----


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_inputs():
    args, fast = block_operands("cuda"), ca.compile(block)

    def step():
        out = fast(*args)[1]
        return out.detach(), *torch.autograd.grad(out.float().square().sum(), args)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with fused("cuda"), torch.cuda.stream(stream):
        on_side_stream = [step() for _ in range(3)][-1]
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    assert all(error(a, b) < 1e-3 for a, b in zip(on_side_stream, step(), strict=True))
    args[0].detach().normal_()
    graph.replay()
    assert all(error(a, b) < 1e-3 for a, b in zip(replayed, step(), strict=True))
