"""Asks z3 whether the tests assumed in one case leave any room for a polynomial to be nonzero.

Every atom becomes an unknown, constrained only by what is certain of it, so "no" is reliable.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import z3

from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra.binders import opened, renamed
from coda_algebra.proofs.algebra.factoring import value_of
from coda_algebra.proofs.algebra.ranges import is_whole, largest_value, sign_of, sign_of_atom
from coda_algebra.proofs.algebra.terms import ZERO, Atom, Poly, Rational
from coda_algebra.proofs.algebra.workspace import check_time, workspace

Assumptions = tuple[tuple[Atom, bool], ...]

MAX_SECONDS = 0.25
_MAX_TERMS = 60
_MAX_DEGREE = 6
_MAX_DESCRIBED = 60
_MAX_INSTANCES = 4


def bounded_solver(seconds: float) -> z3.Solver:
    """A solver that stops after `seconds`."""
    solver = z3.Solver()
    solver.set("timeout", max(1, int(1000 * seconds)))
    return solver


def implies_zero(given: Assumptions, poly: Poly) -> bool:
    """Whether the assumptions are contradictory, or force `poly` to be zero."""
    tests = [(test, holds) for test, holds in given if test.kind != "element"]
    if not tests:
        return False
    check_time()
    solver = bounded_solver(min(MAX_SECONDS, workspace().deadline - time.monotonic()))
    variables = poly.free.union(*(test.free for test, _ in tests))
    encode = _Encoder(solver, sorted(variables, key=lambda variable: variable.key))
    encode.name_winners(poly.parts.union(*(test.parts for test, _ in tests)))
    solver.add(*(encode.power(test, 1) == int(holds) for test, holds in tests))
    solver.add(*encode.definedness(poly))
    if (feasible := solver.check()) == z3.sat and len(poly.terms) <= _MAX_TERMS:
        return bool(solver.check(encode.poly(poly) != 0) == z3.unsat)
    return bool(feasible == z3.unsat)


class _Encoder:
    def __init__(self, solver: z3.Solver, variables: list[Atom]) -> None:
        self.solver, self.variables = solver, variables
        self.unknowns: dict[tuple[Atom, Rational], Any] = {}

    def poly(self, poly: Poly) -> Any:
        terms = (
            z3.Product(z3.RealVal(str(coefficient)), *(self.power(a, e) for a, e in factors))
            for factors, coefficient in poly.terms.items()
        )
        return z3.Sum(z3.RealVal(0), *terms)

    def name_winners(self, parts: Iterable[Atom]) -> None:
        """A maximum is attained. Give the index at which it is a variable of its own."""
        maxima = sorted((a for a in parts if a.kind == "max" and a.is_open), key=lambda a: a.key)
        attained = {}
        for factor in maxima[:_MAX_INSTANCES]:
            winner, attained[factor] = opened(factor, self.variables)
            self.variables += winner
        self.solver.add(*(self.power(a, 1) == self.poly(body) for a, body in attained.items()))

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
            return z3.Product(*[self.power(factor, 1)] * exponent)
        if (factor, exponent) not in self.unknowns:
            name = f"a{factor.serial}^{exponent}"
            whole = exponent == 1 and is_whole(factor) and not factor.is_indicator
            value = z3.ToReal(z3.Int(name)) if whole else z3.Real(name)
            self.unknowns[factor, exponent] = value
            by_sign = {-1: value < 0, 0: value == 0, 1: value > 0}
            possible = sorted(signs.raised(sign_of_atom(factor), exponent))
            self.solver.add(z3.Or(*(by_sign[sign] for sign in possible)))
            if len(self.unknowns) <= _MAX_DESCRIBED:
                self.solver.add(*self._facts(factor, exponent, value))
        return self.unknowns[factor, exponent]

    def _facts(self, factor: Atom, exponent: Rational, value: Any) -> Iterator[Any]:
        """What is certain of one power of an atom."""
        kind = factor.kind
        if exponent != 1:
            if exponent in (-1, Fraction(1, 2)):
                inner = self.poly(value_of(factor))
                yield value * inner == 1 if exponent == -1 else value * value == inner
        elif kind in ("above", "zero"):
            inner = self.poly(factor.args[0])
            yield value == z3.If(inner > 0 if kind == "above" else inner == 0, 1.0, 0.0)
        elif (largest := largest_value(factor)) is not None:
            yield (
                z3.Or(value == 0, value == 1)
                if factor.is_indicator
                else value <= self.poly(largest)
            )
        elif kind in ("tanh", "erf", "sigmoid", "sin", "cos"):
            yield z3.And(value >= -1, value <= 1)
        elif kind == "exp":
            inner = self.poly(factor.args[0])
            known = [
                (v, a.args[0]) for (a, e), v in self.unknowns.items() if (a.kind, e) == (kind, 1)
            ]
            for other, argument in [(1, ZERO), *known[-_MAX_INSTANCES:]]:
                gap = inner - self.poly(argument)
                yield z3.And((value > other) == (gap > 0), (value < other) == (gap < 0))
        elif kind == "trunc":
            inner = self.poly(factor.args[0])
            lost = z3.If(inner < 0, value - inner, inner - value)
            yield z3.And(lost >= 0, lost < 1)
        elif kind == "quotient":
            index, divisor = map(self.poly, factor.args)
            yield z3.And(value * divisor <= index, index < (value + 1) * divisor)
        elif kind == "maximum":
            pieces = [self.poly(arg) for arg in factor.args]
            yield z3.And(*(value >= p for p in pieces), z3.Or(*(value == p for p in pieces)))
        elif kind == "max" or (kind == "sum" and sign_of(factor.args[0]) <= signs.NONNEGATIVE):
            # It is at least its term at each index that is in play.
            choices = ([v for v in self.variables if v.args == own.args] for own in factor.bound)
            for chosen in itertools.islice(itertools.product(*choices), _MAX_INSTANCES):
                yield value >= self.poly(renamed(factor.args[0], factor.bound, chosen))
