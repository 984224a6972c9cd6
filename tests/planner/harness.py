"""Compare a planned block with eager PyTorch."""

import torch
from blocks import TOKENS

from coda_algebra.planner import Loop, Options
from coda_algebra.planner.pipeline import fused
from coda_algebra.runtime.function import bind


def planned(block, dtype=torch.float64, symbolic=True, options=None, **sizes):
    """Unlike `plan_region`, this does not fall back to PyTorch if the planner fails."""
    return fused(block.region(dtype, symbolic, **sizes), options or Options())


def kinds(pass_):
    """The first letter of each step's kind, with loops in brackets."""
    return "".join(f"[{kinds(x)}]" if isinstance(x, Loop) else x.kind[0] for x in pass_.steps)


def results(function, tensors):
    """A function's outputs, then its gradients for cotangents that are the same in any dtype."""
    outputs = function(*tensors)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    trained = [x for x in tensors if x.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, trained, seeds, allow_unused=True)]


def runner(schedule, **sizes):
    return lambda *tensors: bind(schedule)(*tensors, sizes=TOKENS | sizes)


def widened(tensors):
    floats = [x.detach().double() if x.is_floating_point() else x for x in tensors]
    return [y.requires_grad_(x.requires_grad) for x, y in zip(tensors, floats, strict=True)]


def assert_like_eager(block, schedule, **sizes):
    tensors = block.tensors(**sizes)
    actual, expected = (results(f, tensors) for f in (runner(schedule, **sizes), block.function))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)


def errors(block, schedule, tensors):
    """For each result, the error against float64 of the schedule and of eager."""
    exact = results(block.function, widened(tensors))
    ours, eager = (results(f, tensors) for f in (runner(schedule), block.function))
    return [
        ((a - x).norm().item(), (b - x).norm().item())
        for a, b, x in zip(ours, eager, exact, strict=True)
    ]
