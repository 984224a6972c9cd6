"""Mutation, aliasing, random numbers and global state: whatever eager does, we do."""

import pytest
import torch
import torch.nn.functional as F
from models.parity import assert_matches, fused, leaf, left_to_torch, regions_run, rms_norm, weight
from torch import nn

import coda_algebra as ca


def operands():
    return leaf(6, 8), weight(8, 8)


def private_writes(x, w):
    h = x @ w
    h += x
    h.mul_(2)
    return F.relu(rms_norm(h) @ w, inplace=True)


def write_seen_through_a_view(x, w):
    h = x @ w
    first = h[:, :4]
    h += 1
    return first * 2, h @ w


def write_through_a_view(x, w):
    h = x @ w
    before = h * 2
    h[:, :4].mul_(3)
    h[0] = 0
    return before, h @ w


def write_after_a_waiting_read(x, w):
    h = x.cumsum(0)
    product = h.detach().clone() @ w
    h += 1
    return product, h


def write_to_a_repeated_value(x, w):
    first, second = x @ w, x @ w
    first[0] += 1
    return first, second


def write_before_and_after_a_read(x, w):
    h = torch.empty_like(x).index_copy_(0, torch.arange(5, -1, -1), x)
    y = torch.tanh((h + 1) @ w)
    h[0] = 0
    return y, torch.tanh((h + 1) @ w)


def write_without_gradient(x, w):
    h = x @ w
    with torch.no_grad():
        h *= 2
    return h + x


def transposed_in_place(x, w):
    h = x @ w
    doubled = h * 2
    h.t_()
    return doubled, h + 1


def statistic_without_gradient(x, w):
    h = x @ w
    with torch.no_grad():
        scale = h.abs().amax(-1, keepdim=True)
    return (h / scale) @ w + h.detach() + h.data


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def custom_gradient(x, w):
    return Reversed.apply(x @ w) @ w


def hooked_gradient(x, w):
    h = x @ w
    h.register_hook(lambda grad: 3 * grad)
    return h @ w


def random_numbers(x, w):
    h = (x @ w + torch.rand_like(x)) @ w
    return F.dropout(h, 0.5) + torch.randn(8, dtype=x.dtype)


def branch_on_data(x, w):
    h = x @ w
    return h @ w if h.sum() > 0 else -h @ w


def size_from_data(x, w):
    return (x @ w)[x[:, 0] > 0] @ w


def mapped(x, w):
    return torch.vmap(lambda row: torch.tanh(row @ (w @ w)))(x) @ w


def largest_with_index(x, w):
    values, indices = (x @ w).max(-1)
    return values * 2, indices


def view_of_a_transposed_result(x, w):
    heads = (x @ w).view(6, 2, 4).transpose(0, 1).contiguous()
    return heads.cumsum(0).view(-1), (heads * 2).view(12, 4).sort(0).values


@pytest.mark.parametrize(
    "function",
    [
        private_writes, write_seen_through_a_view, write_through_a_view, write_after_a_waiting_read,
        write_to_a_repeated_value, write_before_and_after_a_read, write_without_gradient,
        transposed_in_place,
        statistic_without_gradient, custom_gradient, hooked_gradient, random_numbers,
        branch_on_data, size_from_data, mapped, largest_with_index, view_of_a_transposed_result,
    ],
)  # fmt: skip
def test_matches_eager(function):
    assert_matches(function, *operands())


def test_private_writes_fuse():
    assert regions_run(private_writes, *operands()) == 1
    assert not left_to_torch(ca.plan(private_writes, *operands()))


def test_a_write_to_an_argument_happens_in_order():
    def step(x, w, total):
        before = (x + total) @ w
        total += before
        return before, (x + total) @ w

    x, w = (t.detach() for t in operands())
    ours, theirs = torch.ones_like(x), torch.ones_like(x)
    with fused():
        torch.testing.assert_close(ca.compile(step)(x, w, ours), step(x, w, theirs))
    torch.testing.assert_close(ours, theirs)


