"""Atoms, and polynomials over them with exact rational coefficients and exponents."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction

from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra.workspace import GaveUp, check_time, workspace
from coda_algebra.proofs.signs import Sign

Rational = int | Fraction
Monomial = tuple[tuple["Atom", Rational], ...]

MAX_TERMS = 200_000


@dataclass(frozen=True)
class Source:
    """A tensor whose elements are free unknowns."""

    name: str
    sign: Sign = signs.ANY
    integer: bool = False
    boolean: bool = False
    limit: Poly | None = None
    """For an index: its elements lie in `range(limit)`."""

    def __str__(self) -> str:
        return self.name


class Atom:
    """A factor of a monomial. Atoms are interned by `atom`.

    `kind` is one of: `size`, `constant`; `variable`, an index below `args[0]`; `element` of the
    Source `label` at the index `args`; `base`, the polynomial `args[0]` under a negative or
    fractional power; `above` and `zero`, which are 1 where `args[0]` is positive or zero and else
    0; `sum` and `max` of `args[0]` over the variables `bound`; `maximum`; or a function's name.
    """

    def __init__(
        self, kind: str, label: Hashable, args: tuple[Poly, ...], bound: tuple[Atom, ...]
    ) -> None:
        self.kind, self.label, self.args, self.bound = kind, label, args, bound
        self.serial = len(workspace().atoms)
        self.known: Sign = signs.ANY
        """A sign that was inferred on the graph, and holds at every index."""
        children = {child for arg in args for child in arg.atoms}
        free = frozenset().union(*(child.free for child in children)).difference(bound)
        self.free: frozenset[Atom] = frozenset([self]) if kind == "variable" else free
        self.height: int = max((child.height for child in children), default=0) + bool(bound)
        """How many binders nest in it."""
        self.depth: int = max((child.depth for child in children), default=0) + 1
        name = zlib.crc32(f"{kind} {label}".encode())
        anonymous = 0 if kind == "variable" else name
        self.skeleton: int = hash((anonymous, len(bound), *(arg.skeleton for arg in args)))
        """A hash that ignores what the variables are called."""
        self.key: tuple[int, int, int] = (
            self.depth,
            self.skeleton,
            hash((name, *(arg.key for arg in args))),
        )
        """A total order that is the same on every run."""
        self.is_indicator = kind in ("above", "zero") or getattr(label, "boolean", False)
        self.has_relations = self.is_indicator or kind in ("base", "cos")
        """Whether `monomial` may have to rewrite a power of it."""
        self.poly = Poly({((self, 1),): 1})

    @property
    def is_open(self) -> bool:
        """Whether the atom has one value, as it does unless it uses a bound variable."""
        return all(isinstance(variable.label, int) for variable in self.free)

    @functools.cached_property
    def parts(self) -> frozenset[Atom]:
        """This atom and all those inside it."""
        return frozenset([self]).union(*(arg.parts for arg in self.args))


def atom(kind: str, *args: Poly, label: Hashable = None, bound: tuple[Atom, ...] = ()) -> Atom:
    """Return the one atom with these fields, with no normalization."""
    atoms, key = workspace().atoms, (kind, label, args, bound)
    if key not in atoms:
        atoms[key] = Atom(kind, label, args, bound)
    interned: Atom = atoms[key]
    return interned


def tidy(number: Rational) -> Rational:
    """Whole numbers as ints, which are much faster than Fractions."""
    return number.numerator if number.denominator == 1 else number


class Poly:
    """An immutable sum of monomials, each a product of powers of atoms."""

    def __init__(self, terms: Mapping[Monomial, Rational]) -> None:
        self.terms = terms

    @functools.cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __bool__(self) -> bool:
        return bool(self.terms)

    @functools.cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """The atoms at the top level."""
        return tuple({factor: None for monomial in self.terms for factor, _ in monomial})

    @functools.cached_property
    def parts(self) -> frozenset[Atom]:
        return frozenset().union(*(factor.parts for factor in self.atoms))

    @functools.cached_property
    def free(self) -> frozenset[Atom]:
        return frozenset().union(*(factor.free for factor in self.atoms))

    @functools.cached_property
    def skeleton(self) -> int:
        return hash(sum(hash((c, skeleton_of(m))) for m, c in self.terms.items()))

    @functools.cached_property
    def key(self) -> int:
        return hash(sum(hash((c, *order(m))) for m, c in self.terms.items()))

    @functools.cached_property
    def lead(self) -> Monomial:
        """The largest monomial, in an order that multiplication preserves."""
        return max(self.terms, key=order)

    @property
    def leading_sign(self) -> int:
        """The sign of the largest monomial's coefficient, which tells `p` from `-p`."""
        return 1 if self.terms[self.lead] > 0 else -1

    @functools.cached_property
    def variable_part(self) -> Poly:
        """All but the constant term."""
        return Poly({m: c for m, c in self.terms.items() if m})

    @property
    def offset(self) -> Rational:
        """The constant term."""
        return self.terms.get((), 0)

    @property
    def is_constant(self) -> bool:
        return not self.atoms

    def __add__(self, other: Poly | Rational) -> Poly:
        return total([self, other if isinstance(other, Poly) else constant(other)])

    def __sub__(self, other: Poly | Rational) -> Poly:
        return self + -other

    def __neg__(self) -> Poly:
        return self * -1

    def __mul__(self, other: Poly | Rational) -> Poly:
        if not isinstance(other, Poly):
            if other == 1:
                return self
            return Poly({m: tidy(c * other) for m, c in self.terms.items()} if other else {})
        if other.is_constant or self.is_constant:
            return self * other.offset if other.is_constant else other * self.offset
        if len(self.terms) * len(other.terms) > MAX_TERMS:
            raise GaveUp(f"a product has more than {MAX_TERMS:,} terms")
        terms: dict[Monomial, Rational] = {}
        for left, a in self.terms.items():
            check_time()
            for right, b in other.terms.items():
                _accumulate(terms, monomial([*left, *right]), a * b)
        return Poly(terms)

    def __pow__(self, exponent: int) -> Poly:
        return functools.reduce(Poly.__mul__, [self] * exponent, ONE)


