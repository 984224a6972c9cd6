"""Reading computed floats, such as `math.sqrt(2)`, as the real numbers that they round."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import sympy

from coda_algebra.ir.constants import Value, exact, is_rounded

_SMALL = 4096


@functools.lru_cache(maxsize=1024)
def reading(value: Value) -> Any:
    """Return the exact value of a constant.

    A full-length float is read as a root, a log or a multiple of pi only if it is, bit for bit,
    what Python computes for that expression. There is no tolerance.
    """
    if isinstance(value, sympy.Expr):
        return value.xreplace({q: reading(Fraction(q.p, q.q)) for q in value.atoms(sympy.Rational)})
    if not is_rounded(value) or not 1e-6 < abs(float(value)) < 1e6:
        return value
    number = abs(float(value))
    for spellings, meaning in _candidates(number):
        if number in spellings:
            return meaning if value > 0 else -meaning
    return value


def _candidates(number: float) -> Iterator[tuple[tuple[float, ...], Any]]:
    """Exact numbers near this one, each with the floats that its usual spellings give."""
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
            yield (math.log(whole),) if power > 0 else inverses, sympy.log(whole) ** power
    yield (math.log2(math.e),), 1 / sympy.log(2)
    yield (math.e,), sympy.E


_OPERATIONS = (operator.mul, operator.truediv, operator.add, operator.sub)
_MAX_OPERANDS = 24


def readings_among(values: Iterable[Value]) -> dict[Value, Any]:
    """The exact values of the computed floats among a program's constants.

    Besides what `reading` finds, a float may be, bit for bit, one Python operation on other
    constants of the program or small integers, as `eps * eps` and `1 - 0.9` are.
    """
    meanings = {value: reading(value) for value in values}
    unread = [v for v, meaning in meanings.items() if meaning == v and is_rounded(v)]
    known = (v for v in meanings if isinstance(v, Fraction) and v not in unread and abs(v) < 1e300)
    pool = [*dict.fromkeys([*map(Fraction, range(1, 5)), *map(abs, known)])][:_MAX_OPERANDS]
    pool = [operand for operand in pool if operand]
    for value in unread:
        for a, b, operation in itertools.product(pool, pool, _OPERATIONS):
            if operation(float(a), float(b)) == abs(float(value)):
                result = operation(sympy.sympify(reading(a)), sympy.sympify(reading(b)))
                meanings[value] = exact(result if value > 0 else -result)
                break
    return {value: meaning for value, meaning in meanings.items() if meaning != value}
