"""Generated code on masked rows, zero rows and huge values, where rounding decides the result."""

import pytest
import torch
import torch.nn.functional as F
from models.parity import assert_matches, leaf, results, rms_norm

import coda_algebra as ca

pytestmark = pytest.mark.usefixtures("emulated")


def bf16(*shape, device, scale=1.0):
    return leaf(*shape, device=device, scale=scale, dtype=torch.bfloat16)


ROW_FUNCTIONS = {
    "softmax": lambda z, labels: z.softmax(-1),
    "log_softmax": lambda z, labels: z.log_softmax(-1),
    "loss": F.cross_entropy,
    "smoothed loss": lambda z, labels: F.cross_entropy(z, labels, label_smoothing=0.1),
    "mean log-probability": lambda z, labels: z.log_softmax(-1).mean(-1),
    "losses": lambda z, labels: F.cross_entropy(z, labels, reduction="none"),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("adds", [False, True])
def test_a_fully_masked_row_is_uniform(name, value, adds, device):
    def masked(x, gain, w, mask, labels):
        logits = F.linear(rms_norm(x, gain), w).float()
        logits = logits + mask if adds else logits.masked_fill(mask, value)
        return ROW_FUNCTIONS[name](logits, labels)

    mask = (torch.arange(12, device=device) % 2 == 0)[:, None]
    mask = mask * value if adds else mask
    x, gain, w = (bf16(*shape, device=device, scale=0.5) for shape in [(12, 64), (64,), (1024, 64)])
    assert_matches(masked, x, gain, w, mask, torch.randint(1024, (12,), device=device))


def test_the_deviation_of_a_zero_row_has_no_gradient(device):
    def normalised(x, w):
        y = F.linear(x, w)
        return y / (y.std(-1, keepdim=True) + 1)

    x = bf16(40, 64, device=device)
    x.data[::2] = 0
    assert_matches(normalised, x, bf16(512, 64, device=device, scale=0.1))


def stored_sum(a, b, c, w):
    return (a * b + c).logsumexp(-1), a @ w


def recomputed_operand(a, b, c, w):
    wide = torch.cat([a.view(-1, 4, 16)] * 2, -1).flatten(1).square()
    return (wide * 3).softmax(-1) * b[:, :1] * c[:, :1], wide @ torch.cat([w, w])


@pytest.mark.parametrize("function", [stored_sum, recomputed_operand])
def test_huge_values_never_exceed_their_maximum(function, device):
    tensors = [bf16(*shape, device=device, scale=500) for shape in [(40, 64)] * 3 + [(64, 64)]]
    assert all(x.isfinite().all() for x in results(ca.compile(function), tensors, {}).values())


MAXIMA = {
    "returned in 16 bits": lambda z: z.float().amax(-1).bfloat16(),
    "of groups' sums": lambda z: z.unflatten(-1, (-1, 8)).sum(-1).amax(-1),
    "of padded rows": lambda z: F.pad(z, (0, 8), value=-9.0).amax(-1),
}


@pytest.mark.parametrize("name", MAXIMA)
@pytest.mark.parametrize("width", [32, 576])
def test_a_maximum_passes_its_whole_gradient_on(name, width, device):
    def largest(x, w, residual):
        return MAXIMA[name](F.linear(x, w).float() + residual.float())

    x, w = bf16(40, 64, device=device), bf16(width, 64, device=device, scale=0.1)
    residual, sums = bf16(40, width, device=device), []
    for run in (ca.compile(largest), largest):
        sums.append(torch.autograd.grad(run(x, w, residual).sum(), residual)[0].float().sum(1))
    torch.testing.assert_close(*sums, rtol=0.02, atol=0)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_keeps_float32s_accuracy_over_the_whole_range(approximate, device):
    def block(x, a, w):
        return F.gelu(x + a @ w, approximate=approximate)

    sizes = torch.cat([torch.linspace(1e-3, 8, 4032), torch.logspace(-30, 9, 64)]).to(device)
    x = torch.cat([sizes, -sizes]).view(-1, 64).requires_grad_()
    a, w = (torch.zeros(n, 64, dtype=torch.bfloat16, device=device) for n in (128, 64))
    assert "coarse_" in ca.plan(block, x, a, w).source()
    found, wanted = (
        (y.double() / x, torch.autograd.grad(y.sum(), x)[0])
        for y in (ca.compile(block)(x, a, w), block(x.double(), a, w))
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=3e-6)


@pytest.mark.parametrize("extreme", [torch.max, torch.min])
def test_the_first_of_equal_extremes_is_found_by_a_kernel(extreme, device, emulated):
    def best(x, w):
        return tuple(extreme(F.linear(x, w), -1))

    x, w = (torch.randint(-2, 3, (n, 16)).to(device, torch.bfloat16) for n in (77, 5003))
    assert "Unfused" not in ca.plan(best, x, w).source()
    fast = ca.compile(best)
    torch.testing.assert_close(fast(x, w), best(x, w), rtol=0, atol=0)
    w[[700, 4000]] = torch.nan
    torch.testing.assert_close(fast(x, w), best(x, w), rtol=0, atol=0, equal_nan=True)