def order(factors: Monomial) -> list[tuple[tuple[int, int, int], Rational]]:
    """The sort key of the lexicographic order on monomials."""
    return sorted(((factor.key, exponent) for factor, exponent in factors), reverse=True)


def skeleton_of(factors: Monomial) -> int:
    return hash(sum(hash((factor.skeleton, 2 * exponent)) for factor, exponent in factors))


def constant(value: Rational) -> Poly:
    return Poly({(): tidy(value)} if value else {})


ZERO, ONE = constant(0), constant(1)


def _accumulate(terms: dict[Monomial, Rational], poly: Poly, scale: Rational) -> None:
    for factors, coefficient in poly.terms.items():
        if updated := terms.get(factors, 0) + coefficient * scale:
            terms[factors] = tidy(updated)
        else:
            del terms[factors]


def total(polys: Iterable[Poly]) -> Poly:
    """The sum of polynomials."""
    terms: dict[Monomial, Rational] = {}
    for poly in polys:
        if terms:
            _accumulate(terms, poly, 1)
        else:
            terms.update(poly.terms)
    return Poly(terms)


def product(polys: Iterable[Poly]) -> Poly:
    return functools.reduce(Poly.__mul__, polys, ONE)


def inverse_of(factors: Iterable[tuple[Atom, Rational]]) -> list[tuple[Atom, Rational]]:
    return [(factor, -exponent) for factor, exponent in factors]


def monomial(factors: Iterable[tuple[Atom, Rational]]) -> Poly:
    """The product of powers of atoms, with the relations between atoms applied.

    An indicator is its own square, and of two tests of one polynomial the stricter stays.
    `cos**2` is `1 - sin**2`. The whole part of a base's exponent is multiplied out.
    """
    powers: dict[Atom, Rational] = {}
    for factor, exponent in factors:
        powers[factor] = tidy(powers[factor] + exponent if factor in powers else exponent)
    extra: list[Poly] = []
    tests: dict[Poly, Atom] = {}
    for factor in [factor for factor, power in powers.items() if factor.has_relations and power]:
        power = powers[factor]
        if factor.is_indicator:
            powers[factor] = 1
            if factor.args and factor.kind != "element":
                rival = tests.setdefault(factor.args[0].variable_part, factor)
                if rival is not factor:
                    both = _conjunction(factor, rival)
                    if both is None:
                        return ZERO
                    powers[rival if both is factor else factor] = 0
                    tests[factor.args[0].variable_part] = both
        elif factor.kind == "cos" and power >= 2:
            powers[factor] = power % 2
            extra.append((ONE - atom("sin", *factor.args).poly ** 2) ** int(power // 2))
        elif factor.kind == "base" and (power >= 1 or factor.args[0].is_constant):
            whole, inner = math.floor(power), factor.args[0]
            powers[factor] = tidy(power - whole)
            extra.append(inner**whole if whole >= 0 else constant(Fraction(inner.offset) ** whole))
    kept = sorted((item for item in powers.items() if item[1]), key=lambda item: item[0].serial)
    result = Poly({tuple(kept): 1})
    return product([result, *extra]) if extra else result


def _conjunction(a: Atom, b: Atom) -> Atom | None:
    """Of two tests of one polynomial against constants, the one that implies the other, if any."""
    if a.kind == "above" and (b.kind == "zero" or b.args[0].offset < a.args[0].offset):
        a, b = b, a
    return a if b.kind == "above" and a.args[0].offset < b.args[0].offset else None
