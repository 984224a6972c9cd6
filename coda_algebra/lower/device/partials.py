"""Reductions of rows: each tile leaves a partial, and whoever reads the result merges them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from cutlass import Float32, Int64

from coda_algebra.lower.device.arguments import Buffer
from coda_algebra.lower.device.operands import LOWEST, STRIP, RowPartials
from coda_algebra.lower.device.ptx import Register, choose, lesser, load, loop, store, variables
from coda_algebra.lower.device.staging import Warp
from coda_algebra.lower.device.values import (
    COMBINE,
    NEUTRAL,
    across_quad,
    exponential,
    inf,
    larger,
)

_HELD = 4  # parts of a row that a thread keeps in registers across a mainloop
_IN_FLIGHT = 64  # parts that a thread loads at once when there are more


def _shift(top: Register) -> Register:
    """A maximum that can be subtracted: a tile of -inf must add 0, not NaN."""
    return larger(top, Float32(LOWEST))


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
            store(buffer.space, address, "f32", [value], only)


class Merge:
    """Reads one row's partials. Loads start at `fetch`, and `result` waits for the last ones."""

    def __init__(self, operand: RowPartials, buffer: Buffer, row: Register, quad: Register) -> None:
        self.operand, self.buffer, self.row, self.quad = operand, buffer, row, quad
        self.running = Running(operand.how)
        self.fetched: list[Any] = []

    def fetch(self, first: Register, each: int) -> None:
        count, parts = self.operand.count, [first + 4 * i + self.quad for i in range(each)]

        def read(offset: int) -> list[Register]:
            rows = [lesser(part, count - 1) + offset for part in parts]
            addresses = [self.buffer.address("f32", r, self.row) for r in rows]
            return [load(self.buffer.space, address, "f32")[0] for address in addresses]

        self.fetched = [parts, read(0), read(count) if self.operand.how == "sumexp" else []]

    def absorb(self) -> None:
        if self.fetched:
            (parts, values, weights), self.fetched = self.fetched, []
            pairs, neutral = zip(parts, values, strict=True), self.running.neutral
            kept = [choose(part < self.operand.count, x, neutral) for part, x in pairs]
            self.running.add(kept, weights=weights)

    def result(self) -> Register:
        self.absorb()
        return self.running.result()[0]


def start_merges(merges: Sequence[Merge]) -> None:
    """Latency is the cost here: few parts stay in flight, and many come in batches, all at once."""
    many = [merge for merge in merges if merge.operand.count > 4 * _HELD]
    if many:
        _in_batches(many, 0, 1)
    for merge in (merge for merge in merges if merge not in many):
        merge.fetch(0, -(-merge.operand.count // 4))


def _in_batches(merges: Sequence[Merge], warp: Register, warps: int) -> None:
    """Absorb one warp's share of the parts."""
    most = max(merge.operand.count for merge in merges)
    each = min(-(-most // (4 * warps)), max(4, _IN_FLIGHT // len(merges)))
    for first in loop(warp * 4 * each, most, warps * 4 * each):
        for merge in merges:
            merge.fetch(first, each)
        for merge in merges:
            merge.absorb()


Condensed = Mapping[RowPartials, tuple[RowPartials, Buffer]]
"""For partials in global memory, fewer in shared memory that merge to the same."""


def condense(
    operands: Sequence[RowPartials],
    warp: Warp,
    index: Register,
    warps: int,
    row: Register,
    smem: Any,
) -> Condensed:
    """Each of a block's warps merges a share of 16 rows' parts into one. A barrier must follow."""
    arguments, condensed = warp.arguments, {}
    rows = [row + warp.line + 8 * r for r in range(2)]
    inside = [lesser(x, arguments.rows - 1) for x in rows]
    merges = {
        x: [Merge(x, arguments.buffers[x.buffer], r, warp.quad) for r in inside] for x in operands
    }
    _in_batches([merge for pair in merges.values() for merge in pair], index, warps)
    for operand, pair in merges.items():
        start = Int64(smem.allocate_array(Float32, 2 * warps * STRIP).toint())
        scratch = Buffer(start - Int64(row) * 4, Int64(STRIP), 2 * warps, "shared")
        fewer = dataclasses.replace(operand, count=warps)
        for merge, own in zip(pair, rows, strict=True):
            merge.running.leave(fewer, scratch, index, own, warp.quad == 0)
        condensed[operand] = fewer, scratch
    return condensed
