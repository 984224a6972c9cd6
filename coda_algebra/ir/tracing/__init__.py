"""Tracing a Python function of tensors into the IR, at symbolic sizes.

The function runs on tensors that hold nodes. PyTorch's own autograd runs above them, so
`torch.autograd.grad`, `torch.func` and custom `autograd.Function`s trace as they execute.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from coda_algebra.ir import build
from coda_algebra.ir.graph import Conduct, Graph
from coda_algebra.ir.node import Node
from coda_algebra.ir.tracing.dtypes import ResultDtypes
from coda_algebra.ir.tracing.paths import watched
from coda_algebra.ir.tracing.recorder import Facts, Functions, Recorder, unwrapped
from coda_algebra.ir.tracing.refusals import refusals_raised
from coda_algebra.ir.tracing.results import returned, structure
from coda_algebra.ir.tracing.stand_ins import sizes_as_integers
from coda_algebra.ir.tracing.tensor import Traced

__all__ = ["Facts", "default_dtype", "returned", "trace"]

_GLOBAL_STATE = threading.RLock()


def trace(
    function: Callable[..., Any], inputs: Sequence[Node], facts: Facts | None = None
) -> Graph:
    """Return the graph of `function(*tensors)`, with one tensor for each of the `inputs`.

    The outputs are the tensors that it returns, flattened. The graph holds for all sizes >= 1.
    Otherwise this raises `Unsupported`, or `UndecidedSize` where an operator such as `x[:64]`
    acts differently at different sizes. `x ** y` has a meaning only if `facts` say that x > 0.
    """
    recorder, dtypes = Recorder(facts or Facts()), ResultDtypes()
    is_double = any(x.dtype == torch.float64 for x in inputs)
    with default_dtype(torch.float64 if is_double else torch.float32), refusals_raised():
        tensors = [Traced(x) for x in inputs]
        with (
            sizes_as_integers(),
            torch.enable_grad(),
            Functions(recorder),
            dtypes,
            recorder,
            watched(on_stand_ins=True) as path,
        ):
            result = function(*tensors)
    outputs = tuple(build.as_node(unwrapped(leaf)) for leaf in returned(result))
    conduct = Conduct(
        structure(result), path, (*recorder.integers,), recorder.depends_on_strides, dtypes.found
    )
    return Graph(tuple(inputs), outputs, recorder.names(), recorder.origins, conduct)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make factories such as `torch.ones` use `dtype`."""
    with _GLOBAL_STATE:
        previous = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)
