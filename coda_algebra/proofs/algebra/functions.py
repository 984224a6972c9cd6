"""Powers, exponentials, logarithms and the other real functions, in normal form."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from fractions import Fraction

import sympy

from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra import cases
from coda_algebra.proofs.algebra.factoring import factored, reduced, value_of
from coda_algebra.proofs.algebra.ranges import is_integer, sign_of, sign_of_atom
from coda_algebra.proofs.algebra.terms import (
    ONE,
    ZERO,
    Atom,
    Poly,
    Rational,
    atom,
    constant,
    monomial,
    order,
    product,
    tidy,
    total,
)
from coda_algebra.proofs.algebra.workspace import Effort, GaveUp, Undefined, memoized, workspace

Powers = list[tuple[Atom, Rational]]

MAX_EXPONENT = 1024
_MAX_MULTIPLE_ANGLE = 8


def _primes(number: Rational) -> Powers:
    """A rational's magnitude as powers of constant bases, so that `sqrt(8)` is `2 * sqrt(2)`."""
    return [
        (atom("base", constant(int(prime))), sign * int(count))
        for sign, whole in ((1, abs(number.numerator)), (-1, number.denominator))
        for prime, count in sympy.factorint(whole, limit=1000).items()
    ]


def _sign(factor: Atom, exponent: Rational) -> signs.Sign:
    return signs.raised(sign_of_atom(factor), exponent)


def _is_own_root(factor: Atom, exponent: Rational) -> bool:
    """Whether the atom itself is >= 0, so that its exponents may be multiplied freely."""
    return sign_of_atom(factor) <= signs.NONNEGATIVE or not isinstance(exponent, int)


def power(poly: Poly, exponent: Rational) -> Poly:
    """`poly ** exponent`, where that is defined."""
    exponent = tidy(exponent)
    exponential = [*poly.terms.values()] == [1] and all(a.kind == "exp" for a in poly.atoms)
    if not -MAX_EXPONENT <= exponent <= MAX_EXPONENT and not exponential:
        raise GaveUp(f"an exponent is above {MAX_EXPONENT}")
    if isinstance(exponent, int) and 0 <= exponent <= MAX_EXPONENT:
        return poly**exponent
    return _power(poly, exponent)


@memoized
def _power(poly: Poly, exponent: Rational) -> Poly:
    coefficient, powers = factored(poly)
    if not coefficient:
        if exponent < 0:
            raise Undefined("a division by zero")
        return ZERO
    if isinstance(exponent, int):
        return monomial((a, e * exponent) for a, e in powers) * Fraction(coefficient) ** exponent
    outside = _primes(coefficient)
    separable = coefficient > 0 and all(_sign(a, e) <= signs.NONNEGATIVE for a, e in powers)
    inside: Powers = []
    corrections = []
    for factor, own in powers:
        # A factor that may be 0 leaves only if the rest is known to have a root.
        if not separable and _sign(factor, own) != signs.POSITIVE:
            inside.append((factor, own))
        elif _is_own_root(factor, own):
            outside.append((factor, own))
        elif (own * exponent).denominator == 1:  # sqrt(x**2) is |x|
            outside.append((factor, own))
            corrections.append(cases.signum(value_of(factor)) if own * exponent % 2 else ONE)
        else:
            inside.append((factor, own))
    result = product([monomial((a, e * exponent) for a, e in outside), *corrections])
    if not inside:
        if coefficient < 0:
            raise Undefined("a root of a negative number")
        return result
    radicand, multiple = _remainder(coefficient, inside)
    return result * monomial([(atom("base", radicand), multiple * exponent)])


def _remainder(coefficient: Rational, powers: Powers) -> tuple[Poly, Rational]:
    """What stays under a root or a log, as `(poly, n)` for `poly ** n`."""
    sign = 1 if coefficient > 0 else -1
    if len(powers) == 1 and isinstance(powers[0][1], int) and powers[0][1] % 2:
        return value_of(powers[0][0]) * sign, powers[0][1]
    return monomial(powers) * sign, 1


@memoized
def exp(poly: Poly) -> Poly:
    """The exponential turns each term into a factor."""
    powers: Powers = []
    undone = []
    for factors, coefficient in reduced(poly).terms.items():
        if len(factors) == 1 and factors[0][0].kind == "log" and factors[0][1] == 1:
            undone.append(power(factors[0][0].args[0], coefficient))
        else:
            powers.append((atom("exp", Poly({factors: 1})), coefficient))
    return product([monomial(powers), *undone])


