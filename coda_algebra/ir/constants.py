"""How Python numbers are read as exact values."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

import sympy

type Value = Fraction | float | sympy.Expr
"""An exact rational, an expression of sizes, or the float +inf or -inf."""

_TYPED_DIGITS = 12
_SMALL_DENOMINATOR = 10**6


def exact(value: Any) -> Value:
    """Return the exact value that a number stands for.

    A float is the decimal it is written as, so `1e-6` is 10^-6. One too long to have been typed
    is a small fraction if that fraction rounds to this very float, so `1 / 3` is a third.
    """
    if isinstance(value, Fraction):
        return value
    if isinstance(value, int):
        return Fraction(value)
    if isinstance(value, float):
        return _read_float(value)
    if not isinstance(value, sympy.Expr):
        raise TypeError(f"expected a node or a number, got {type(value).__name__}")
    if value.is_Rational:
        return Fraction(value.p, value.q)
    floats = {f: exact(float(f)) for f in value.atoms(sympy.Float)}
    if value in floats:
        return floats[value]
    return value.xreplace({f: sympy.sympify(v) for f, v in floats.items()})


def _looks_typed(value: float) -> bool:
    return float(f"{value:.{_TYPED_DIGITS}g}") == value


@functools.lru_cache(maxsize=4096)
def _read_float(value: float) -> Fraction | float:
    if math.isnan(value):
        raise ValueError("NaN is not a constant of the IR")
    if math.isinf(value):
        return value
    if not _looks_typed(value):
        small = Fraction(value).limit_denominator(_SMALL_DENOMINATOR)
        if float(small) == value:
            return small
    return Fraction(repr(value))


def is_rounded(value: Value) -> bool:
    """Whether a value has the full digits of a computed float, as `math.sqrt(2)` has."""
    if not isinstance(value, Fraction) or value.denominator <= _SMALL_DENOMINATOR:
        return False
    number = float(value)
    return value == Fraction(repr(number)) and not _looks_typed(number)


def format_value(value: Value) -> str:
    """Return a constant as Python text that reads back as the same value."""
    if not isinstance(value, Fraction) or value.denominator == 1:
        return str(value)
    decimal = repr(float(value))
    short = len(decimal) <= len(str(value)) + 1
    return decimal if short and Fraction(decimal) == value else str(value)
