"""Compare a compiled function or module with eager PyTorch, gradients included."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree

import coda_algebra as ca
from coda_algebra.capture.errors import CaptureWarning
from coda_algebra.runtime.function import Bound

DTYPES = {"cpu": torch.float64, "cuda": torch.bfloat16}


def leaf(*shape, device="cpu", scale=1.0, dtype=None):
    values = torch.randn(shape, dtype=torch.float64) * scale
    return values.to(device, dtype or DTYPES[device]).requires_grad_()


def weight(rows, columns, device="cpu"):
    return leaf(rows, columns, device=device, scale=columns**-0.5)


def rms_norm(x, gain=1.0):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@contextlib.contextmanager
def fused(device="cpu"):
    """Fail if capture or the planner gives up, or if a GPU runs no generated kernel."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", CaptureWarning)
        warnings.filterwarnings("error", ".*planner failed")
        if device == "cpu":
            yield
            return
        from coda_algebra.runtime.gpu import counts

        before = counts["launches"]
        yield
        assert counts["launches"] > before, "no generated kernel was launched"


def steps(plan, direction="forward", kind=None):
    return [step for step in plan.to_dict()[direction] if kind in (None, step["kind"])]


def left_to_torch(plan, direction="forward"):
    return [op for step in steps(plan, direction, "torch") for op in step["ops"]]


def watching_regions():
    """A context whose `call_count` is the number of fused regions that have run forward."""
    return mock.patch.object(Bound, "forward", autospec=True, side_effect=Bound.forward)


def regions_run(function, *args, **kwargs):
    with fused(), watching_regions() as regions:
        ca.compile(function)(*args, **kwargs)
    return regions.call_count


def results(target, args, kwargs, pick=lambda out: out):
    """Return the outputs, and the gradients of a fixed random weighting of them, by name."""
    torch.manual_seed(1)
    outputs = [x for x in pytree.tree_leaves(pick(target(*args, **kwargs))) if torch.is_tensor(x)]
    named = dict(target.named_parameters()) if isinstance(target, nn.Module) else {}
    named |= {f"argument {i}": x for i, x in enumerate(pytree.tree_leaves((args, kwargs)))}
    leaves = {name: x for name, x in named.items() if torch.is_tensor(x) and x.requires_grad}
    found = {f"output {i}": x.detach().clone() for i, x in enumerate(outputs)}
    generator = torch.Generator().manual_seed(2)
    terms = [
        (x * torch.randn(x.shape, generator=generator).bfloat16().to(x)).sum() if x.ndim else x
        for x in outputs
        if x.requires_grad
    ]
    if terms:
        for x in leaves.values():
            x.grad = None
        sum(terms).backward()
        found |= {f"gradient of {name}": x.grad for name, x in leaves.items()}
    return found


def widened(value):
    """Copy a tensor or a module in float32."""
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).float()
    if torch.is_tensor(value) and value.is_floating_point():
        return value.detach().float().requires_grad_(value.requires_grad)
    return value


def error(got, exact):
    return float((got.double() - exact.double()).norm() / exact.double().norm().clamp_min(1e-30))


def assert_as_accurate(got, eager, exact):
    """Relative errors are averages, so they are compared more loosely for a few numbers."""
    for name, value in got.items():
        if eager[name] is None:
            assert value is None or not value.any(), name
            continue
        assert (value.shape, value.dtype) == (eager[name].shape, eager[name].dtype), name
        ours, theirs = error(value, exact[name]), error(eager[name], exact[name])
        limit = max(1.1 * theirs, 2**-8) if value.numel() >= 2048 else max(2 * theirs, 2**-6)
        assert ours <= limit, f"{name}: error {ours:.2e}, against eager's {theirs:.2e}"


def assert_same(got, eager, tolerance):
    assert got.keys() == eager.keys()
    for name, value in got.items():
        if value is None or eager[name] is None:
            assert not any(x.any() for x in (value, eager[name]) if x is not None), name
            continue
        scale = float(eager[name].double().nan_to_num(0, 0, 0).abs().max()) if value.numel() else 0
        limits = {"rtol": tolerance, "atol": tolerance * max(scale, 1e-3)}
        torch.testing.assert_close(
            value, eager[name], **limits, equal_nan=True, msg=lambda m, name=name: f"{name}: {m}"
        )


def assert_matches(target, *args, fast=None, pick=lambda out: out, tolerance=1e-9, **kwargs):
    """In float32 and float64, agree to `tolerance`. In bfloat16, be as accurate as eager is."""
    state = list(target.parameters()) if isinstance(target, nn.Module) else []
    tensors = [x for x in state + pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    with fused(tensors[0].device.type):
        got = results(fast or ca.compile(target), args, kwargs, pick)
    eager = results(target, args, kwargs, pick)
    if all(x.dtype != torch.bfloat16 for x in tensors):
        assert_same(got, eager, tolerance)
    else:
        exact = results(widened(target), *pytree.tree_map(widened, (args, kwargs)), pick)
        assert_as_accurate(got, eager, exact)
