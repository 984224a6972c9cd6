"""Sums and maxima over index variables, and substitution, which must respect their scopes.

A free variable is named by a number. A bound one is named by the nesting height of its binder and
its position there, so it can never be captured: binders inside have smaller heights.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra import cases
from coda_algebra.proofs.algebra.factoring import (
    assume,
    common_powers,
    content,
    reduced,
    times_powers,
    value_of,
)
from coda_algebra.proofs.algebra.functions import FUNCTIONS, element, power
from coda_algebra.proofs.algebra.ranges import by_unknowns, is_integer, sign_of, sign_of_monomial
from coda_algebra.proofs.algebra.terms import (
    ZERO,
    Atom,
    Monomial,
    Poly,
    Rational,
    atom,
    inverse_of,
    monomial,
    product,
    skeleton_of,
    total,
)
from coda_algebra.proofs.algebra.workspace import Effort, GaveUp, memoized, workspace

Variables = tuple[Atom, ...]
_MAX_ORDERINGS = 120
_MAX_REVERSED = 3


def fresh(extents: Iterable[Poly], taken: Iterable[Atom]) -> Variables:
    """Variables with the lowest numbers that `taken` leaves free, so that memo tables hit."""
    used = {variable.label for variable in taken}
    numbers = (number for number in itertools.count() if number not in used)
    return tuple(atom("variable", extent, label=next(numbers)) for extent in extents)


def opened(binder: Atom, taken: Iterable[Atom]) -> tuple[Variables, Poly]:
    """A binder's variables and body, under names that clash with nothing in `taken`."""
    variables = fresh((v.args[0] for v in binder.bound), [*taken, *binder.free])
    return variables, renamed(binder.args[0], binder.bound, variables)


# ---- Substitution -------------------------------------------------------------------------------


def renamed(poly: Poly, old: Sequence[Atom], new: Sequence[Atom]) -> Poly:
    return substitute(poly, {a: b.poly for a, b in zip(old, new, strict=True) if a is not b})


def substitute(poly: Poly, mapping: Mapping[Atom, Poly]) -> Poly:
    """Replace atoms at any depth, all at once, and normalize again."""
    terms = []
    for factors, coefficient in poly.terms.items():
        kept, changed = [], []
        for factor, exponent in factors:
            relevant = [item for item in mapping.items() if _occurs(item[0], factor)]
            if relevant:
                changed.append(_substituted(factor, exponent, tuple(relevant)))
            else:
                kept.append((factor, exponent))
        terms.append(_multiplied(kept, changed) * coefficient)
    return total(terms)


def _occurs(part: Atom, whole: Atom) -> bool:
    return part in (whole.free if part.kind == "variable" else whole.parts)


def _multiplied(factors: list[tuple[Atom, Rational]], polys: list[Poly]) -> Poly:
    """A product in which all the single terms are merged in one step."""
    single = [next(iter(poly.terms.items())) for poly in polys if len(poly.terms) == 1]
    merged = monomial([*factors, *(item for own, _ in single for item in own)])
    others = (poly for poly in polys if len(poly.terms) != 1)
    return product([merged * math.prod(c for _, c in single), *others])


@memoized
def _substituted(factor: Atom, exponent: Rational, items: tuple[tuple[Atom, Poly], ...]) -> Poly:
    mapping = dict(items)
    if factor in mapping:
        return power(mapping[factor], exponent)
    if factor.bound:
        taken = [v for old, new in items for v in (*old.free, *new.free)]
        variables = fresh((v.args[0] for v in factor.bound), [*taken, *factor.free])
        mapping.update(zip(factor.bound, (v.poly for v in variables), strict=True))
    args = [substitute(arg, mapping) for arg in factor.args]
    if factor.bound:
        value = (summed if factor.kind == "sum" else greatest)(variables, args[0])
    elif factor.kind == "element":
        value = element(factor.label, *args)
    elif factor.kind == "maximum":
        value = maximum(args)
    else:
        value = args[0] if factor.kind == "base" else FUNCTIONS[factor.kind](*args)
    if factor.known != signs.ANY and all(_is_renaming(old, new) for old, new in items):
        assume(value, factor.known)
    return power(value, exponent)


def _is_renaming(old: Atom, new: Poly) -> bool:
    same = (v for v in new.atoms if v.kind == "variable" and v.args == old.args)
    return old.kind == "variable" and any(v.poly == new for v in same)


