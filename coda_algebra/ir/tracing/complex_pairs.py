"""Complex tensors as pairs of real ones, for the spellings of RoPE that multiply by a rotation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.tracing.refusals import may_refuse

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
        return polar(self.real.exp(), self.imag)

    def __getitem__(self, index: Any) -> Complex:
        return Complex(self.real[index], self.imag[index])

    @may_refuse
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


def polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * angle.cos(), size * angle.sin())
