"""The vocabulary of generated functions: a thread's share of a chunk, and arithmetic on it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from coda_algebra.lower.device.ptx import Register, asm, choose, exchange, pack, unpack

inf = math.inf
_LOG2_E = math.log2(math.e)
_ERFC = (
    -4.5360876e-05, 4.45523821e-04, -1.48948662e-03, -7.74567089e-04,
    2.82536351e-02, -0.148481598, -0.918416396, -1.62790859,
)  # fmt: skip
"""log2(erfc(x)) / x from its highest power down, fitted so that erfc errs by 2e-8 for x >= 0."""


def _registers_for(columns: int, group: int) -> int:
    """Four threads share a group of 8 or more columns; one thread holds all of a smaller one."""
    return columns // 4 if group >= 8 else columns


class Value:
    """One thread's registers, row by row. One row, or one register in a row, broadcasts."""

    def __init__(self, rows: Sequence[Sequence[Register]]) -> None:
        self.rows = [list(row) for row in rows]

    def __add__(self, other: Any) -> Value:
        return each(operator.add, self, other)

    def __sub__(self, other: Any) -> Value:
        return each(operator.sub, self, other)

    def __mul__(self, other: Any) -> Value:
        return each(operator.mul, self, other)

    def __truediv__(self, other: Any) -> Value:
        return self * power(other, -1)

    def __rsub__(self, other: Any) -> Value:
        return each(operator.sub, other, self)

    def __rtruediv__(self, other: Any) -> Value:
        return power(self, -1) * other

    def __neg__(self) -> Value:
        return each(operator.neg, self)

    def __pow__(self, exponent: float) -> Value:
        return power(self, exponent)

    __radd__ = __add__
    __rmul__ = __mul__

    def groups(self, size: int) -> list[list[list[Register]]]:
        """Each row's registers, in lists of `size`."""
        return [[row[i : i + size] for i in range(0, len(row), size)] for row in self.rows]

    def row(self, index: int) -> list[Register]:
        """The registers of the thread's upper (0) or lower (1) row."""
        return self.rows[index % len(self.rows)]


def _value(x: Any) -> Value:
    if isinstance(x, Value):
        return x
    return Value([[{bool: Boolean, int: Int64, float: Float32}[type(x)](x)]])


def each(function: Callable[..., Register], *operands: Any) -> Value:
    """Apply a function of registers to values and Python numbers."""
    values = [_value(x) for x in operands]
    rows = []
    for r in range(max(len(x.rows) for x in values)):
        lines = [x.row(r) for x in values]
        count = max(map(len, lines))
        rows.append([function(*(line[i % len(line)] for line in lines)) for i in range(count)])
    return Value(rows)


def _lifted(function: Callable[..., Register]) -> Callable[..., Value]:
    return functools.partial(each, function)


def _special(instruction: str, x: Register) -> Register:
    """One instruction of the special function unit. Its relative error is about 2e-7."""
    return asm(f"{instruction}.approx.ftz.f32 $0, $1;", [Float32], Float32(x), pure=True)[0]


def exponential(x: Register) -> Register:
    return _special("ex2", x * _LOG2_E)


def _select(condition: Register, a: Register, b: Register) -> Register:
    kind = type(a) if type(a) is type(b) else Int64
    return choose(condition, kind(a), kind(b))


def larger(a: Register, b: Register) -> Register:
    """The maximum, which is NaN if either operand is."""
    return cute.arch.fmax(a, b, nan=True) if isinstance(a, Float32) else _select(a > b, a, b)


def _smaller(a: Register, b: Register) -> Register:
    return cute.arch.fmin(a, b, nan=True) if isinstance(a, Float32) else _select(a < b, a, b)


def _same(a: Register, b: Register) -> Register:
    """A column's number meets a 64-bit label in one instruction: the rest is done once a row."""
    if isinstance(a, Int32) and isinstance(b, Int64):
        return (a == Int32(b)) & (Int64(Int32(b)) == b)
    return a == b


def _coarse_tanh(x: Register) -> Register:
    """Its absolute error is about 3e-7. The tanh instruction is good to 11 bits only."""
    return 1.0 - 2.0 * _special("rcp", _special("ex2", x * (2 * _LOG2_E)) + 1.0)


def _tanh(x: Register) -> Register:
    square = x * x  # near 0, a series keeps the relative error small too
    return choose(square < 0.003, x * (1.0 - square * (1 / 3)), _coarse_tanh(x))


def _coarse_erf(x: Register) -> Register:
    """Its absolute error is about 3e-7."""
    size = asm("abs.f32 $0, $1;", [Float32], Float32(x), pure=True)[0]
    exponent = functools.reduce(lambda total, factor: total * size + factor, _ERFC) * size
    positive = 1.0 - _special("ex2", exponent)
    return asm("copysign.f32 $0, $1, $2;", [Float32], Float32(x), positive, pure=True)[0]


