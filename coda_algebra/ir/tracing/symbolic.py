"""Symbolic sizes as PyTorch's SymInt, SymFloat and SymBool, with no example values behind them.

A comparison is answered only if it has one answer at all sizes >= 1. The exception is PyTorch's
own code, which asks whether sizes are 1 or equal to choose between equivalent paths: it is told
that they are large and distinct, and so takes the general path.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch.fx.experimental import sym_node

from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.aten.layout import UNBOUNDED
from coda_algebra.ir.constants import exact
from coda_algebra.ir.sizes import (
    Size,
    UndecidedSize,
    always_at_most,
    as_size,
    at_most,
    whole_quotient,
)
from coda_algebra.ir.tracing.refusals import may_refuse
from coda_algebra.ir.tracing.source import is_users

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPERATOR_FILES = (torch.__file__, sym_node.__file__)


class SizeBranch(Unsupported):
    """The user's code takes different paths at different sizes, around `boundary == 0`."""

    def __init__(self, message: str, boundary: Size) -> None:
        super().__init__(message)
        self.boundary = boundary


@functools.lru_cache(maxsize=16384)
def _arithmetic(function: Callable[..., Any], *operands: Size) -> Size:
    return as_size(function(*operands))


def _remainder(size: Size, divisor: Size) -> Size:
    return size - whole_quotient(size, divisor) * divisor


@functools.lru_cache(maxsize=4096)
def _answer(gap: Size, equality: bool, generic: bool) -> bool | None:
    """Whether `gap == 0` (or `gap >= 0`) at all sizes, or None if that depends on them.

    With `generic`, as for PyTorch's own questions, sizes are above 1 and unrelated.
    """
    if always_at_most(gap, -1) or (equality and always_at_most(1, gap)):
        return False
    if gap == 0 or (not equality and always_at_most(0, gap)):
        return True
    if not generic or isinstance(gap, int):
        return None
    if equality:
        return False
    if gap.as_coeff_Add()[0] >= UNBOUNDED:
        return True
    # Ask again for sizes of at least 2.
    return _answer(as_size(gap.xreplace({s: s + 1 for s in gap.free_symbols})), False, False)


@may_refuse
def _without_meaning(name: str, *operands: Any) -> Any:
    raise Unsupported(f"{name} of a size has no stated meaning in the verifier")


class _Symbolic:
    """What PyTorch requires of the `node` of a SymInt, SymFloat or SymBool."""

    shape_env = None
    kind: type

    def is_int(self) -> bool:
        return self.kind is int

    def is_float(self) -> bool:
        return self.kind is float

    def is_bool(self) -> bool:
        return self.kind is bool

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        if name not in sym_node.magic_methods and name != "round":
            raise AttributeError(name)
        return functools.partial(_without_meaning, name)

    def wrap_int(self, value: int) -> Number:
        return Number(value, int)

    def wrap_float(self, value: float) -> Number:
        return Number(sympy.sympify(exact(value)), float)

    def wrap_bool(self, value: bool) -> Truth:
        return Truth(lambda: value)

    def clone(self) -> _Symbolic:
        return self


def _binary(function: Callable[..., Any], kind: type | None = None) -> Callable[..., Number]:
    @may_refuse
    def method(self: Number, other: Number) -> Number:
        result = kind or (float if float in (self.kind, other.kind) else int)
        if result is float:
            return Number(function(sympy.sympify(self.expr), other.expr), float)
        return Number(_arithmetic(function, self.expr, other.expr), int)

    return method


