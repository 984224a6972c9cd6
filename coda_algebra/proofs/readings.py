"""Reading computed floats, such as `math.sqrt(2)`, as the real numbers that they round."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import sympy

from coda_algebra.ir.constants import Value, is_rounded

_SMALL = 4096


@functools.lru_cache(maxsize=1024)
def reading(value: Value) -> Any:
    """Return the exact value of a constant.

    A full-length float is read as a root, a log or a multiple of pi only if it is, bit for bit,
    what Python computes for that expression. There is no tolerance.
    """
    if isinstance(value, sympy.Expr):
        return value.xreplace({q: reading(Fraction(q.p, q.q)) for q in value.atoms(sympy.Rational)})
    if not is_rounded(value) or not 1e-6 < abs(value) < 1e6:
        return value
    number = abs(float(value))
    for spellings, meaning in _candidates(number):
        if number in spellings:
            return meaning if value > 0 else -meaning
    return value


def _candidates(number: float) -> Iterator[tuple[tuple[float, ...], Any]]:
    for pi_power in (0, -1, 1):
        square = Fraction(number**2 / math.pi**pi_power).limit_denominator(_SMALL)
        if square:
            top = square.numerator * math.pi ** max(pi_power, 0)
            bottom = square.denominator * math.pi ** max(-pi_power, 0)
            spellings = (
                (top / bottom) ** 0.5,
                (bottom / top) ** -0.5,
                top**0.5 / bottom**0.5,
                1 / (bottom / top) ** 0.5,
            )
            yield spellings, sympy.sqrt(sympy.sympify(square)) * sympy.sqrt(sympy.pi) ** pi_power
    for pi_power in (1, -1):
        q = Fraction(number / math.pi**pi_power).limit_denominator(_SMALL)
        scaled = q.numerator * math.pi if pi_power > 0 else q.numerator / math.pi
        yield (scaled / q.denominator,), sympy.sympify(q) * sympy.pi**pi_power
    for power in (1, -1):
        if number**power < 20 and (whole := round(math.exp(number**power))) > 1:
            inverses = (1 / math.log(whole), math.log(math.e, whole))
            spellings = (math.log(whole),) if power > 0 else inverses
            yield spellings, sympy.log(whole) ** power
    yield (math.log2(math.e),), 1 / sympy.log(2)
    yield (math.e,), sympy.E
