"""The zero test: whether a polynomial vanishes at every input and index."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

from coda_algebra.proofs.algebra import binders, solver
from coda_algebra.proofs.algebra.factoring import common_powers, reduced, times_powers
from coda_algebra.proofs.algebra.functions import power
from coda_algebra.proofs.algebra.ranges import is_integer, is_whole
from coda_algebra.proofs.algebra.solver import Assumptions
from coda_algebra.proofs.algebra.terms import ONE, ZERO, Atom, Poly, Rational, total
from coda_algebra.proofs.algebra.workspace import Undefined, memoized

Uses = frozenset[tuple[str, int]]
"""The (tensor, axis) pairs that a variable indexes."""

MAX_DEPTH = 4
_MAX_SCALES = 3
_MAX_CANDIDATES = 4
_MAX_PAIRS = 12
_MAX_MERGED_ATOMS = 100


@memoized
def vanishes(poly: Poly, given: Assumptions = (), depth: int = MAX_DEPTH) -> bool:
    """True only if `poly` is 0 wherever the assumptions hold. False proves nothing."""
    poly = reduced(poly)
    if not numerator(poly):
        return True
    tests = [part for part in poly.parts if part.is_indicator and part.is_open]
    if len(tests) > 1 and solver.implies_zero(given, ONE):
        return True  # no input falls in this case
    if tests:
        test = min(tests, key=lambda part: part.key)
        return all(_vanishes_if(test, holds, poly, given, depth) for holds in (True, False))
    if depth and (_vanishes_termwise(poly, given, depth) or _vanishes_merged(poly, given, depth)):
        return True
    return bool(given) and solver.implies_zero(given, poly)


def numerator(poly: Poly) -> Poly:
    """Multiply through by the denominators, which are nonzero, until none is left."""
    while clearing := [
        (factor, math.ceil(-lowest))
        for factor, lowest in common_powers(poly)
        if lowest < 0 and factor.has_relations
    ]:
        poly = times_powers(poly, [max(clearing, key=lambda item: item[0].key)])
    return poly


# ---- Cases --------------------------------------------------------------------------------------


def _vanishes_if(test: Atom, holds: bool, poly: Poly, given: Assumptions, depth: int) -> bool:
    try:
        poly = binders.substitute(
            poly, {test: ONE if holds else ZERO} | _implied(test, holds, poly)
        )
        if holds and test.kind == "zero":
            poly = binders.substitute(poly, _solution(test.args[0]))
    except Undefined:
        return True  # every atom is defined under the conditions, so this case never arises
    if (test, not holds) in given:
        return True
    if (test, holds) in given:
        return not numerator(poly)
    return vanishes(poly, (*given, (test, holds)), depth)


def _implied(test: Atom, holds: bool, poly: Poly) -> dict[Atom, Poly]:
    """The other tests in `poly` that this case decides."""
    case = test.poly if holds else ONE - test.poly
    implied = {}
    for other in poly.parts:
        if other.kind in ("above", "zero") and other is not test:
            both = case * other.poly
            if both in (ZERO, case):
                implied[other] = ONE if both else ZERO
    return dict(sorted(implied.items(), key=lambda item: item[0].key))


def _solution(equation: Poly) -> dict[Atom, Poly]:
    for unknown in sorted(equation.atoms, key=lambda a: (a.kind != "variable", a.key)):
        value = binders.solved_for(unknown, equation)
        if value is None or unknown.kind == "size":
            continue
        if is_integer(value) or not is_whole(unknown):
            return {unknown: value}
    return {}


# ---- Sums ---------------------------------------------------------------------------------------


def _uses(variable: Atom, body: Poly) -> Uses:
    elements = (part for part in body.parts if part.kind == "element")
    return frozenset(
        (str(e.label), axis)
        for e in elements
        for axis, i in enumerate(e.args)
        if variable in i.free
    )


def _vanishes_termwise(poly: Poly, given: Assumptions, depth: int) -> bool:
    """Gather the sums over one axis into one sum, and test its summand."""
    taken = (*poly.free, *(variable for test, _ in given for variable in test.free))
    terms = []
    for factors, coefficient in poly.terms.items():
        variables, body = binders.flattened(taken, factors)
        uses = {variable: _uses(variable, body) for variable in variables[len(taken) :]}
        terms.append((Poly({factors: coefficient}), body * coefficient, uses))
    for extent, wanted in itertools.islice(_candidates(terms), _MAX_CANDIDATES):
        (common,) = binders.fresh([extent], [*taken, *(v for _, _, uses in terms for v in uses)])
        summands, rest = [], []
        for term, body, uses in terms:
            fitting = [
                v for v in uses if v.args[0] == extent and (uses[v] & wanted or uses[v] == wanted)
            ]
            if not fitting:
                rest.append(term)
                continue
            chosen = max(fitting, key=lambda v: len(uses[v] & wanted) - len(uses[v] - wanted))
            others = tuple(v for v in uses if v is not chosen)
            summands.append(binders.summed(others, binders.renamed(body, [chosen], [common])))
        summand, outside = total(summands), total(rest)
        if vanishes(summand + outside * power(extent, -1), given, depth - 1):
            return True
        if outside and vanishes(summand, given, depth - 1):
            return vanishes(outside, given, depth)
    return False


def _candidates(
    terms: list[tuple[Poly, Poly, dict[Atom, Uses]]],
) -> Iterator[tuple[Poly, Uses]]:
    """Axes worth gathering: those that a denominator, a function or a case depends on."""
    scores: dict[tuple[Poly, Uses], int] = {}
    for _, body, uses in terms:
        for variable, use in uses.items():
            score = sum(variable in a.free and not _is_plain(a) for a in body.atoms)
            key = (variable.args[0], use)
            scores[key] = scores.get(key, 0) + score
    return (key for key in sorted(scores, key=lambda key: -scores[key]) if scores[key])


def _is_plain(factor: Atom) -> bool:
    return factor.kind == "element" and not any(part.is_indicator for part in factor.parts)


# ---- Congruence ---------------------------------------------------------------------------------


def _vanishes_merged(poly: Poly, given: Assumptions, depth: int) -> bool:
    """Identify two applications of one function whose arguments are equal but look different."""
    opaque = ("size", "variable", "element")
    parts = [part for part in poly.parts if part.is_open and part.kind not in opaque]
    if len(parts) > _MAX_MERGED_ATOMS:
        return False
    pairs = (
        (a, b)
        for a, b in itertools.combinations(sorted(parts, key=lambda part: part.key), 2)
        if a.kind == b.kind and a.free == b.free and _sources(a) & _sources(b) and a not in b.parts
    )
    alike = sorted(pairs, key=lambda pair: len(_sources(pair[0]) ^ _sources(pair[1])))
    for a, b in alike[:_MAX_PAIRS]:
        for scale in _scales(a, b):
            if _equal_arguments(a, b, scale, given, depth - 1):
                with contextlib.suppress(Undefined):
                    value = a.args[0] * scale if a.kind == "base" else a.poly
                    return vanishes(binders.substitute(poly, {b: value}), given, depth)
    return False


def _sources(part: Atom) -> set[object]:
    return {inner.label for inner in part.parts if inner.kind == "element"}


def _scales(a: Atom, b: Atom) -> Sequence[Rational]:
    """Bases are scaled to whole coefficients, so equal ones may differ by a constant factor."""
    if a.kind != "base":
        return [1]
    first, second = a.args[0].terms, b.args[0].terms
    ratios = {Fraction(second[m]) / first[m] for m in first if m in second}
    return sorted({Fraction(1), *ratios})[:_MAX_SCALES]


def _equal_arguments(a: Atom, b: Atom, scale: Rational, given: Assumptions, depth: int) -> bool:
    if len(a.args) != len(b.args) or [v.args for v in a.bound] != [v.args for v in b.bound]:
        return False
    if a.bound:
        taken = [*b.free, *(variable for test, _ in given for variable in test.free)]
        variables, body = binders.opened(a, taken)
        return vanishes(body - binders.renamed(b.args[0], b.bound, variables), given, depth)
    return all(vanishes(x * scale - y, given, depth) for x, y in zip(a.args, b.args, strict=True))