def _asked_by_pytorch() -> bool:
    """Whether the comparison being made is PyTorch's own, in C++ or in Python."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    if frame.f_code.co_filename not in _OPERATOR_FILES:
        return True
    while frame.f_back and frame.f_code.co_filename in _OPERATOR_FILES:
        frame = frame.f_back
    return not is_users(frame)


def _comparison(sign: int, strict: bool, equality: bool = False) -> Callable[..., Truth]:
    def method(self: Number, other: Number) -> Truth:
        if self.kind is float or other.kind is float:
            return Truth(functools.partial(_real_sign, sign * (self.expr - other.expr), strict))
        low, high = (other, self) if sign > 0 else (self, other)
        gap = _arithmetic(_gap, high.expr, low.expr, int(strict))
        return Truth(functools.partial(_decide, gap, equality, _asked_by_pytorch()))

    return method


def _gap(high: Size, low: Size, margin: int) -> Size:
    return high - low - margin


@may_refuse
def _decide(gap: Size, equality: bool, generic: bool) -> bool:
    answer = _answer(gap, equality, generic)
    if answer is not None:
        return answer
    if generic:
        raise UndecidedSize(gap)
    raise SizeBranch(f"a branch on whether {gap} {'==' if equality else '>='} 0", gap)


@may_refuse
def _real_sign(gap: sympy.Expr, strict: bool) -> bool:
    answer = sympy.sympify(gap).is_positive if strict else sympy.sympify(gap).is_nonnegative
    if answer is None:
        raise SizeBranch(f"a branch on the sign of {gap}", gap)
    return bool(answer)


class Number(_Symbolic):
    """An integer or real expression of sizes."""

    def __init__(self, expr: Any, kind: type) -> None:
        self.expr, self.kind = expr, kind

    add, sub, mul = _binary(operator.add), _binary(operator.sub), _binary(operator.mul)
    floordiv = int_floordiv = _binary(whole_quotient, int)
    mod = _binary(_remainder, int)
    truediv = int_truediv = float_truediv = _binary(operator.truediv, float)
    pow = float_pow = _binary(operator.pow, float)
    pow_by_natural = _binary(operator.pow, int)
    ge, gt = _comparison(1, False), _comparison(1, True)
    le, lt = _comparison(-1, False), _comparison(-1, True)

    def eq(self, other: Number) -> Truth:
        if self.kind is float or other.kind is float:
            return self.ge(other).sym_and(self.le(other))
        return _comparison(1, False, equality=True)(self, other)

    def ne(self, other: Number) -> Truth:
        return self.eq(other).sym_not()

    def sym_max(self, other: Number) -> Number:
        return self._ordered(other)[1]

    def sym_min(self, other: Number) -> Number:
        return self._ordered(other)[0]

    @may_refuse
    def _ordered(self, other: Number) -> tuple[Number, Number]:
        swap = always_at_most(other.expr, self.expr) or not at_most(self.expr, other.expr)
        return (other, self) if swap else (self, other)

    def neg(self) -> Number:
        return Number(-self.expr, self.kind)

    @may_refuse
    def floor(self) -> Number:
        top, bottom = sympy.fraction(sympy.together(self.expr))
        if not all(part.is_integer and part.is_polynomial() for part in (top, bottom)):
            raise Unsupported(f"rounding {self.expr}, which is not a ratio of sizes")
        top, bottom = (top, bottom) if at_most(1, bottom) else (-top, -bottom)
        return Number(whole_quotient(as_size(top), as_size(bottom)), int)

    def ceil(self) -> Number:
        return self.neg().floor().neg()

    def sym_float(self) -> Number:
        return Number(sympy.sympify(self.expr), float)

    def sym_sqrt(self) -> Number:
        return Number(sympy.sqrt(self.expr), float)

    def is_contiguous(self, sizes: Any, strides: Any) -> Truth:
        return self.wrap_bool(True)

    is_non_overlapping_and_dense = is_contiguous

    def is_channels_last_contiguous_2d(self, sizes: Any, strides: Any) -> Truth:
        return self.wrap_bool(False)

    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d
    is_channels_last_strides_2d = is_channels_last_strides_3d = is_channels_last_contiguous_2d

    def is_constant(self) -> bool:
        return isinstance(self.expr, int)

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def maybe_as_int(self) -> int | None:
        return self.expr if isinstance(self.expr, int) else None

    @may_refuse
    def guard_int(self, *where: Any) -> Any:
        if getattr(self.expr, "free_symbols", None):
            raise Unsupported(
                f"the size {self.expr} is used as a plain number, as by range(), int() or "
                "float(), which ties the function to one size; use x.shape[i] as it is"
            )
        return self.kind(self.expr)

    int_ = guard_float = guard_int

    def bool_(self) -> bool:
        return self.ne(self.wrap_int(0)).decide()

    def _graph_repr(self) -> str:
        return f"{self.expr}"

    str = _graph_repr


class Truth(_Symbolic):
    """A statement about sizes, decided when it is used."""

    kind = bool

    def __init__(self, decide: Callable[[], bool]) -> None:
        self.decide = decide

    def sym_not(self) -> Truth:
        return Truth(lambda: not self.decide())

    def sym_and(self, other: Truth) -> Truth:
        return Truth(lambda: self.decide() and other.decide())

    def sym_or(self, other: Truth) -> Truth:
        return Truth(lambda: self.decide() or other.decide())

    and_, or_ = sym_and, sym_or

    def guard_bool(self, *where: Any) -> bool:
        return self.decide()

    expect_true = guard_size_oblivious = guard_or_false = guard_or_true = guard_bool
    statically_known_true = bool_ = guard_bool

    def _graph_repr(self) -> str:
        return "<a condition on sizes>"

    str = _graph_repr


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two tensors' shapes are equal. Raises SizeBranch if that depends on the sizes."""
    if len(first) != len(second):
        return False
    gaps = (a - b for a, b in zip(first, second, strict=True))
    sizes = (from_torch(gap) if isinstance(gap, torch.SymInt) else gap for gap in gaps)
    return all(_decide(size, equality=True, generic=False) for size in sizes)


def to_torch(size: Size) -> Any:
    """A size as an int or a SymInt."""
    return size if isinstance(size, int) else torch.SymInt(Number(size, int))  # type: ignore[arg-type]


def from_torch(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Size | Fraction:
    """The expression behind a symbolic number."""
    if isinstance(value, torch.SymBool):
        return value.node.decide()  # type: ignore[attr-defined]
    return value.node.expr
