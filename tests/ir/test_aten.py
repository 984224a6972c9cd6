"""Translated operators agree with eager PyTorch in value, dtype and gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from coda_algebra import ir
from coda_algebra.ir.aten import Unsupported, from_fx, translate

aten = torch.ops.aten
LABELS = torch.tensor([1, -100, 0, 5])

# x and y are 4 x 6, w is 6 x 6, g has 6 elements, t holds four labels.
CASES = {
    "arithmetic": lambda x, y, w, g, t: (2 - x) / (y * y + 1) + torch.add(x, g, alpha=3),
    "linear": lambda x, y, w, g, t: F.linear(x.view(2, 2, 6), w, g),
    "addmm": lambda x, y, w, g, t: torch.addmm(g, x, w, alpha=0.5, beta=0.25),
    "vectors": lambda x, y, w, g, t: (x @ g, g @ w, g @ g, torch.outer(g, g)),
    "batched": lambda x, y, w, g, t: x.view(2, 2, 6) @ y.view(2, 6, 2),
    "einsum": lambda x, y, w, g, t: torch.einsum("abk,k,nk->nab", x.view(2, 2, 6), g, w),
    "einsum_dots": lambda x, y, w, g, t: torch.einsum("...k,...k", x, y),
    "rms_norm": lambda x, y, w, g, t: F.rms_norm(x, (6,), g, 1e-6),
    "layer_norm": lambda x, y, w, g, t: F.layer_norm(x, (6,), g, g),
    "statistics": lambda x, y, w, g, t: sum(torch.native_layer_norm(x, (6,), g, g, 1e-5)).double(),
    "variance": lambda x, y, w, g, t: (x.var(1), x.var(0, unbiased=False, keepdim=True), x.var()),
    "at_zero": lambda x, y, w, g, t: (
        *((x * (y > 9)).std(1), x.norm(0.5, 1), torch.xlogy(x, y.abs() + 1), (x > 0).sign()),
    ),
    "softmax": lambda x, y, w, g, t: (x.softmax(0), x.log_softmax(-1), x.logsumexp((0, 1))),
    "softmax_dtype": lambda x, y, w, g, t: x.softmax(-1, dtype=torch.float64),
    "activations": lambda x, y, w, g, t: F.gelu(x) + F.gelu(y, approximate="tanh") + F.silu(x),
    "softplus": lambda x, y, w, g, t: F.softplus(x * 9, beta=2) + F.logsigmoid(y) + F.elu(x),
    "kinks": lambda x, y, w, g, t: x.relu() + x.clamp(-1, 1) + F.hardtanh(y) + x.abs(),
    "ties": lambda x, y, w, g, t: (x.amax(1), x.max(0).values, torch.maximum(x, y), x.min()),
    "leaky": lambda x, y, w, g, t: F.leaky_relu(x, 0.1) + x.masked_fill(y > 0, 2.0),
    "norm": lambda x, y, w, g, t: (x.norm(dim=1), F.normalize(y, p=1)),
    "halves": lambda x, y, w, g, t: torch.cat(x.chunk(2, -1)[::-1], 1) + F.glu(x).repeat(1, 2),
    "pairs": lambda x, y, w, g, t: torch.stack((-x[:, 1::2], x[:, ::2]), -1).flatten(1),
    "strides": lambda x, y, w, g, t: (x[:, 1::3], x[1:, 2::2], x[:, :5:4], x[-1], x[:, 9:]),
    "split": lambda x, y, w, g, t: (*x.split(4, 1), *y.split([1, 3]), *x.unbind(0)),
    "pad": lambda x, y, w, g, t: F.pad(x, (1, -2, 0, 1), value=0.5),
    "repeat": lambda x, y, w, g, t: (x.repeat(2, 1, 2), x.roll(2, 1), x.flip(0), w.triu(1)),
    "casts": lambda x, y, w, g, t: (x.double() * g, (x > 0) * 2.5, t / 2, (t > 0).sum()),
    "tensor_bounds": lambda x, y, w, g, t: (
        x.clamp(min=y),
        x.clamp_max(y),
        x.clamp(y, x + y.abs()),
    ),
    "number_bounds": lambda x, y, w, g, t: (x.clamp_min(0), x.clamp(0, 0), x.clamp(1, 0), F.elu(x)),
    "equal_bounds": lambda x, y, w, g, t: x.clamp(y, y.abs()) + y.clamp(x, x.relu() - 0.5),
    "hyperbolic": lambda x, y, w, g, t: x.cosh() * (y > 0).sinh() + (x > 0).cosh() * y.sinh(),
    "pick": lambda x, y, w, g, t: x.gather(1, t.clamp(min=0)[:, None].expand(4, 2)),
    "pick_rows": lambda x, y, w, g, t: x[torch.arange(4), t.clamp(min=-1)],
    "loss": lambda x, y, w, g, t: F.cross_entropy(x, t),
    "loss_options": lambda x, y, w, g, t: F.cross_entropy(
        x, t, g.detach().abs() + 1, label_smoothing=0.2
    ),
    "loss_per_token": lambda x, y, w, g, t: F.cross_entropy(x, t, reduction="none"),
    "loss_soft": lambda x, y, w, g, t: F.cross_entropy(x, y.softmax(1), label_smoothing=0.1),
    "nll": lambda x, y, w, g, t: F.nll_loss(x, t, reduction="sum"),
}


def arguments(dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(4, 6), (4, 6), (6, 6), (6,)]
    halves = (torch.randint(-3, 4, shape, generator=generator) / 2 for shape in shapes)
    return [*(x.to(dtype).requires_grad_() for x in halves), LABELS]


def translated(function, args, pre_dispatch=True):
    inputs = [ir.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(args)]
    return inputs, from_fx(make_fx(function, pre_dispatch=pre_dispatch)(*args), inputs)


def eager(function, args):
    return torch.utils._pytree.tree_leaves(function(*args))


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_eager(name):
    args = arguments(torch.float64)
    inputs, outputs = translated(CASES[name], args)
    values = dict(zip(inputs, args, strict=True))
    for node, expected in zip(outputs, eager(CASES[name], args), strict=True):
        torch.testing.assert_close(ir.evaluate([node], values)[0], expected)
        if not expected.requires_grad:
            continue
        upstream = torch.rand_like(expected)
        cotangent = ir.input("upstream", node.shape, node.dtype)
        wanted = torch.autograd.grad(expected, args[:4], upstream, True, allow_unused=True)
        for ours, theirs in zip(ir.gradients([node], [cotangent], inputs[:4]), wanted, strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                (value,) = ir.evaluate([ours], values | {cotangent: upstream})
                torch.testing.assert_close(value, theirs)


@pytest.mark.parametrize("name", CASES)
def test_dtypes_match_eager_in_bfloat16(name):
    args = arguments(torch.bfloat16)
    _, outputs = translated(CASES[name], args)
    assert [node.dtype for node in outputs] == [x.dtype for x in eager(CASES[name], args)]


@pytest.mark.parametrize("name", ["linear", "einsum", "rms_norm", "layer_norm", "softmax", "loss"])
def test_graphs_after_dispatch_translate_too(name):
    args = arguments(torch.float64)
    inputs, outputs = translated(CASES[name], [x.detach() for x in args], pre_dispatch=False)
    ours = ir.evaluate(outputs, dict(zip(inputs, args, strict=True)))
    torch.testing.assert_close(list(ours), eager(CASES[name], args))


def test_xlogy_of_zero_matches_eager_for_any_other_operand():
    y = torch.tensor([-torch.inf, -1, 0, 1e-45, 2, 3e38, torch.inf, torch.nan])
    args = torch.zeros_like(y), y
    inputs, outputs = translated(lambda x, y: torch.xlogy(x, y), args)
    (ours,) = ir.evaluate(outputs, dict(zip(inputs, args, strict=True)))
    torch.testing.assert_close(ours, torch.xlogy(*args), equal_nan=True)


def test_spellings_of_a_product_give_one_node():
    x, w = ir.input("x", ["B", "S", 8]), ir.input("w", [4, 8])
    linear = translate(aten.linear.default, (x, w))
    assert linear is translate(aten.matmul.default, (x, translate(aten.t.default, (w,))))
    assert linear is translate(aten.einsum.default, ("bsk,nk->bsn", [x, w]))


def test_a_slice_that_depends_on_a_symbolic_size_is_unsupported():
    with pytest.raises(Unsupported, match="M - 64"):
        translate(aten.slice.Tensor, (ir.input("x", ["M"]), 0, 0, 64))


@pytest.mark.parametrize("target", [aten.sort.default, aten.relu_.default, aten.round.default])
def test_other_operators_are_unsupported(target):
    with pytest.raises(Unsupported, match=str(target)):
        translate(target, (ir.input("x", [4]),))
