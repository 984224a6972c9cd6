"""Index arithmetic at symbolic sizes.

An index is a polynomial in variables. When a question about it has no single answer, such as which
side of a `cat` it falls on, `Split` asks the owner of a variable to cut or tile its range.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import sympy

from coda_algebra.ir.sizes import Size, UndecidedSize, as_size, symbol
from coda_algebra.proofs.algebra.binders import Variables, fresh, substitute
from coda_algebra.proofs.algebra.functions import quotient
from coda_algebra.proofs.algebra.ranges import always_positive, bounds, by_unknowns, never_negative
from coda_algebra.proofs.algebra.terms import ONE, ZERO, Atom, Poly, inverse_of, monomial, total
from coda_algebra.proofs.algebra.workspace import memoized

_MAX_RESIDUES = 4
"""Up to this divisor, a size whose remainder matters is split into a case per remainder."""


class Split(Exception):
    """Asks for a variable's range to be cut at `point`, or with `tiles`, into that many tiles of
    width `point`."""

    def __init__(self, variable: Atom, point: Poly, tiles: Poly | None = None) -> None:
        self.variable, self.point, self.tiles = variable, point, tiles


class Region(NamedTuple):
    """A box of indices: `position` as the `variables` run over their ranges."""

    position: tuple[Poly, ...]
    variables: Variables

    @staticmethod
    def whole(extents: Iterable[Poly], taken: Iterable[Atom]) -> Region:
        listed = list(extents)
        variables = fresh((extent for extent in listed if extent != ONE), taken)
        unused = iter(variables)
        return Region(tuple(ZERO if n == ONE else next(unused).poly for n in listed), variables)

    def split(self, request: Split, taken: Iterable[Atom]) -> Iterator[Region]:
        """Regions that together cover this one exactly once."""
        old, point = request.variable, request.point
        others = tuple(v for v in self.variables if v is not old)
        if request.tiles is not None:
            parts = [(ZERO, request.tiles, point)]
        else:
            parts = [(ZERO, ONE, point), (point, ONE, old.args[0] - point)]
        for start, tiles, width in parts:
            (tile, offset), new = Region.whole([tiles, width], [*taken, *others])
            value = {old: start + tile * width + offset}
            yield Region(tuple(substitute(i, value) for i in self.position), others + new)


def to_size(poly: Poly) -> Size:
    """A polynomial in the sizes as a sympy expression."""
    terms = (
        sympy.Mul(c, *(symbol(str(a.label)) ** e for a, e in m)) for m, c in poly.terms.items()
    )
    return as_size(sympy.Add(*terms))


@memoized
def _divided(size: Poly, divisor: Poly) -> tuple[Poly, Poly]:
    """Polynomial division in the sizes, with whole coefficients in the quotient."""
    lead, scale = divisor.lead, divisor.terms[divisor.lead]
    result = ZERO
    while True:
        for factors, coefficient in size.terms.items():
            times = coefficient // scale if not factors else int(Fraction(coefficient, 1) / scale)
            if times and all(dict(factors).get(a, 0) >= e for a, e in lead):
                step = monomial([*factors, *inverse_of(lead)]) * times
                result, size = result + step, size - step * divisor
                break
        else:
            return result, size


def _floor(size: Poly, divisor: Poly) -> Poly | None:
    """`size // divisor`, if one polynomial gives it at all sizes."""
    whole, rest = _divided(size, divisor)
    for carry in (0, -1):
        remainder = rest - divisor * carry
        if never_negative(remainder) and always_positive(divisor - remainder):
            return whole + carry
    return None


def _length(stride: Poly) -> Poly:
    return stride if never_negative(stride) else -stride


def _digits(index: Poly) -> list[tuple[Atom, Poly]] | None:
    """The variables of an affine index with their strides, the longest stride first."""
    terms = [item for item in by_unknowns(index).items() if item[0]]
    if any(len(m) > 1 or m[0][0].kind != "variable" or m[0][1] != 1 for m, _ in terms):
        return None

    def longer(a: tuple[Atom, Poly], b: tuple[Atom, Poly]) -> int:
        gap = _length(a[1]) - _length(b[1])
        return never_negative(-gap) - never_negative(gap)

    return sorted(((m[0][0], stride) for m, stride in terms), key=functools.cmp_to_key(longer))


def _variable_part(digits: list[tuple[Atom, Poly]]) -> Poly:
    return total(variable.poly * stride for variable, stride in digits)


def is_negative(index: Poly) -> bool | None:
    """Whether `index < 0` throughout. Raises Split if that would settle it, else gives None.

    Raises UndecidedSize if the place to cut lies inside a range at some sizes only.
    """
    limits, digits = bounds(index), _digits(index)
    if limits is None:
        return None
    if never_negative(limits[0]):
        return False
    if always_positive(-limits[1]):
        return True
    if digits is None:
        return None
    if not digits:
        raise UndecidedSize(to_size(index))
    variable, stride = digits[0]
    if not never_negative(stride):
        return None if (mirrored := is_negative(-index - 1)) is None else not mirrored
    low, high = bounds(index - variable.poly * stride) or (ZERO, stride)
    if not always_positive(stride - (high - low)):
        return None
    doubts = []
    for edge in (high, low):
        # The least value of the variable at which this edge of the rest is no longer negative.
        point = _floor(stride - 1 - edge, stride)
        if point is not None:
            margins = [point - 1, variable.args[0] - point - 1]
            if all(map(never_negative, margins)):
                raise Split(variable, point)
            if not any(always_positive(-margin) for margin in margins):
                doubts += [margin for margin in margins if not never_negative(margin)]
    if doubts:
        raise UndecidedSize(to_size(doubts[0]))
    return None


def divide(index: Poly, divisor: Poly) -> tuple[Poly, Poly]:
    """`divmod(index, divisor)`. Raises Split where that makes both results affine."""
    if divisor == ONE:
        return index, ZERO
    whole = ZERO
    for unknowns, stride in by_unknowns(index).items():
        times, rest = _divided(stride, divisor)
        if not unknowns or not rest:
            whole += times * Poly({unknowns: 1})
    remainder = index - whole * divisor
    digits = _digits(remainder)
    limits = bounds(remainder)
    if limits and never_negative(limits[0]) and always_positive(divisor - limits[1]):
        return whole, remainder
    for variable, stride in digits or ():
        width, rest = _divided(divisor, _length(stride))
        tiles = None if rest else _floor(variable.args[0], width)
        if tiles is not None and never_negative(tiles - 1) and variable.args[0] != width:
            covered = tiles * width
            if covered == variable.args[0]:
                raise Split(variable, width, tiles)
            if never_negative(variable.args[0] - covered - 1):
                raise Split(variable, covered)
    if digits is not None and divisor.is_constant and divisor.offset <= _MAX_RESIDUES:
        start = remainder - _variable_part(digits)
        for size in (start, *(variable.args[0] for variable, stride in digits if stride == ONE)):
            if _floor(size, divisor) is None:
                raise UndecidedSize(to_size(size), int(divisor.offset))
    if digits is not None:
        for carry in (-1, 0, 1):
            shifted = remainder - divisor * carry
            if is_negative(shifted) is False and is_negative(shifted - divisor):
                return whole + carry, shifted
    whole += quotient(remainder, divisor)
    return whole, index - whole * divisor


def align(index: Poly, pattern: Poly) -> None:
    """Split the variables of `index` until it lies wholly on or off the elements of `pattern`.

    This lets a sum over a whole axis meet sums over its halves, pairs or remainder.
    """
    digits = _digits(pattern)
    if digits is None or not all(never_negative(stride) for _, stride in digits):
        return
    reach = [(variable.args[0] - 1) * stride for variable, stride in digits]
    start = pattern - _variable_part(digits)
    for level, (variable, stride) in enumerate(digits):
        tile = _floor(start, stride)
        inset = ZERO if tile is None else start - tile * stride
        if not always_positive(stride - inset - total(reach[level + 1 :])):
            inset = ZERO  # the pattern's tiles straddle multiples of the stride
        index, start = index - (start - inset), inset
        if is_negative(index) is not False or not is_negative(index - variable.args[0] * stride):
            return
        index = divide(index, stride)[1]
    if is_negative(index - start) is False:
        is_negative(index - start - 1)  # asked only for the Split that it may raise