def test_results_alias_and_are_laid_out_as_in_eager():
    def views(x, w):
        h = x @ w
        return h, h.t(), x.view(-1), h.clone(), (h * 2).view(6, 2, 4).transpose(0, 1).contiguous()

    x, w = (t.detach() for t in operands())
    with fused():
        got = ca.compile(views)(x, w)
    assert [t.stride() for t in got] == [t.stride() for t in views(x, w)]
    assert got[1].data_ptr() == got[0].data_ptr() != got[3].data_ptr()
    assert got[2].data_ptr() == x.data_ptr()


def test_a_result_can_be_changed_in_place():
    def block(x, w):
        return (x @ w + x).view(2, 3, 8), (x @ w).sum()

    def caller(function):
        def run(x, w):
            h, loss = function(x, w)
            h += 1
            loss /= 4
            return h, loss

        return run

    assert_matches(caller(block), *operands(), fast=caller(ca.compile(block)))


def test_independent_results_have_independent_backwards():
    (x, w), (y, v) = operands(), operands()
    first, second = ca.compile(lambda: ((x @ w).tanh(), (y @ v).tanh()))()
    first.sum().backward()
    assert v.grad is None
    second.sum().backward()
    torch.testing.assert_close(v.grad, torch.autograd.grad((y @ v).tanh().sum(), v)[0])


def overwritten(h, v):
    return (h * v).copy_(h)


def filled_later(h, v):
    return torch.zeros_like(v).add_(h[0])


WITHOUT_A_FORMULA = {
    "sign": (lambda h, v: h * v.sign(), True),
    "sign alone": (lambda h, v: (h * v).sign(), True),
    "power": (lambda h, v: h * v**0, True),
    "overwritten": (overwritten, True),
    "sliced off": (lambda h, v: torch.cat([h, h * v], 1)[:, :8] * 2, True),
    "dtype": (lambda h, v: h.type_as(v) * 2, False),
    "shape": (filled_later, False),
    "broadcast": (lambda h, v: torch.broadcast_tensors(h, v)[0] * 2, False),
    "detached": (lambda h, v: (h * v).detach().add_(h), False),
}


@pytest.mark.parametrize("name", WITHOUT_A_FORMULA)
def test_a_gradient_is_zero_or_none_as_in_eager(name):
    (tail, is_zero), (x, w), v = WITHOUT_A_FORMULA[name], operands(), leaf(8)
    wanted, got = (
        torch.autograd.grad(f(x, w, v).mul_(3).sum(), [x, w, v], allow_unused=True)
        for f in (lambda x, w, v: tail(x @ w, v), ca.compile(lambda x, w, v: tail(x @ w, v)))
    )
    assert (wanted[2] is not None) == is_zero
    torch.testing.assert_close(got, wanted)


def test_running_statistics_are_updated_by_a_call_and_not_by_a_plan():
    class Net(nn.Sequential):
        def forward(self, x):
            h = super().forward(x)
            return h * 2 if h.sum() > 0 else h

    net, x = Net(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)), torch.randn(6, 8)
    ca.plan(net, x)
    assert net[1].num_batches_tracked == 0
    assert not net[1].running_mean.any()
    ca.compile(net)(x)
    torch.testing.assert_close(net[1].running_mean, 0.1 * net[0](x).mean(0))


def test_autocast_switched_inside_a_function():
    def block(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            low = x @ w
            with torch.autocast("cpu", enabled=False):
                high = low.float() @ w
            return low, high, high @ w

    x, w = torch.randn(6, 8), torch.randn(8, 8)
    torch.testing.assert_close(ca.compile(block)(x, w), block(x, w), rtol=0.05, atol=0.2)
    assert regions_run(block, x, w) == 1
    assert not torch.is_autocast_enabled("cpu")
