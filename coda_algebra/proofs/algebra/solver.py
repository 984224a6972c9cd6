"""Asks z3 whether the tests assumed in one case leave any room for a polynomial to be nonzero.

Every atom becomes an unknown, constrained only by what is certain of it, so "no" is reliable.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra.factoring import value_of
from coda_algebra.proofs.algebra.ranges import is_whole, largest_value, sign_of_atom
from coda_algebra.proofs.algebra.terms import Atom, Poly, Rational, check_time, workspace

Assumptions = tuple[tuple[Atom, bool], ...]

MAX_SECONDS = 0.25
_MAX_TERMS = 60
_MAX_DEGREE = 6


def bounded_solver(z3: Any, seconds: float) -> Any:
    """A solver that stops after `seconds`."""
    solver = z3.Solver()
    solver.set("timeout", max(1, int(1000 * seconds)))
    return solver


def implies_zero(given: Assumptions, poly: Poly) -> bool:
    """Whether the assumptions are contradictory, or force `poly` to be zero."""
    tests = [(test, holds) for test, holds in given if test.kind != "element"]
    if not tests:
        return False
    import z3

    check_time()
    solver = bounded_solver(z3, min(MAX_SECONDS, workspace().deadline - time.monotonic()))
    encode = _Encoder(z3, solver)
    for test, holds in tests:
        value = encode.poly(test.args[0])
        statement = value > 0 if test.kind == "above" else value == 0
        solver.add(statement if holds else z3.Not(statement))
    for fact in encode.definedness(poly):
        solver.add(fact)
    if (feasible := solver.check()) == z3.sat and len(poly.terms) <= _MAX_TERMS:
        return bool(solver.check(encode.poly(poly) != 0) == z3.unsat)
    return bool(feasible == z3.unsat)


class _Encoder:
    def __init__(self, z3: Any, solver: Any) -> None:
        self.z3, self.solver = z3, solver
        self.unknowns: dict[tuple[Atom, Rational], Any] = {}

    def poly(self, poly: Poly) -> Any:
        z3 = self.z3
        terms = (
            z3.Product(z3.RealVal(str(coefficient)), *(self.power(a, e) for a, e in factors))
            for factors, coefficient in poly.terms.items()
        )
        return z3.Sum(z3.RealVal(0), *terms)

    def definedness(self, poly: Poly) -> Iterator[Any]:
        """What follows from the atoms of `poly` being defined."""
        for factor, exponent in dict.fromkeys(item for factors in poly.terms for item in factors):
            if factor.kind == "log":
                yield self.poly(factor.args[0]) > 0
            if exponent < 0:
                yield self.poly(value_of(factor)) != 0
            if not isinstance(exponent, int):
                yield self.poly(value_of(factor)) >= 0

    def power(self, factor: Atom, exponent: Rational) -> Any:
        if isinstance(exponent, int) and 1 < exponent <= _MAX_DEGREE:
            return self.z3.Product(*[self.power(factor, 1)] * exponent)
        if (factor, exponent) not in self.unknowns:
            self.unknowns[factor, exponent] = self._declare(factor, exponent)
        return self.unknowns[factor, exponent]

    def _declare(self, factor: Atom, exponent: Rational) -> Any:
        z3, name = self.z3, f"a{factor.serial}^{exponent}"
        whole = exponent == 1 and is_whole(factor)
        value = z3.ToReal(z3.Int(name)) if whole else z3.Real(name)
        possible = signs.raised(sign_of_atom(factor), exponent)
        by_sign = {-1: value < 0, 0: value == 0, 1: value > 0}
        self.solver.add(z3.Or(*(by_sign[sign] for sign in sorted(possible))))
        if exponent == -1:
            self.solver.add(value * self.poly(value_of(factor)) == 1)
        elif exponent == 1 and (largest := largest_value(factor)) is not None:
            self.solver.add(value <= self.poly(largest))
        elif exponent == 1 and factor.kind in ("tanh", "erf", "sigmoid", "sin", "cos"):
            strict = factor.kind not in ("sin", "cos")
            self.solver.add(value * value < 1 if strict else value * value <= 1)
        return value
