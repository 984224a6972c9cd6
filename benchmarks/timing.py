"""How every figure is measured. Contenders take turns, so that all meet the same clocks."""

import torch

from coda_algebra.runtime.gpu import counts
from coda_algebra.runtime.timing import peak_gib as peak_gib
from coda_algebra.runtime.timing import race as race


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(*shape, device="cuda", dtype=dtype)


def randn(*shape, std=1.0, dtype=torch.bfloat16):
    return new(*shape, dtype=dtype).normal_(std=std)


def weight(rows, columns, dtype=torch.bfloat16):
    return randn(rows, columns, std=columns**-0.5, dtype=dtype)


def launching(step):
    """Return `step`, once it is seen to launch generated kernels."""
    before = counts["launches"]
    step()
    assert counts["launches"] > before, "no generated kernel was launched"
    return step


def training(function, leaves, others=(), cotangents=None):
    """A forward and a backward of `function(*leaves, *others)`."""
    leaves = [x.detach().requires_grad_() for x in leaves]
    return lambda: torch.autograd.grad(function(*leaves, *others), leaves, cotangents)


def bare_gemms(products):
    """The floor: for each (input, weight, output gradient), three GEMMs in cuBLAS."""
    return lambda: [(x @ w.T, d @ w, d.T @ x) for x, w, d in products]


def on_one_thread(step):
    """`step`, with autograd running the backward on the calling thread."""

    def run():
        with torch.autograd.set_multithreading_enabled(False):
            return step()

    return run


def replayed(step):
    """`step`, captured as a CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
