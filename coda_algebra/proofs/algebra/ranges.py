"""What is known of a polynomial's value: its sign, whether it is whole, and an index's bounds."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra.terms import (
    ONE,
    ZERO,
    Atom,
    Monomial,
    Poly,
    Rational,
    product,
    total,
)
from coda_algebra.proofs.algebra.workspace import memoized, workspace
from coda_algebra.proofs.signs import Sign

_ALWAYS_POSITIVE = ("size", "constant", "exp", "sigmoid")
_SIGN_OF_ARGUMENT = ("base", "sum", "max", "tanh", "erf")


def sign_of_atom(factor: Atom) -> Sign:
    return (_evident_sign(factor) & factor.known) or factor.known


@memoized
def _evident_sign(factor: Atom) -> Sign:
    if factor.kind in _ALWAYS_POSITIVE:
        return signs.POSITIVE
    if factor.is_indicator or factor.kind == "variable":
        return signs.NONNEGATIVE
    if factor.kind in _SIGN_OF_ARGUMENT:
        return sign_of(factor.args[0])
    if factor.kind == "maximum":
        return functools.reduce(signs.larger, map(sign_of, factor.args))
    return getattr(factor.label, "sign", signs.ANY)


def sign_of_monomial(factors: Monomial) -> Sign:
    each = (signs.raised(sign_of_atom(factor), exponent) for factor, exponent in factors)
    return functools.reduce(signs.times, each, signs.POSITIVE)


def sign_of(poly: Poly) -> Sign:
    """The signs that a polynomial may have."""
    result = signs.ZERO
    for factors, coefficient in poly.terms.items():
        term = signs.times(sign_of_monomial(factors), signs.of_number(coefficient))
        result = signs.plus(result, term)
        if result == signs.ANY:
            break
    if len(result) > 1 and (limits := bounds(poly)):
        low, high = limits
        if never_negative(low):
            result &= signs.POSITIVE if always_positive(low) else signs.NONNEGATIVE
        if never_negative(-high):
            result &= signs.NEGATIVE if always_positive(-high) else signs.NONPOSITIVE
    return result


def _is_natural(exponent: Rational) -> bool:
    return isinstance(exponent, int) and exponent > 0


def is_integer(poly: Poly) -> bool:
    """Whether a polynomial is evidently a whole number."""
    return all(
        isinstance(coefficient, int) and all(_is_natural(e) and is_whole(a) for a, e in factors)
        for factors, coefficient in poly.terms.items()
    )


def is_whole(factor: Atom) -> bool:
    if factor.kind in ("sum", "max", "maximum"):
        return all(map(is_integer, factor.args))
    if factor.is_indicator or factor.kind in ("size", "variable", "trunc", "quotient"):
        return True
    return getattr(factor.label, "integer", False)


@memoized
def _from_least_size(size: Poly) -> Poly:
    """The polynomial in how far each size lies above the least, which may be anything >= 0."""
    least = workspace().least_size
    return total(
        product((symbol.poly + least) ** int(power) for symbol, power in factors) * coefficient
        for factors, coefficient in size.terms.items()
    )


def never_negative(size: Poly) -> bool:
    """Whether a polynomial in the sizes is evidently >= 0 at all sizes."""
    return all(coefficient > 0 for coefficient in _from_least_size(size).terms.values())


def always_positive(size: Poly) -> bool:
    """Whether it is evidently > 0."""
    return never_negative(size) and _from_least_size(size).offset > 0


def largest_value(factor: Atom) -> Poly | None:
    """For an atom that ranges over 0, 1, ..., the end of its range."""
    if factor.is_indicator:
        return ONE
    limit: Any = (
        factor.args[0] if factor.kind == "variable" else getattr(factor.label, "limit", None)
    )
    return None if limit is None else limit - 1


def by_unknowns(poly: Poly) -> dict[Monomial, Poly]:
    """Collect terms into {product of atoms other than sizes: its coefficient in the sizes}."""
    grouped: defaultdict[Monomial, dict[Monomial, Rational]] = defaultdict(dict)
    for factors, coefficient in poly.terms.items():
        sized = tuple((a, e) for a, e in factors if a.kind == "size" and _is_natural(e))
        grouped[tuple(item for item in factors if item not in sized)][sized] = coefficient
    return {unknowns: Poly(terms) for unknowns, terms in grouped.items()}


@memoized
def bounds(index: Poly) -> tuple[Poly, Poly] | None:
    """A lower and an upper bound in terms of the sizes, if the polynomial is made of indices."""
    if any(a.kind != "size" and largest_value(a) is None for a in index.atoms):
        return None
    low = high = ZERO
    for unknowns, stride in by_unknowns(index).items():
        if not unknowns:
            low, high = low + stride, high + stride
            continue
        reach = stride
        for factor, power in unknowns:
            largest = largest_value(factor)
            if largest is None or not _is_natural(power):
                return None
            reach = reach * largest ** int(power)
        if never_negative(stride):
            high = high + reach
        elif never_negative(-stride):
            low = low + reach
        else:
            return None
    return low, high
