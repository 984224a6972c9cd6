"""Reductions of rows: each tile leaves a partial, and whoever reads the result merges them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from cutlass import Float32

from coda_algebra.lower.device.arguments import Buffer
from coda_algebra.lower.device.operands import RowPartials
from coda_algebra.lower.device.ptx import Register, choose, lesser, load, loop, store, variables
from coda_algebra.lower.device.values import (
    COMBINE,
    NEUTRAL,
    across_quad,
    exponential,
    inf,
    larger,
)

_HELD = 4  # parts of a row that a thread keeps in registers across a mainloop
_BATCH = 8  # loads in flight per thread when there are more


def _shift(top: Register) -> Register:
    """A maximum that can be subtracted: a tile of -inf must add 0, not NaN."""
    return larger(top, Float32(-3e38))


class Running:
    """One thread's running reduction of one row. `sumexp` keeps a maximum beside its sum."""

    def __init__(self, how: str) -> None:
        self.how = how
        self.state = variables(Float32(NEUTRAL.get(how, 0.0)), Float32(-inf))

    @property
    def neutral(self) -> float:
        return NEUTRAL.get(self.how, -inf)

    def add(
        self, values: Sequence[Register], only: Register = True, weights: Sequence[Register] = ()
    ) -> None:
        """Take in values. For `sumexp`, each may stand for a sum `weight * exp(value)`."""
        if self.how == "sumexp":
            top = functools.reduce(larger, values, self.state[1])
            shift = _shift(top)
            terms = [exponential(x - shift) for x in values]
            terms = [w * x for w, x in zip(weights, terms, strict=True)] if weights else terms
            total = sum(terms, self.state[0] * exponential(self.state[1] - shift))
            self.state[1] = choose(only, top, self.state[1])
        else:
            total = functools.reduce(COMBINE[self.how], values, self.state[0])
        self.state[0] = choose(only, total, self.state[0])

    def result(self) -> tuple[Register, Register]:
        """The reduction over the row's four threads, and for `sumexp` its maximum."""
        if self.how != "sumexp":
            return across_quad(self.how, self.state[0]), None
        top = across_quad("max", self.state[1])
        return across_quad("sum", self.state[0] * exponential(self.state[1] - _shift(top))), top

    def leave(
        self, operand: RowPartials, buffer: Buffer, part: Register, row: Register, only: Register
    ) -> None:
        """Store the result as one part of the row's partials."""
        total, top = self.result()
        for i, value in enumerate([total] if top is None else [top, total]):
            address = buffer.address("f32", operand.first + part + i * operand.count, row)
            store("global", address, "f32", [value], only)


def start_merge(
    operand: RowPartials, buffer: Buffer, row: Register, quad: Register
) -> Callable[[], Register]:
    """Start reading one row's partials. Calling the result waits for them, and merges them."""
    running, count = Running(operand.how), operand.count

    def fetch(first: Register, each: int) -> Callable[[], None]:
        parts = [first + 4 * i + quad for i in range(each)]

        def read(offset: int) -> list[Register]:
            rows = [lesser(part, count - 1) + offset for part in parts]
            return [load("global", buffer.address("f32", r, row), "f32")[0] for r in rows]

        values, weights = read(0), read(count) if operand.how == "sumexp" else []
        return lambda: running.add(
            [choose(p < count, x, running.neutral) for p, x in zip(parts, values, strict=True)],
            weights=weights,
        )

    if count > 4 * _HELD:
        for first in loop(0, count, 4 * _BATCH):
            fetch(first, _BATCH)()
        return lambda: running.result()[0]
    pending = fetch(0, -(-count // 4))

    def finish() -> Register:
        pending()
        return running.result()[0]

    return finish
