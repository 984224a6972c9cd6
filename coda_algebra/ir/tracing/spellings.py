"""Functions that PyTorch cannot run at symbolic sizes, written in operators that it can."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_algebra.ir import build
from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.tracing.symbolic import SYMBOLIC, from_torch
from coda_algebra.ir.tracing.tensor import Traced

_LAYOUT_METHODS = frozenset(
    [
        "view",
        "reshape",
        "unsqueeze",
        "squeeze",
        "expand",
        "flatten",
        "unflatten",
        "transpose",
        "permute",
        "contiguous",
    ]
)


def _tensor(data: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if not isinstance(data, SYMBOLIC):
        return NotImplemented
    real = torch.get_default_dtype() if isinstance(data, torch.SymFloat) else None
    return Traced(build.cast(build.const(from_torch(data), real), dtype or real or torch.int64))


def _one_hot(labels: Tensor, num_classes: Any = -1) -> Any:
    if not isinstance(num_classes, torch.SymInt):
        return NotImplemented
    return (labels.unsqueeze(-1) == torch.arange(num_classes)).long()  # type: ignore[call-overload]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise Unsupported("dropout is random")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ value
    if attn_mask is None or attn_mask.dtype != torch.bool:
        return (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ value
    # A row that is hidden altogether gives zeros.
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp() * attn_mask
    total = weights.sum(-1, keepdim=True)
    return weights / total.masked_fill(total == 0, 1) @ value


@dataclass(frozen=True)
class Complex:
    """A complex tensor as two real ones, with as much of the interface as rotations use."""

    real: Any
    imag: Any

    @staticmethod
    def of(value: Any) -> Complex:
        if isinstance(value, Tensor):
            return Complex(value, 0)
        return value if isinstance(value, Complex) else Complex(value.real, value.imag)

    def __add__(self, other: Any) -> Complex:
        other = Complex.of(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: Any) -> Complex:
        c, d = Complex.of(other).real, Complex.of(other).imag
        return Complex(self.real * c - self.imag * d, self.real * d + self.imag * c)

    __radd__, __rmul__ = __add__, __mul__

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def exp(self) -> Complex:
        return _polar(self.real.exp(), self.imag)

    def __getitem__(self, index: Any) -> Complex:
        return Complex(self.real[index], self.imag[index])

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dim"):
            return getattr(self.real, name)
        if name not in _LAYOUT_METHODS:
            raise Unsupported(f"{name} of a complex tensor has no stated meaning in the verifier")
        return lambda *args: Complex(*(getattr(x, name)(*args) for x in (self.real, self.imag)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.view_as_real:
            return torch.stack([args[0].real, args[0].imag], -1)
        name = {"mul": "__mul__", "add": "__add__"}.get(func.__name__, func.__name__)
        return getattr(Complex.of(args[0]), name)(*args[1:], **kwargs or {})


def _polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * angle.cos(), size * angle.sin())


def _times(x: Tensor, y: Any) -> Any:
    return Complex.of(x) * y if isinstance(y, complex) else NotImplemented


SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
    F.one_hot: _one_hot,
    F.scaled_dot_product_attention: _attention,
    torch.complex: lambda real, imag: Complex(*torch.broadcast_tensors(real, imag)),
    torch.polar: _polar,
    torch.view_as_complex: lambda pairs: Complex(*pairs.unbind(-1)),
    torch.Tensor.mul: _times,
}
"""Each returns NotImplemented for arguments that PyTorch's own function can take."""
