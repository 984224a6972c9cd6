"""How every figure is measured. Contenders take turns, so that all meet the same clocks."""

import statistics
from collections import defaultdict

import torch

from coda_algebra.runtime.gpu import counts


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(*shape, device="cuda", dtype=dtype)


def randn(*shape, std=1.0, dtype=torch.bfloat16):
    return new(*shape, dtype=dtype).normal_(std=std)


def weight(rows, columns, dtype=torch.bfloat16):
    return randn(rows, columns, std=columns**-0.5, dtype=dtype)


def race(functions, rounds=7, budget_ms=60.0):
    """Median milliseconds per call of each function."""

    def timed(function, calls):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            function()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / calls

    for function in functions.values():
        function()
    calls = {name: max(1, int(budget_ms / timed(f, 1))) for name, f in functions.items()}
    times, names = defaultdict(list), list(functions)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(timed(functions[name], calls[name]))
    return {name: statistics.median(times[name]) for name in names}


def launching(step):
    """Return `step`, once it is seen to launch generated kernels."""
    before = counts["launches"]
    step()
    assert counts["launches"] > before, "no generated kernel was launched"
    return step


def peak_gib(step):
    """The most memory that `step` holds at once, above what was in use before it."""
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def training(function, leaves, others=(), cotangents=None):
    """A forward and a backward of `function(*leaves, *others)`."""
    leaves = [x.detach().requires_grad_() for x in leaves]
    return lambda: torch.autograd.grad(function(*leaves, *others), leaves, cotangents)


def bare_gemms(products):
    """The floor: for each (input, weight, output gradient), three GEMMs in cuBLAS."""
    return lambda: [(x @ w.T, d @ w, d.T @ x) for x, w, d in products]


def replayed(step):
    """`step`, captured as a CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