def solved_for(unknown: Atom, equation: Poly) -> Poly | None:
    """The value of an atom that occurs once in `equation == 0`, as a term by itself."""
    coefficient = equation.terms.get(((unknown, 1),))
    if coefficient is None:
        return None
    value = unknown.poly - equation * (1 / Fraction(coefficient))
    return None if unknown in value.parts else value


# ---- Sums ---------------------------------------------------------------------------------------


def summed(variables: Variables, body: Poly) -> Poly:
    """The sum of `body` over all values of the variables."""
    if not variables:
        return body
    terms = []
    for factors, coefficient in reduced(body).terms.items():
        inside = tuple(item for item in factors if not item[0].free.isdisjoint(variables))
        outside = [item for item in factors if item not in inside]
        terms.append(_multiplied(outside, [_summed(variables, inside)]) * coefficient)
    return total(terms)


def flattened(variables: Variables, factors: Monomial) -> tuple[Variables, Poly]:
    """Open the sums among the factors, so that one body stands under all the variables."""
    taken = [*variables, *(v for factor, _ in factors for v in factor.free)]
    kept, bodies = [], []
    for factor, exponent in factors:
        if factor.kind == "sum" and isinstance(exponent, int) and exponent > 0:
            for _ in range(exponent):
                inner, body = opened(factor, [*taken, *variables])
                variables += inner
                bodies.append(body)
        else:
            kept.append((factor, exponent))
    return variables, _multiplied(kept, bodies)


@memoized
def _summed(variables: Variables, factors: Monomial) -> Poly:
    every, body = flattened(variables, factors)
    if every != variables:
        return summed(every, body)
    if (simpler := _coalesced(variables, body) or _picked(variables, factors)) is not None:
        return summed(*simpler)
    results = [v.args[0] for v in variables if v not in body.free]
    return product(
        [*results, *(_closed("sum", *part) for part in _independent(variables, factors))]
    )


def _independent(variables: Variables, factors: Monomial) -> list[tuple[Variables, Poly]]:
    """Split a product into factors that have no variable in common."""
    groups: list[tuple[set[Atom], list[tuple[Atom, Rational]]]] = []
    for item in factors:
        own, members = set(item[0].free.intersection(variables)), [item]
        for linked in [group for group in groups if group[0] & own]:
            groups.remove(linked)
            own, members = own | linked[0], members + linked[1]
        groups.append((own, members))
    return [(tuple(v for v in variables if v in own), monomial(members)) for own, members in groups]


def _picked(variables: Variables, factors: Monomial) -> tuple[Variables, Poly] | None:
    """The sum over k of `[k == y] * f(k)` is `f(y)`, if y is in range."""
    for test, _ in factors:
        if test.kind != "zero":
            continue
        for variable in variables:
            index = solved_for(variable, test.args[0])
            if index is not None and is_integer(index):
                valid = cases.within(index, variable.args[0])
                if not valid.is_constant and any(a.kind == "variable" for a in index.atoms):
                    continue  # a tile's share of the sum, which may yet merge with the others
                rest = monomial(item for item in factors if item[0] is not test)
                value = substitute(rest, {variable: index * valid}) * valid if valid else ZERO
                return tuple(v for v in variables if v is not variable), value
    return None


@memoized
def _strides(factor: Atom) -> frozenset[frozenset[tuple[Atom, Poly]]]:
    """The free variables and their strides, for each compound index inside an atom."""
    found = set().union(*(_strides(a) for arg in factor.args for a in arg.atoms if a.free))
    for index in factor.args if factor.kind in ("element", "zero") else ():
        terms = by_unknowns(index).items()
        strides = {m[0][0]: s for m, s in terms if len(m) == 1 and m[0][0].kind == "variable"}
        if factor.kind == "zero":  # an equation has no direction
            strides = {v: s * s.leading_sign for v, s in strides.items()}
        if len(strides) > 1 or any(s.leading_sign < 0 for s in strides.values()):
            found.add(frozenset(strides.items()))
    return frozenset(found)


def _indices_in(body: Poly) -> list[dict[Atom, Poly]]:
    return [dict(index) for index in frozenset().union(*map(_strides, body.atoms))]


