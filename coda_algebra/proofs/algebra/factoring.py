"""Canonical forms of a polynomial: reduced by its own denominators, and split into factors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import sympy

from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra.ranges import sign_of, sign_of_atom
from coda_algebra.proofs.algebra.terms import (
    ONE,
    Atom,
    Monomial,
    Poly,
    Rational,
    atom,
    inverse_of,
    monomial,
    tidy,
    total,
)
from coda_algebra.proofs.algebra.workspace import Effort, check_time, memoized, workspace
from coda_algebra.proofs.signs import Sign

_MAX_FACTORED_TERMS = 24
_MAX_FACTORED_DEGREE = 6
_MAX_ROOT = 10**6


class Factored(NamedTuple):
    """`coefficient` times powers of atoms. A `base` atom may have any exponent here."""

    coefficient: Rational
    powers: Monomial


def reduced(poly: Poly) -> Poly:
    """Cancel what can be cancelled, by `D * D**-1 = 1` and `D * [D == 0] = 0`."""
    return _reduced(poly) if any(a.kind in ("base", "zero") for a in poly.atoms) else poly


@memoized
def _reduced(poly: Poly) -> Poly:
    finished = []
    while poly:
        check_time()
        steps = {factors: _division_step(factors) for factors in poly.terms}
        finished.append(Poly({m: c for m, c in poly.terms.items() if steps[m] is None}))
        poly = total(step * poly.terms[m] for m, step in steps.items() if step is not None)
    return total(finished)


@memoized
def _division_step(factors: Monomial) -> Poly | None:
    """Rewrite a monomial that holds the leading term of one of its own denominators."""
    powers = dict(factors)
    for factor, power in sorted(factors, key=lambda item: item[0].key):
        if factor.kind != "zero" and (factor.kind != "base" or power > 0):
            continue
        divisor = factor.args[0]
        lead = divisor.lead
        if all(0 < e <= powers.get(a, 0) for a, e in lead) and lead:
            pivot: Monomial = lead
        elif factor.kind == "base" and _is_partial_fraction(divisor, powers):
            pivot = ()
        else:
            continue
        scale = 1 / Fraction(divisor.terms[pivot])
        quotient = [*factors, *inverse_of(pivot)]
        rest = (monomial([*quotient, *m]) * -c for m, c in divisor.terms.items() if m != pivot)
        whole = [monomial([*quotient, (factor, 1)])] if factor.kind == "base" else []
        return total([*rest, *whole]) * scale
    return None


def _is_partial_fraction(divisor: Poly, powers: dict[Atom, Rational]) -> bool:
    """Whether this is `1 / (E * (c + E))` for an exponential E."""
    if len(divisor.terms) != 2 or not divisor.offset:
        return False
    return all(a.kind == "exp" and powers.get(a, 0) < 0 < e for a, e in divisor.lead)


def content(coefficients: Iterable[Rational]) -> Fraction:
    """The positive number that leaves coprime integers when divided out."""
    listed = list(coefficients)
    common = math.gcd(*(c.numerator for c in listed))
    return Fraction(common, math.lcm(*(c.denominator for c in listed)))


def common_powers(poly: Poly) -> list[tuple[Atom, Rational]]:
    """Each atom's lowest exponent over all the terms, where that is not 0."""
    rows = [dict(factors) for factors in poly.terms]
    lowest = ((factor, min(row.get(factor, 0) for row in rows)) for factor in poly.atoms)
    return [item for item in lowest if item[1]]


def times_powers(poly: Poly, powers: list[tuple[Atom, Rational]]) -> Poly:
    """Multiply term by term, so that exponents cancel before any power is expanded."""
    check_time()
    return total(monomial([*factors, *powers]) * c for factors, c in poly.terms.items())


def factored(poly: Poly) -> Factored:
    """Write a polynomial over one denominator, as a product. Zero has coefficient 0."""
    powers: defaultdict[Atom, Rational] = defaultdict(int)
    core, common = _without_common_powers(poly)
    for factor, power in common:
        powers[factor] += power
    coefficient: Rational = core.offset
    if not core.is_constant:
        coefficient = 1
        for part, multiplicity in _irreducible(core):
            scale, base = (part.offset, None) if part.is_constant else _oriented(part)
            coefficient *= scale**multiplicity
            if base is not None:
                powers[base] += multiplicity
    return Factored(tidy(coefficient), tuple((a, tidy(e)) for a, e in powers.items() if e))


@memoized
def _without_common_powers(poly: Poly) -> tuple[Poly, list[tuple[Atom, Rational]]]:
    removed: list[tuple[Atom, Rational]] = []
    poly = reduced(poly)
    while common := common_powers(poly):
        removed += common
        poly = times_powers(poly, inverse_of(common))
    return poly, removed


def _oriented(poly: Poly) -> tuple[Rational, Atom]:
    """`poly` as a multiple of a base: a nonnegative one if that is known, else by its lead."""
    scale = content(poly.terms.values()) * poly.leading_sign
    base, opposite = (atom("base", poly * (sign / scale)) for sign in (1, -1))
    flip = sign_of_atom(opposite) <= signs.NONNEGATIVE
    return (-scale, opposite) if flip else (scale, base)


@memoized
def _irreducible(poly: Poly) -> list[tuple[Poly, int]]:
    exponents = [e for factors in poly.terms for _, e in factors]
    if workspace().effort < Effort.FACTORED or not 2 < len(poly.terms) <= _MAX_FACTORED_TERMS:
        return [(poly, 1)]
    root = math.lcm(*(e.denominator for e in exponents))
    unit = {a: content(dict(m).get(a, 0) for m in poly.terms) for a in poly.atoms}
    if (
        any(e / unit[a] > _MAX_FACTORED_DEGREE for m in poly.terms for a, e in m)
        or root > _MAX_ROOT
    ):
        return [(poly, 1)]
    rows = {
        tuple(int(dict(factors).get(a, 0) / unit[a]) for a in poly.atoms): sympy.sympify(c)
        for factors, c in poly.terms.items()
    }
    scale, parts = sympy.Poly(rows, *sympy.symbols(f"a:{len(poly.atoms)}")).factor_list()

    def rebuilt(part: sympy.Poly) -> Poly:
        return total(
            monomial((a, tidy(n * unit[a])) for a, n in zip(poly.atoms, row, strict=True))
            * Fraction(c.p, c.q)
            for row, c in part.terms()
        )

    return [(ONE * Fraction(scale.p, scale.q), 1), *((rebuilt(p), int(n)) for p, n in parts)]


def value_of(factor: Atom) -> Poly:
    """An atom to the first power."""
    return factor.args[0] if factor.kind == "base" else factor.poly


def assume(poly: Poly, sign: Sign) -> None:
    """Note a sign that `poly` has at every index, which expansion may have hidden."""
    if sign == signs.ANY or sign_of(poly) <= sign:
        return
    coefficient, powers = factored(poly)
    sign = signs.times(sign, signs.of_number(coefficient))
    doubtful = [(a, e) for a, e in powers if signs.raised(sign_of_atom(a), e) != signs.POSITIVE]
    if len(doubtful) != 1:
        return
    # The other factors are positive, so this one has the product's sign, if its power is odd.
    factor, exponent = doubtful[0]
    if signs.raised(signs.NEGATIVE, exponent) == signs.NEGATIVE:
        factor.known = (factor.known & sign) or factor.known
        if factor.kind == "base":
            atom("base", -factor.args[0]).known = signs.negated(factor.known)