def _power(exponent: float, x: Register) -> Register:
    if exponent == 0:
        return type(x)(1)
    if exponent == int(exponent):
        base, times = x if exponent > 0 else _special("rcp", x), abs(int(exponent))
    elif 2 * exponent == int(2 * exponent):
        base, times = _special("sqrt" if exponent > 0 else "rsqrt", x), abs(int(2 * exponent))
    else:
        return _special("ex2", _special("lg2", x) * exponent)
    result = base
    for bit in bin(times)[3:]:
        result = result * result * base if bit == "1" else result * result
    return result


def power(x: Any, exponent: float) -> Value:
    return each(functools.partial(_power, exponent), x)


sqrt = _lifted(functools.partial(_power, 0.5))
rsqrt = _lifted(functools.partial(_power, -0.5))
exp = _lifted(exponential)
log = _lifted(lambda x: _special("lg2", x) * math.log(2))
tanh, coarse_tanh, coarse_erf = _lifted(_tanh), _lifted(_coarse_tanh), _lifted(_coarse_erf)
sigmoid = _lifted(lambda x: _special("rcp", _special("ex2", x * -_LOG2_E) + 1.0))
erf, sin, cos = (_lifted(getattr(cute.math, name)) for name in ("erf", "sin", "cos"))
absolute = _lifted(lambda x: larger(x, -x))
maximum, minimum, where = _lifted(larger), _lifted(_smaller), _lifted(_select)
less, at_most, equal = _lifted(operator.lt), _lifted(operator.le), _lifted(_same)
both, either = _lifted(operator.and_), _lifted(operator.or_)
negation = _lifted(lambda x: x ^ Boolean(True))
differs = _lifted(lambda a, b: (a == b) ^ Boolean(True))
real = _lifted(lambda x: choose(x, Float32(1), 0) if isinstance(x, Boolean) else Float32(x))
integer = _lifted(lambda x: choose(x, Int64(1), 0) if isinstance(x, Boolean) else Int64(x))

COMBINE: dict[str, Callable[[Register, Register], Register]] = {"sum": operator.add, "max": larger}
NEUTRAL = {"sum": 0.0, "max": -inf}


def across_quad(how: str, x: Register) -> Register:
    """Reduce over the four threads that share a row."""
    for lanes in (1, 2):
        x = COMBINE[how](x, exchange(x, lanes))
    return x


def rounded(x: Any, dtype: str) -> Value:
    """The value as it is once stored in `dtype`."""
    return Value([unpack(pack(row, dtype), dtype)[: len(row)] for row in _value(x).rows])


def widen(x: Any, columns: int) -> Value:
    """Repeat a value per row across a chunk of `columns` columns."""
    return Value([row * (columns // 4) for row in _value(x).rows])


def put(column: Value, value: Any) -> Value:
    """What a `Cell` takes: for each row, a column and the value for it."""
    return Value([[*column.row(r), *_value(value).row(r)] for r in range(2)])


def pick(x: Value, start: int, stop: int, *, of: int) -> Value:
    """Columns `start:stop` of every group of `of` columns."""
    first, last, size = (_registers_for(n, of) for n in (start, stop, of))
    return Value([[r for group in row for r in group[first:last]] for row in x.groups(size)])


def take(x: Value, start: int, stop: int, *, of: int) -> Value:
    """Like `pick`, from any column on, and around a group's ends. Threads hold adjacent pairs."""
    lane = cute.arch.lane_idx()

    def register(group: Sequence[Register], column: int) -> Register:
        """`column` is the one that the first thread of a quad wants."""
        block, inside = divmod(column, 8)
        lanes, side = divmod(inside, 2)
        own, following = (group[(2 * i + side) % len(group)] for i in (block, block + 1))
        if not lanes:
            return own
        offered = choose((lane & 3) < lanes, following, own)
        return cute.arch.shuffle_sync(offered, (lane & 28) | ((lane + lanes) & 3))

    columns = [first + side for first in range(start, stop, 8) for side in (0, 1)]
    rows = x.groups(_registers_for(of, of))
    return Value([[register(group, c) for group in row for c in columns] for row in rows])


def join(*parts: Value, widths: Sequence[int]) -> Value:
    """Form groups of columns, each with `widths[i]` columns from `parts[i]`."""
    sizes = [_registers_for(width, sum(widths)) for width in widths]
    grouped = [part.groups(size) for part, size in zip(parts, sizes, strict=True)]
    rows = []
    for r in range(max(len(part.rows) for part in parts)):
        groups = zip(*(part[r % len(part)] for part in grouped), strict=True)
        rows.append([register for group in groups for piece in group for register in piece])
    return Value(rows)


def fold(how: str, x: Value, *, of: int) -> Value:
    """The `sum` or `max` of every group of `of` columns."""
    grouped = x.groups(_registers_for(of, of))
    own = Value([[functools.reduce(COMBINE[how], group) for group in row] for row in grouped])
    return each(functools.partial(across_quad, how), own) if of >= 8 else own


def spread(x: Value, *, over: int) -> Value:
    """Repeat a value per group over the group's `over` columns."""
    return Value([[r for r in row for _ in range(_registers_for(over, over))] for row in x.rows])
