"""Signs as sets, and their arithmetic."""

from __future__ import annotations

import functools
import itertools
from fractions import Fraction
from typing import Any

Sign = frozenset[int]
"""The signs, out of -1, 0 and 1, that a value may have."""

NEGATIVE, ZERO, POSITIVE = (frozenset([sign]) for sign in (-1, 0, 1))
NONNEGATIVE, NONPOSITIVE, NONZERO = ZERO | POSITIVE, ZERO | NEGATIVE, NEGATIVE | POSITIVE
ANY = NONZERO | ZERO


def of_number(value: Any) -> Sign:
    return POSITIVE if value > 0 else NEGATIVE if value < 0 else ZERO


@functools.cache
def times(a: Sign, b: Sign) -> Sign:
    return frozenset(x * y for x, y in itertools.product(a, b))


@functools.cache
def plus(a: Sign, b: Sign) -> Sign:
    pairs = list(itertools.product(a, b))
    return ANY if any(x * y < 0 for x, y in pairs) else frozenset(x or y for x, y in pairs)


@functools.cache
def larger(a: Sign, b: Sign) -> Sign:
    return frozenset(map(max, itertools.product(a, b)))


def negated(a: Sign) -> Sign:
    return times(a, NEGATIVE)


def raised(a: Sign, exponent: int | Fraction) -> Sign:
    """The sign of a power, where it is defined."""
    if exponent == 0:
        return POSITIVE
    odd = exponent.denominator == 1 and exponent.numerator % 2
    result = a if odd else frozenset(map(abs, a))
    return (result - ZERO or ANY) if exponent < 0 else result