def _coalesced(variables: Variables, body: Poly) -> tuple[Variables, Poly] | None:
    """Merge a tile and an offset that are used only as `tile * width + offset`."""
    indices = _indices_in(body)
    for tile, offset in itertools.permutations(variables, 2) if indices else ():
        width = offset.args[0]
        using = [index for index in indices if tile in index or offset in index]
        if using and all(i.get(tile) == i.get(offset, ZERO) * width for i in using):
            (whole,) = fresh([tile.args[0] * width], [*variables, *body.free])
            merged = substitute(body, {offset: whole.poly - tile.poly * width})
            if tile not in merged.free:
                return (*(v for v in variables if v not in (tile, offset)), whole), merged
    return None


# ---- Canonical names ----------------------------------------------------------------------------


@memoized
def _roles(poly: Poly) -> dict[Atom, int]:
    """For each free variable, a hash of how it is used that does not depend on any names."""
    roles: defaultdict[Atom, int] = defaultdict(int)
    for factors, coefficient in poly.terms.items():
        term = (abs(coefficient), skeleton_of(factors))
        for factor, exponent in factors:
            if factor.kind == "variable":
                roles[factor] += hash((term, exponent))
            for position, arg in enumerate(factor.args if factor.free else ()):
                for variable, role in _roles(arg).items():
                    roles[variable] += hash((term, factor.skeleton, exponent, position, role))
    return roles


def _namings(variables: Variables, body: Poly) -> Iterable[tuple[Variables, Poly]]:
    """The body under each naming of its bound variables that their roles leave open."""
    height = max(factor.height for factor in body.atoms) + 1
    roles = _roles(body)
    by_role = sorted(variables, key=lambda v: (v.skeleton, roles[v]))
    ties = [[*tie] for _, tie in itertools.groupby(by_role, lambda v: (v.skeleton, roles[v]))]
    if math.prod(math.factorial(len(tie)) for tie in ties) > _MAX_ORDERINGS:
        ties = [[variable] for variable in by_role]
    for choice in itertools.product(*map(itertools.permutations, ties)):
        ordered = [variable for tie in choice for variable in tie]
        names = tuple(atom("variable", *v.args, label=(height, i)) for i, v in enumerate(ordered))
        if not body.free.isdisjoint(names):
            raise GaveUp("a bound index would be captured")
        yield names, renamed(body, ordered, names)


def _closed(kind: str, variables: Variables, body: Poly) -> Poly:
    """The binder atom, in the least of its equivalent namings and directions of travel."""
    bodies = [body]
    strides = [item for index in _indices_in(body) for item in index.items()]
    backward = {variable for variable, stride in strides if stride.leading_sign < 0}
    for v in [v for v in variables if v in backward][:_MAX_REVERSED]:
        bodies += [substitute(other, {v: v.args[0] - 1 - v.poly}) for other in bodies]
    if not all(other.atoms for other in bodies):
        bodies = [body]
    candidates = []
    for names, named in (naming for other in bodies for naming in _namings(variables, other)):
        if not named:
            return ZERO
        # Renaming can turn a comparison around, which adds terms that have fewer comparisons.
        main = _most_compared(named) if kind == "sum" else named
        scale = content(main.terms.values())
        scale = scale * main.leading_sign if kind == "sum" else scale
        candidates.append((atom(kind, main * (1 / scale), bound=names), scale, named - main))
    binder, scale, rest = min(candidates, key=lambda c: (len(_strides(c[0])), c[0].key))
    if not rest:
        return binder.poly * scale
    again = fresh((v.args[0] for v in binder.bound), rest.free)
    return binder.poly * scale + summed(again, renamed(rest, binder.bound, again))


def _most_compared(poly: Poly) -> Poly:
    counts = {m: sum(factor.kind == "above" for factor, _ in m) for m in poly.terms}
    return Poly({m: c for m, c in poly.terms.items() if counts[m] == max(counts.values())})


# ---- Maxima -------------------------------------------------------------------------------------


def _inner_maximum(body: Poly, kinds: Sequence[str]) -> tuple[Atom, Poly, Poly] | None:
    """Write `body` as `scale * m + rest` for its one maximum m with a nonnegative scale."""
    found = []
    for factors, coefficient in body.terms.items():
        for factor, exponent in factors:
            others = tuple(item for item in factors if item[0] is not factor)
            linear = factor.kind in kinds and exponent == 1 and coefficient > 0
            if linear and sign_of_monomial(others) <= signs.NONNEGATIVE:
                scale = Poly({others: coefficient})
                found.append((factor, scale, body - Poly({factors: coefficient})))
    return found[0] if len(found) == 1 else None


