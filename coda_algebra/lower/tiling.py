"""Chooses a kernel's tiling by a cost model. The choice does not depend on the token count."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from coda_algebra.lower.device.operands import (
    DEPTH,
    SHARED_BYTES,
    STRIP,
    ColumnTiling,
    GemmTiling,
    RowTiling,
    Staging,
    Tiling,
)
from coda_algebra.lower.flat import Refused, is_elementwise_flat, tall, width
from coda_algebra.lower.flattening import Block, storage
from coda_algebra.lower.segments import Body, Group

_TYPICAL_TOKENS = 8192
_PAIRS = 66  # of multiprocessors


class Choice(NamedTuple):
    """A tiling, each segment's chunk, and the longest row of a box in bytes."""

    tiling: Tiling
    chunks: Sequence[int]
    box_bytes: int


def choose(body: Body) -> Choice:
    if body.domain == "columns":
        return Choice(ColumnTiling(), [1] * len(body.groups), 0)
    if body.domain == "rows":
        return _for_rows(body)
    options = list(gemm_choices(body))
    if not options:
        raise Refused("no tile holds whole groups of its columns")
    return min(options, key=lambda choice: _cost(body, choice))


def beats_cublas(body: Body) -> bool:
    """Whether a GEMM without an epilogue is better off as a generated kernel."""
    tiling, (group,) = choose(body).tiling, body.groups
    assert isinstance(tiling, GemmTiling)
    across = -(-group.width // tiling.columns)
    return _busy(body, tiling, across) * group.width / (across * tiling.columns) > 0.92


def _traffic(group: Group) -> tuple[float, float]:
    """Bytes loaded and stored as tiles, for each column of the segment."""
    loads = [n for n in group.nodes if n.op == "load" and tall(n) and width(n) > 1]
    stores = [sink for sink in group.sinks if sink.target.how == "tile"]
    return (
        sum(width(n) * n.attrs[0].node.dtype.itemsize for n in loads) / group.width,
        sum(width(s.value) * s.target.node.dtype.itemsize for s in stores) / group.width,
    )


def _staging(body: Body, box_bytes: int, slots: int) -> Staging:
    loads, stores = (any(sizes) for sizes in zip(*map(_traffic, body.groups), strict=True))
    outgoing = stores * (max(1, min(4, slots // 2 - slots // 6)) if loads else min(4, slots))
    return Staging(STRIP * box_bytes, loads * min(8, slots - outgoing), outgoing)


def _for_rows(body: Body) -> Choice:
    chunks = [g.unit * max(1, 64 // g.unit) if g.width > 1 else 1 for g in body.groups]
    longest = max(-(-g.width // chunk) for g, chunk in zip(body.groups, chunks, strict=True))
    if any(group.level for group in body.groups):  # a row's reduction must stay in one block
        warps, blocks = min(longest, 8 if longest > 64 else 4), 1
    else:
        reduces = any(
            s.target.how in ("sum", "max", "sumexp") for g in body.groups for s in g.sinks
        )
        warps = min(longest, 4)
        blocks = -(-longest // (warps * (32 if reduces else 8)))
    return Choice(RowTiling(warps, blocks, _staging(body, 128, 6)), chunks, 128)


def chain(group: Group) -> list[Block]:
    """The left operands of a segment's products."""
    chains = {tuple(left for left, _ in node.attrs[0]) for node in group.products}
    if len(chains) > 1:
        raise Refused("its epilogue combines GEMMs that have different left operands")
    return list(chains.pop())


def _depth(group: Group) -> int:
    inner = [left.rows if left.transposed else left.columns for left in chain(group)]
    return sum(n if isinstance(n, int) else _TYPICAL_TOKENS for n in inner)


def gemm_choices(body: Body) -> Iterator[Choice]:
    """Every tiling that can run the kernel."""
    pairs = [pair for g in body.groups for node in g.products for pair in node.attrs[0]]
    forms = {(a.transposed, b.transposed, a.matrix.node.dtype) for a, b in pairs}
    if len(forms) > 1:
        raise Refused("its GEMMs differ in dtype or in which operands are transposed")
    _, depth_major, dtype = forms.pop()
    for columns in range(256, 15, -16):
        # Each block of a pair loads half of an accumulator's share of the right operand.
        grain = 16 if depth_major else 64
        if any(columns % (len(g.products) * grain) for g in body.groups):
            continue
        widths = [columns // len(g.products) for g in body.groups]
        if any(w % g.unit for w, g in zip(widths, body.groups, strict=True)):
            continue
        for pingpong in (False, True) if columns <= 192 else (False,):
            stage = (128 + columns) * DEPTH * 2
            most = min(7, (SHARED_BYTES - 33 * 1024) // stage)
            for stages, box_bytes in ((s, b) for s in (most, most - 1) for b in (128, 64)):
                slots = (SHARED_BYTES - 1024 - stages * stage) // (8 * STRIP * box_bytes)
                staging = _staging(body, box_bytes, slots)
                tiling = GemmTiling(storage(dtype), 128, columns, pingpong, stages, 8, staging)
                chunks = [
                    max(
                        c
                        for c in range(g.unit, max(g.unit, box_bytes // 2) + 1, g.unit)
                        if w % c == 0
                    )
                    for w, g in zip(widths, body.groups, strict=True)
                ]
                yield Choice(tiling, chunks, box_bytes)


def _busy(body: Body, tiling: GemmTiling, tiles_across: int) -> float:
    """The share of the GPU's waves that is filled, where the number of rows is known."""
    if not isinstance(body.rows, int):
        return 1.0
    pairs = -(-body.rows // (2 * tiling.rows)) * tiles_across
    return pairs / (_PAIRS * -(-pairs // _PAIRS))


def _cost(body: Body, choice: Choice) -> float:
    """Time per row, in units of one multiply-add at full speed."""
    tiling = choice.tiling
    assert isinstance(tiling, GemmTiling)
    total, tiles = 0.0, 0
    for group, chunk in zip(body.groups, choice.chunks, strict=True):
        share = tiling.columns // len(group.products)
        loaded, stored = _traffic(group)
        work = sum(width(n) for n in group.nodes if is_elementwise_flat(n)) / group.width
        slow = 1 + 0.04 * max(0, 192 / tiling.columns - 1) + 0.3 * max(0, 128 / tiling.columns - 1)
        mainloop = tiling.columns * _depth(group) * (slow + 0.03 * (tiling.stages < 4))
        epilogue = share * (60 + 30 * (loaded + stored) + 6 * work)
        if tiling.pingpong:
            registers = tiling.columns + chunk * (loaded / 4 + 0.5) + work
            mainloop *= 1 + 0.01 * max(0, registers - 226)
            time = max(mainloop, 2 * epilogue) + 0.1 * epilogue
        else:
            time = mainloop + epilogue
        tiles += -(-group.width // share)
        total += -(-group.width // share) * time * (1 + 0.002 * (choice.box_bytes > 64))
    return total / _busy(body, tiling, tiles)
