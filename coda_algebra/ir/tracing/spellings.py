"""Functions that PyTorch cannot run at symbolic sizes, written in operators that it can."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_algebra.ir import build
from coda_algebra.ir.tracing.complex_pairs import Complex, polar
from coda_algebra.ir.tracing.layers import LAYERS
from coda_algebra.ir.tracing.symbolic import SYMBOLIC, from_torch
from coda_algebra.ir.tracing.tensor import Traced
from coda_algebra.ir.tracing.windows import WINDOWS

_FOR_EACH = "_foreach_"


def _tensor(data: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if not isinstance(data, SYMBOLIC):
        return NotImplemented
    real = torch.get_default_dtype() if isinstance(data, torch.SymFloat) else None
    return Traced(build.cast(build.const(from_torch(data), real), dtype or real or torch.int64))


def _one_hot(labels: Tensor, num_classes: Any = -1) -> Any:
    if not isinstance(num_classes, torch.SymInt):
        return NotImplemented
    return (labels.unsqueeze(-1) == torch.arange(num_classes)).long()  # type: ignore[call-overload]


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _linspace(
    start: Any, end: Any, steps: Any, dtype: torch.dtype | None = None, **options: Any
) -> Any:
    if options.get("requires_grad") or (dtype is not None and not dtype.is_floating_point):
        return NotImplemented
    share = torch.arange(steps, dtype=dtype or torch.get_default_dtype()) / torch.sym_max(
        steps - 1, 1
    )
    return share * end + (1 - share) * start


def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, **options: Any) -> Any:
    exponents = _linspace(start, end, steps, **options)
    return exponents if exponents is NotImplemented else base**exponents


def _for_each(name: str) -> Callable[..., Any]:
    """`torch._foreach_add(xs, ys)` is `x.add(y)` for each pair, and likewise for the others."""
    method = name.removeprefix(_FOR_EACH)

    def spelling(*args: Any, **options: Any) -> Any:
        if not hasattr(Tensor, method) or not isinstance(args[0], Sequence):
            return NotImplemented
        columns = (x if isinstance(x, Sequence) else [x] * len(args[0]) for x in args)
        results = []
        for x, *operands in zip(*columns, strict=True):
            scale = {"value": operands.pop()} if method.startswith("addc") and operands[2:] else {}
            results.append(getattr(x, method)(*operands, **scale, **options))
        return tuple(results)

    return spelling


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if wrap or x.ndim != 2:
        return NotImplemented
    return x.masked_fill_(torch.arange(x.size(0))[:, None] == torch.arange(x.size(1)), fill_value)


def _matrix_norm(
    input: Tensor, ord: Any = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False
) -> Any:
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        return NotImplemented
    summed, compared = dim if abs(ord) == 1 else reversed(dim)
    sums = input.abs().sum(summed, keepdim=True)
    norm = sums.amax(compared, keepdim=True) if ord > 0 else sums.amin(compared, keepdim=True)
    return norm if keepdim else norm.squeeze(tuple(dim))


def _cov(input: Tensor, *, correction: int = 1, **weights: Any) -> Any:
    if any(weight is not None for weight in weights.values()) or correction > 1:
        return NotImplemented
    rows = torch.atleast_2d(input)
    centred = rows - rows.mean(1, keepdim=True)
    return (centred @ centred.T / (rows.size(1) - correction)).squeeze()


def _isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    gap = (input - other).abs()
    return (input == other) | ((gap <= atol + rtol * other.abs()) & (gap < math.inf))


def _times(x: Tensor, y: Any) -> Any:
    return Complex.of(x) * y if isinstance(y, complex) else NotImplemented


SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
    F.one_hot: _one_hot,
    **LAYERS,
    **WINDOWS,
    **{getattr(torch, name): _for_each(name) for name in dir(torch) if name.startswith(_FOR_EACH)},
    torch.Tensor.fill_diagonal_: _fill_diagonal,
    torch.linalg.matrix_norm: _matrix_norm,
    torch.logspace: _logspace,
    torch.cov: _cov,
    torch.Tensor.cov: _cov,
    torch.isclose: _isclose,
    torch.Tensor.isclose: _isclose,
    torch.cdist: _cdist,
    torch.linspace: _linspace,
    torch.linalg.multi_dot: lambda tensors: functools.reduce(torch.matmul, tensors),
    torch.complex: lambda real, imag: Complex(*torch.broadcast_tensors(real, imag)),
    torch.polar: polar,
    torch.view_as_complex: lambda pairs: Complex(*pairs.unbind(-1)),
    torch.Tensor.mul: _times,
}
"""Each returns NotImplemented for arguments that PyTorch's own function can take."""