@memoized
def log(poly: Poly) -> Poly:
    """The logarithm turns each factor whose sign is known into a term."""
    coefficient, powers = factored(poly)
    if not coefficient:
        raise Undefined("the log of zero")
    terms = []
    inside: Powers = []
    for factor, own in [*_primes(coefficient), *powers]:
        if factor.kind == "exp":
            terms.append(factor.args[0] * own)
        elif _is_own_root(factor, own):
            terms.append(atom("log", value_of(factor)).poly * own)
        else:
            inside.append((factor, own))
    if inside:
        argument, multiple = _remainder(coefficient, inside)
        terms.append(atom("log", argument).poly * multiple)
    elif coefficient < 0:
        raise Undefined("the log of a negative number")
    return total(terms)


def _symmetric(kind: str, poly: Poly, odd: bool = True) -> Poly:
    """An odd function, or an even one that is 1 at 0."""
    poly = reduced(poly)
    if not poly:
        return ZERO if odd else ONE
    if poly.leading_sign > 0:
        return atom(kind, poly).poly
    return atom(kind, -poly).poly * (-1 if odd else 1)


def sigmoid(poly: Poly) -> Poly:
    if workspace().effort == Effort.WHOLE:
        return atom("sigmoid", reduced(poly)).poly
    return reduced(power(exp(-poly) + 1, -1))


def tanh(poly: Poly) -> Poly:
    if workspace().effort == Effort.WHOLE:
        return _symmetric("tanh", poly)
    return sigmoid(poly * 2) * 2 - 1


@memoized
def _rotation(angle: Poly) -> tuple[Poly, Poly]:
    """The cosine and sine, by the addition formulas over the angle's terms."""
    if workspace().effort == Effort.WHOLE:
        return _symmetric("cos", angle, odd=False), _symmetric("sin", angle)
    parts = 2 if workspace().effort == Effort.FACTORED else 1  # half angles, or whole ones
    cosine, sine = ONE, ZERO
    for factors, coefficient in sorted(reduced(angle).terms.items(), key=lambda t: order(t[0])):
        count = abs((coefficient * parts).numerator)
        count = count if count <= _MAX_MULTIPLE_ANGLE else 1
        step = Poly({factors: tidy(Fraction(coefficient) / count)})
        c, s = _symmetric("cos", step, odd=False), _symmetric("sin", step)
        if factors == ((atom("constant", label="pi"), 1),) and (2 * coefficient).denominator == 1:
            count, c, s = int(2 * coefficient) % 4, ZERO, ONE  # quarter turns
        for _ in range(count):
            cosine, sine = cosine * c - sine * s, sine * c + cosine * s
    return cosine, sine


def trunc(poly: Poly) -> Poly:
    """Rounding toward zero."""
    poly = reduced(poly)
    if poly.is_constant:
        return constant(int(poly.offset))
    return poly if is_integer(poly) else _symmetric("trunc", poly)


def quotient(index: Poly, divisor: Poly) -> Poly:
    """`index // divisor`, for a positive divisor."""
    if sign_of(index) <= signs.NONNEGATIVE and sign_of(divisor - index) == signs.POSITIVE:
        return ZERO
    return atom("quotient", index, divisor).poly


def element(source: Hashable, *index: Poly) -> Poly:
    """One element of an unknown tensor."""
    return cases.by_cases(lambda *i: atom("element", *i, label=source).poly, *map(reduced, index))


def magnitude(poly: Poly) -> Poly:
    """`|poly|` as a product of roots of squares, which keeps each factor's sign in view."""
    coefficient, powers = factored(poly)
    sizes = (
        monomial([(a, e)])
        if _sign(a, e) <= signs.NONNEGATIVE
        else monomial([(atom("base", value_of(a) ** 2), Fraction(e) / 2)])
        for a, e in powers
    )
    return product(sizes) * max(coefficient, -coefficient)


_TOTAL: dict[str, Callable[[Poly], Poly]] = {
    "exp": exp,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "erf": lambda poly: _symmetric("erf", poly),
    "cos": lambda poly: _rotation(poly)[0],
    "sin": lambda poly: _rotation(poly)[1],
    "trunc": trunc,
}
FUNCTIONS: dict[str, Callable[..., Poly]] = {
    **{name: functools.partial(cases.by_cases, function) for name, function in _TOTAL.items()},
    "log": log,
    "quotient": quotient,
    "above": cases.above,
    "zero": cases.zero,
}
"""The function that each primitive, or each kind of atom, applies to its arguments."""
