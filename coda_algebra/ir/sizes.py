"""Axis sizes: plain integers, or sympy expressions over positive integer symbols."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import sympy

type Size = int | sympy.Expr
type Shape = tuple[Size, ...]
type Sizes = Mapping[Any, int]
"""Values of size symbols, keyed by the symbol or by its name."""


class ShapeError(ValueError):
    """Operands whose shapes do not fit an operation."""


class UndecidedSize(Exception):
    """A question whose answer depends on the sizes: is `size >= 0`, or what is `size % modulus`?"""

    def __init__(self, size: Size, modulus: Size | None = None) -> None:
        question = f"whether {size} >= 0" if modulus is None else f"({size}) % {modulus}"
        super().__init__(f"the result depends on {question}")
        self.size, self.modulus = size, modulus


def symbol(name: str) -> sympy.Symbol:
    """Return the size symbol called `name`. It stands for any integer >= 1."""
    return sympy.Symbol(name, integer=True, positive=True)


def as_size(value: Any) -> Size:
    """Return the canonical form of a size, so that `==` compares sizes. A string is a symbol."""
    if type(value) is int:
        return value
    return symbol(value) if isinstance(value, str) else _expanded(value)


@functools.lru_cache(maxsize=8192)
def _expanded(value: Any) -> Size:
    expanded = sympy.expand(value)
    return int(expanded) if expanded.is_Integer else expanded


def as_shape(sizes: Iterable[Any]) -> Shape:
    """Return a shape whose sizes are canonical."""
    return tuple(map(as_size, sizes))


def product(sizes: Iterable[Size]) -> Size:
    """Return the number of elements of a shape."""
    return as_size(math.prod(sizes))


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """Return `size / divisor` if it is an integer whatever the symbols are, else None."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    return _exact_quotient(size, divisor)


@functools.lru_cache(maxsize=8192)
def _exact_quotient(size: Size, divisor: Size) -> Size | None:
    quotient = sympy.expand(size / divisor)
    if not quotient.is_integer and isinstance(divisor, sympy.Add):
        quotient = sympy.cancel(size / divisor)
    return as_size(quotient) if quotient.is_integer else None


def floor_quotient(size: Size, divisor: Size) -> Size:
    """Return `size // divisor`."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    if not isinstance(divisor, int):
        quotient, rest = map(as_size, sympy.div(size, divisor))
        for carry in (0, -1):
            remainder = rest - carry * divisor
            in_range = always_at_most(0, remainder) and always_at_most(remainder + 1, divisor)
            if in_range and sympy.sympify(quotient).is_integer:
                return as_size(quotient + carry)
        return as_size(sympy.floor(size / divisor))
    constant, rest = sympy.sympify(size).as_coeff_Add()
    whole = exact_quotient(as_size(rest), divisor)
    if whole is None:
        return as_size(sympy.floor(size / divisor))
    return as_size(whole + int(constant) // divisor)


def always_at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` for all values of the symbols. False when that is not evident."""
    gap = as_size(large - small)
    return gap >= 0 if isinstance(gap, int) else _never_negative(gap)


@functools.lru_cache(maxsize=8192)
def _never_negative(size: sympy.Expr) -> bool:
    from_zero = {s: sympy.Dummy(integer=True, nonnegative=True) + 1 for s in size.free_symbols}
    return bool(sympy.expand(size.xreplace(from_zero)).is_nonnegative)


def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large`. Raises UndecidedSize unless the answer is the same at all sizes."""
    if always_at_most(small, large):
        return True
    if always_at_most(large + 1, small):
        return False
    raise UndecidedSize(as_size(large - small))


def whole_quotient(size: Size, divisor: Size) -> Size:
    """Return `size // divisor` as a polynomial in the symbols, or raise UndecidedSize."""
    quotient = floor_quotient(size, divisor)
    if not isinstance(quotient, int) and quotient.has(sympy.floor):
        raise UndecidedSize(size, divisor)
    return quotient


def replaced(value: Any, sizes: Mapping[Any, Size]) -> Any:
    """Replace symbols in a size. Anything that is not a sympy expression stays as it is."""
    return as_size(value.xreplace(sizes)) if isinstance(value, sympy.Expr) else value


def symbols_in(values: Iterable[Any]) -> list[sympy.Symbol]:
    """The size symbols that occur in any of the values, sorted by name."""
    return sorted({s for value in values for s in getattr(value, "free_symbols", ())}, key=str)


def bind(expression: sympy.Expr, sizes: Sizes) -> sympy.Expr:
    """Return `expression` with every symbol replaced by its value in `sizes`."""
    values = {s: sympy.Integer(_lookup(s, sizes)) for s in expression.free_symbols}
    return expression.xreplace(values)


def size_value(size: Size, sizes: Sizes) -> int:
    """Return the integer that `size` stands for."""
    if isinstance(size, int):
        return size
    return _lookup(size, sizes) if size.is_Symbol else int(bind(size, sizes))


def _lookup(name: sympy.Symbol, sizes: Sizes) -> int:
    value = sizes.get(name, sizes.get(name.name))
    if value is None:
        raise ShapeError(f"no value is given for the size {name}")
    return value


def format_shape(shape: Shape) -> str:
    """Return a shape as text, such as `[M, 2*H]`."""
    return f"[{', '.join(map(str, shape))}]"
