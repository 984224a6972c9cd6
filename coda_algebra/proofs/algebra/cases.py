"""Indicators, in which every piecewise function is written: `[p > 0]` and `[p == 0]`."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra.factoring import content, factored, value_of
from coda_algebra.proofs.algebra.ranges import is_integer, sign_of, sign_of_atom
from coda_algebra.proofs.algebra.terms import ONE, ZERO, Atom, Poly, atom, monomial, total
from coda_algebra.proofs.algebra.workspace import Effort, memoized, workspace
from coda_algebra.proofs.signs import Sign

_MAX_TESTS = 4


def select(condition: Poly, then: Poly, otherwise: Poly) -> Poly:
    """`then` where the indicator is 1, else `otherwise`."""
    return otherwise + condition * (then - otherwise)


def above(poly: Poly) -> Poly:
    """`[poly > 0]`."""
    sign, nonzero = _signum(poly)
    return (sign + nonzero) * Fraction(1, 2)


def zero(poly: Poly) -> Poly:
    """`[poly == 0]`."""
    return ONE - _signum(poly)[1]


def signum(poly: Poly) -> Poly:
    """-1, 0 or 1."""
    return _signum(poly)[0]


def by_cases(function: Callable[..., Poly], *args: Poly) -> Poly:
    """Apply a function that is defined everywhere to each case of its arguments separately."""
    tests = {factor for arg in args for factor in arg.atoms if factor.is_indicator}
    if workspace().effort == Effort.WHOLE or not 0 < len(tests) <= _MAX_TESTS:
        return function(*args)
    test = min(tests, key=lambda factor: factor.key)
    branches = ([_given(arg, test, holds) for arg in args] for holds in (True, False))
    return select(test.poly, *(by_cases(function, *branch) for branch in branches))


def within(index: Poly, extent: Poly) -> Poly:
    """`[0 <= index < extent]`, for a whole number."""
    return above(index + 1) - above(index + 1 - extent)


def _given(poly: Poly, indicator: Atom, holds: bool) -> Poly:
    """`poly` with 1 or 0 for an indicator among its own factors."""
    return total(
        monomial(item for item in factors if item[0] is not indicator) * coefficient
        for factors, coefficient in poly.terms.items()
        if holds or (indicator, 1) not in factors
    )


@memoized
def _signum(poly: Poly) -> tuple[Poly, Poly]:
    """The sign of a polynomial, and the square of that."""
    evident = sign_of(poly)
    if len(evident) == 1:
        return ONE * min(evident), ONE * abs(min(evident))
    if tests := [factor for factor in poly.atoms if factor.is_indicator]:
        test = min(tests, key=lambda factor: factor.key)
        then, otherwise = (_signum(_given(poly, test, holds)) for holds in (True, False))
        return select(test.poly, then[0], otherwise[0]), select(test.poly, then[1], otherwise[1])
    coefficient, powers = factored(poly)
    sign, nonzero = _signum(ONE * coefficient)
    for factor, power in powers:
        possible = sign_of_atom(factor) - (signs.ZERO if power < 0 else frozenset())
        own_sign, own_nonzero = _of_irreducible(value_of(factor), possible)
        odd = isinstance(power, int) and power % 2
        sign, nonzero = sign * (own_sign if odd else own_nonzero), nonzero * own_nonzero
    return sign, nonzero


def _of_irreducible(poly: Poly, possible: Sign) -> tuple[Poly, Poly]:
    """`_signum` of one factor, as `2 * [p > 0] + [p == 0] - 1` less the cases ruled out."""
    if len(possible) == 1:
        return ONE * min(possible), ONE * abs(min(possible))
    orientation = poly.leading_sign
    poly = poly * (orientation / content(poly.variable_part.terms.values()))
    possible = signs.times(possible, signs.of_number(orientation))
    threshold = poly
    if is_integer(poly.variable_part) and not isinstance(poly.offset, int):
        threshold, possible = poly.variable_part + math.ceil(poly.offset), possible - signs.ZERO
    is_zero = atom("zero", poly).poly if 0 in possible else ZERO
    if 1 not in possible:
        is_above = ZERO
    else:
        is_above = _positive(threshold) if -1 in possible else ONE - is_zero
    return (is_above * 2 + is_zero - 1) * orientation, ONE - is_zero


def _positive(poly: Poly) -> Poly:
    """For whole numbers `q > -1` is `q >= 0`, so thresholds next to 0 are moved onto it."""
    whole = poly.variable_part
    if abs(poly.offset) != 1 or not is_integer(whole):
        return atom("above", poly).poly
    step = zero(whole) if poly.offset > 0 else -atom("zero", poly).poly
    return above(whole) + step