def _nonnegative_powers(poly: Poly) -> list[tuple[Atom, Rational]]:
    common = common_powers(poly)
    return [item for item in common if sign_of_monomial((item,)) <= signs.NONNEGATIVE]


@memoized
def greatest(variables: Variables, body: Poly) -> Poly:
    """The maximum of `body` over the variables. Only shifts and scales >= 0 may leave it."""
    body = reduced(body)
    variables = tuple(v for v in variables if v in body.free)
    if not variables:
        return body
    varying = Poly(
        {m: c for m, c in body.terms.items() if any(a.free.intersection(variables) for a, _ in m)}
    )
    if varying != body:
        return body - varying + greatest(variables, varying)
    if scale := [i for i in _nonnegative_powers(body) if i[0].free.isdisjoint(variables)]:
        return greatest(variables, times_powers(body, inverse_of(scale))) * monomial(scale)
    if nested := _inner_maximum(body, ("max", "maximum")):
        inner, factor, rest = nested
        if inner.kind == "maximum":
            return maximum([greatest(variables, arg * factor + rest) for arg in inner.args])
        more, inner_body = opened(inner, [*variables, *body.free])
        return greatest(variables + more, inner_body * factor + rest)
    if (moved := _through_monotone(variables, body)) is not None:
        return moved
    if (merged := _coalesced(variables, body)) is not None:
        return greatest(*merged)
    return _closed("max", variables, body)


def _through_monotone(variables: Variables, body: Poly) -> Poly | None:
    """The maximum of `c * f(p)` is `c * f(max p)` for an increasing f, or `min p` if c < 0."""
    if len(body.terms) != 1:
        return None
    ((factors, scale),) = body.terms.items()
    factor, exponent = factors[0]
    direction = body.leading_sign

    def extreme(poly: Poly) -> Poly:
        return greatest(variables, poly * direction) * direction

    if all(other.kind == "exp" for other, _ in factors):
        return FUNCTIONS["exp"](extreme(total(a.args[0] * e for a, e in factors))) * scale
    if len(factors) == 1 and exponent == 1 and factor.kind in ("sigmoid", "tanh", "erf", "log"):
        return FUNCTIONS[factor.kind](extreme(factor.args[0])) * scale
    nonnegative = sign_of_monomial(((factor, 1),)) <= signs.NONNEGATIVE
    increasing = exponent > 0 and (nonnegative or not isinstance(exponent, int))
    if len(factors) == 1 and exponent != 1 and increasing:
        return power(extreme(value_of(factor)), exponent) * scale
    parts = _independent(variables, factors)
    if scale > 0 and len(parts) > 1 and all(sign_of(p) <= signs.NONNEGATIVE for _, p in parts):
        return product(greatest(*part) for part in parts) * scale
    return None


def maximum(polys: Sequence[Poly]) -> Poly:
    """The largest of several values."""
    pieces: set[Poly] = set()
    for poly in map(reduced, polys):
        if nested := _inner_maximum(poly, ("maximum",)):
            inner, factor, rest = nested
            pieces.update(arg * factor + rest for arg in inner.args)
        else:
            pieces.add(poly)
    ordered = sorted(pieces, key=lambda piece: (piece.skeleton, piece.key))
    if (
        len(ordered) == 1
        or workspace().effort == Effort.FACTORED
        or all(p.is_constant for p in ordered)
    ):
        return functools.reduce(
            lambda a, b: reduced(cases.select(cases.above(a - b), a, b)), ordered
        )
    first = ordered[0].terms
    shift = Poly({m: c for m, c in first.items() if all(p.terms.get(m) == c for p in ordered)})
    if shift:
        return shift + maximum([piece - shift for piece in ordered])
    if scale := _nonnegative_powers(Poly({m: 1 for piece in ordered for m in piece.terms})):
        return maximum([times_powers(p, inverse_of(scale)) for p in ordered]) * monomial(scale)
    size = content(c for piece in ordered for c in piece.terms.values())
    if size != 1:
        return maximum([piece * (1 / size) for piece in ordered]) * size
    return atom("maximum", *ordered).poly
