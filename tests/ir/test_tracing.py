"""A trace at symbolic sizes computes what the function does, at every size."""

import math

import pytest
import torch
import torch.nn.functional as F

from coda_algebra import ir
from coda_algebra.ir.tracing import default_dtype, returned, trace

SHAPES = [("M", "K"), ("K", "N"), ("K",)]
INPUTS = [ir.input(name, shape, torch.float64) for name, shape in zip("xwg", SHAPES, strict=True)]


def overwritten(x, w, g):
    y = torch.cat([x, x], 1)
    column, transposed = y[:, 0], y.T
    y[:, 1::2] *= 2
    transposed[0] += 1
    return y, column


FUNCTIONS = {
    "sizes": lambda x, w, g: x / math.sqrt(x.shape[1]) / len(x) * x.numel() ** -0.5,
    "frequencies": lambda x, w, g: x / 10000 ** (torch.arange(x.shape[1]) / x.shape[1]),
    "parity": lambda x, w, g: x * (torch.arange(x.shape[1]) % 2 == 0),
    "rounding": lambda x, w, g: x * (4 * x).round() + x * x.floor() + (g * 0 + 2.5).round(),
    "constants": lambda x, w, g: x[..., None] * torch.tensor([1.0, 0.1]) + torch.tensor(len(g)),
    "attention": lambda x, w, g: F.scaled_dot_product_attention(x, w.T, w.T, is_causal=True),
    "masked_attention": lambda x, w, g: F.scaled_dot_product_attention(x, w.T, w.T, x @ w > 0),
    "rotation": lambda x, w, g: (torch.complex(x, 2 * x) * torch.polar(g * g, g).conj()).imag,
    "scan": lambda x, w, g: x.cumsum(1) + x.logcumsumexp(0) + x.roll(0, 1).flip(0),
    "winner": lambda x, w, g: x.max(1).values + x.gather(1, x.argmin(1, True))[:, 0],
    "matrices": lambda x, w, g: (x @ torch.diag(g) @ w).tril() + torch.addr(x @ w, x[:, 0], w[0]),
    "shrink": lambda x, w, g: F.celu(x, 2.0) + F.huber_loss(x, 2 * x) + x.asinh(),
    "backward_ops": lambda x, w, g: F.layer_norm(F.gelu(x) + F.mish(x), g.shape, g, g).softmax(1),
    "windows": lambda x, w, g: torch.cat([x, x, g * x], 1).unfold(1, 2, 1).sum(1),
    "convolution": lambda x, w, g: F.conv1d(
        torch.cat([x, x * g])[None],
        torch.stack([x[:, :1], -x[:, :1]]).repeat(1, 1, 3),
        None,
        1,
        2,
        2,
        2,
    ),
    "images": lambda x, w, g: F.max_pool2d(
        F.conv2d((x @ w).repeat(1, 2, 2), torch.arange(6.0).view(1, 1, 3, 2), padding=1), 2, 1
    ),
    "groups": lambda x, w, g: F.group_norm(
        torch.cat([x, x * x], 1)[..., None] * g.repeat(2), 2, g.repeat(2)
    ),
    "distances": lambda x, w, g: torch.cdist(x, w.T) + torch.cdist(x, w.T, p=1),
    "tiles": lambda x, w, g: (
        x * math.ceil((4 * len(x) + 1) / 4) * torch.linspace(1, 3, len(g) + 1)[1:]
    ),
    "overwritten": lambda x, w, g: overwritten(x.detach(), w, g)[0].sum(1, True) * x,
}


def agrees(function, sizes):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn([sizes[n] for n in s], generator=generator).double() for s in SHAPES]
    traced = ir.evaluate(trace(function, INPUTS).outputs, dict(zip(INPUTS, values, strict=True)))
    with default_dtype(torch.float64):
        torch.testing.assert_close(list(traced), returned(function(*values)))


@pytest.mark.parametrize("sizes", [{"M": 3, "K": 4, "N": 5}, {"M": 1, "K": 1, "N": 1}])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_autograd_gradient(name, sizes):
    def gradient(x, w, g):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(FUNCTIONS[name](x, w, g).square().sum(), x)

    agrees(FUNCTIONS[name], sizes)
    if name != "scan":
        agrees(gradient, sizes)


def test_writes_show_through_every_view():
    agrees(overwritten, {"M": 2, "K": 3, "N": 1})


def test_names_and_lines_are_kept():
    def function(x, w, g):
        hidden = x @ w
        return hidden.relu()

    graph = trace(function, INPUTS)
    (product,) = [node for node, name in graph.names.items() if name == "hidden"]
    assert graph.origins[product].endswith(f":{function.__code__.co_firstlineno + 1}")
