"""Chooses a kernel's tiling by a cost model. The choice does not depend on the token count."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

from coda_algebra.lower.chunking import ROWS
from coda_algebra.lower.device.operands import (
    BAND,
    DEPTH,
    IN_RUNS,
    MANY_PARTS,
    PAIRS,
    RUN,
    SHARED_BYTES,
    STRIP,
    ColumnTiling,
    GemmTiling,
    RowTiling,
    Staging,
    Tiling,
    bands,
)
from coda_algebra.lower.flat import Refused, is_elementwise_flat, is_tile, width
from coda_algebra.lower.flattening import Block, storage
from coda_algebra.lower.segments import Body, Group
from coda_algebra.lower.waves import IDLE_COST, waves

_TYPICAL_TOKENS = (4096, 8192, 16384)
_CUBLAS_RATE = 1.06  # at the shapes where our tiles leave a part of the GPU idle
_LAUNCH = 1e9  # multiply-adds, or 3 us: the gap between two GEMMs
_CUBLAS_CALL = 4e9  # on top of that: 3 us on the GPU, and a third of the 25 us on the host
_RATES = {16: 4, 64: 1.4, 128: 1.037, 160: 1.03, 192: 1.015, 256: 1}  # of a mainloop, by columns
_STAGGER = 6  # stages; a group alone takes more energy for each multiply
_HELD = 64  # registers for waiting boxes; a split total's low bits need some of them
_REGISTERS = 200  # for a chunk's operands; with more, a kernel spills and is several times slower
_MOST_TRAFFIC = 30  # bytes for each element of an accumulator; a row kernel moves more faster
_HEAD = 256  # columns at most
_BOX_BYTES = 64  # in a GEMM, where small slots leave shared memory to the mainloop
_LINE_BYTES = 128  # of L2, which adds to whole lines faster
_KEPT_BYTES = 8 << 20  # of a right operand stay in L2 while rows and results pass through


class Choice(NamedTuple):
    """A tiling, each segment's chunk, and the longest row of a box in bytes."""

    tiling: Tiling
    chunks: Sequence[int]
    box_bytes: int


def ranked(body: Body, in_order: bool = False) -> list[Choice]:
    """The tilings that can run the kernel, from the cheapest on.

    With `in_order`, every row of a product is summed from its first term to its last.
    """
    if body.domain == "columns":
        return [Choice(_for_columns(body), [1] * len(body.groups), 0)]
    for group in body.groups:
        _require_registers(group)
    if body.domain == "rows":
        return [_for_rows(body)]
    options = list(_gemm_choices(body, 0 if in_order else _STAGGER))
    if not options:
        raise Refused("no tile holds whole groups of its columns")
    return sorted(options, key=lambda choice: _cost(body, choice))


def generated_time(body: Body, choice: Choice) -> float:
    """A GEMM's time at typical token counts, in multiply-adds."""
    rows = statistics.fmean(bands(_rows(body, tokens)) * BAND for tokens in _token_counts(body))
    return rows * _cost(body, choice) + _LAUNCH


def cublas_time(body: Body) -> float:
    """The same without an epilogue. cuBLAS has more shapes of tile, and can split the depth."""
    (group,), rows = body.groups, statistics.fmean(_rows(body, x) for x in _token_counts(body))
    return rows * group.width * (_depth(body, group) + 120) * _CUBLAS_RATE + _LAUNCH + _CUBLAS_CALL


def _token_counts(body: Body) -> Sequence[int]:
    return [body.chunk] if body.chunk else _TYPICAL_TOKENS


def _rows(body: Body, tokens: int) -> int:
    return body.rows if isinstance(body.rows, int) else tokens


def _traffic(group: Group) -> tuple[float, float]:
    """Bytes loaded and stored as tiles, for each column of the segment."""
    loads = filter(is_tile, group.nodes)
    stores = [sink for sink in group.sinks if sink.target.how == "tile"]
    if any(sink.target.low for sink in stores):  # a split total's bfloat16 goes in and out
        return 2, 2
    return (
        sum(width(n) * n.attrs[0].node.dtype.itemsize for n in loads) / group.width,
        sum(width(s.value) * s.target.node.dtype.itemsize for s in stores) / group.width,
    )


def _require_registers(group: Group) -> None:
    """A register for 8 bytes of a row: of what it loads, and of whole heads in float32."""
    loaded, stored = _traffic(group)
    held = loaded + 4 * (len(group.products) + _normalises_heads(group))
    if group.unit > 128 and group.unit * held / 8 > _REGISTERS:
        raise Refused(f"its groups of {group.unit} columns do not fit in registers")
    if group.products and loaded + stored > _MOST_TRAFFIC * len(group.products):
        raise Refused("its epilogue moves too many tiles")


def _normalises_heads(group: Group) -> bool:
    """Whether a wide head's columns wait for a value that they all share."""
    return any(node.op == "spread" and node.attrs[0] >= 128 for node in group.nodes)


def _staging(body: Body, box_bytes: int, slots: int, pingpong: bool) -> Staging:
    loads, stores = (any(sizes) for sizes in zip(*map(_traffic, body.groups), strict=True))
    outgoing = stores * min(4, slots // 2 if loads else slots)
    split = any(sink.target.low for group in body.groups for sink in group.sinks)
    held = 0 if pingpong else _HELD - 16 * split  # moving a box stalls a mainloop that runs alone
    right = sum(2 * _depth(body, x) * x.width * len(x.products) for x in body.groups)
    evicts = loads and pingpong and right > _KEPT_BYTES
    return Staging(STRIP * box_bytes, loads * min(8, slots - outgoing), outgoing, held, evicts)


def _boxes(body: Body, chunks: Sequence[int], box_bytes: int) -> list[int]:
    """The most boxes that a chunk loads, and the most that it stores."""
    counts = [
        [x * chunk / box_bytes for x in _traffic(g)]
        for g, chunk in zip(body.groups, chunks, strict=True)
    ]
    return [math.ceil(max(column)) for column in zip(*counts, strict=True)]


def _most_parts(body: Body) -> int:
    return max((held.parts for held in body.stored.values() if held), default=0)


def _for_columns(body: Body) -> ColumnTiling:
    """As many columns in a block as still fill the GPU, since memory likes whole lines."""
    if body.rows != 1:  # sequences have few partials each
        return ColumnTiling(threads=128, columns=16)
    total = sum(group.width for group in body.groups)
    columns = next((n for n in (32, 16) if total >= n * 2 * IN_RUNS), 8)
    if any(1 < group.width <= _HEAD for group in body.groups):  # per head, so many partials
        return ColumnTiling(1024, max(columns, 16), narrow=_HEAD)
    return ColumnTiling(columns=columns)


def _rows_per_token(body: Body) -> int:
    """More than one where each head has a row."""
    return 1 if isinstance(body.rows, int) else int(body.rows.as_coeff_Mul()[0])


def _for_rows(body: Body) -> Choice:
    chunks = [g.unit * max(1, 64 // g.unit) if g.width > 1 else 1 for g in body.groups]
    longest = max(-(-g.width // chunk) for g, chunk in zip(body.groups, chunks, strict=True))
    if longest == 1 and _most_parts(body) > MANY_PARTS:
        warps, blocks = 16, 1  # they share the merging
    elif longest <= 8 and _rows_per_token(body) >= 4:  # a warp would wait for its only chunk
        warps, blocks = 1, 1
    elif any(group.level for group in body.groups):  # a row's reduction must stay in one block
        warps, blocks = min(longest, 8 if longest >= 32 else 4), 1
    else:
        reduces = any(
            s.target.how in ("sum", "max", "sumexp") for g in body.groups for s in g.sinks
        )
        warps = min(longest, 4)
        blocks = -(-longest // (warps * (32 if reduces else 8)))
    loads, stores = _boxes(body, chunks, 128)
    staging = Staging(STRIP * 128, loads and min(8, max(4, loads)), stores and 2)
    return Choice(RowTiling(warps, blocks, staging), chunks, 128)


def chain(group: Group) -> list[Block]:
    """The left operands of a segment's products."""
    chains = {tuple(left for left, _ in node.attrs[0]) for node in group.products}
    if len(chains) > 1:
        raise Refused("its epilogue combines GEMMs that have different left operands")
    return list(chains.pop())


def _depth(body: Body, group: Group, tokens: int = _TYPICAL_TOKENS[1]) -> int:
    inner = [left.rows if left.transposed else left.columns for left in chain(group)]
    return sum(n if isinstance(n, int) else body.chunk or tokens for n in inner)


def _gemm_choices(body: Body, stagger: int) -> Iterator[Choice]:
    pairs = [pair for g in body.groups for node in g.products for pair in node.attrs[0]]
    forms = {(a.transposed, b.transposed, a.matrix.node.dtype) for a, b in pairs}
    if len(forms) > 1:
        raise Refused("its GEMMs differ in dtype or in which operands are transposed")
    _, depth_major, dtype = forms.pop()
    box = _LINE_BYTES if any(map(_adds, body.groups)) else _BOX_BYTES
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
            most = min(7, (SHARED_BYTES - 25 * 1024) // stage)
            chunks = [
                max(c for c in range(g.unit, max(g.unit, 32) + 1, g.unit) if w % c == 0)
                for w, g in zip(widths, body.groups, strict=True)
            ]
            for stages in (most, most - 1):
                slots = (SHARED_BYTES - 1024 - stages * stage) // (8 * STRIP * box)
                tiling = GemmTiling(
                    storage(dtype), 128, columns, pingpong, stages, _slab(body, columns),
                    _staging(body, box, slots, pingpong), 0 if pingpong else stagger,
                )  # fmt: skip
                yield Choice(_with_relay(body, tiling), chunks, box)


def _slab(body: Body, columns: int) -> int:
    """The runs whose right operand L2 can keep. A loop's chunk keeps its left one there."""
    size = RUN * columns * max(_depth(body, group) for group in body.groups) * 2
    return RUN * (1 if body.chunk else min(4, max(1, _KEPT_BYTES // size)))


def _adds(group: Group) -> bool:
    """Whether TMA adds its result to a loop's total."""
    left = chain(group)[0]
    return left.rows == ROWS and left.transposed and not group.sinks[0].target.low


def _across(group: Group, tiling: GemmTiling) -> int:
    return -(-group.width * len(group.products) // tiling.columns) * group.stack


def _loads(body: Body, tiling: GemmTiling) -> list[tuple[int, int]]:
    """Pairs of tiles, and the least stages of one, at each typical token count."""
    across, found = sum(_across(group, tiling) for group in body.groups), []
    for tokens in _token_counts(body):
        depth = min(_depth(body, group, tokens) for group in body.groups)
        found.append((bands(_rows(body, tokens)) * across, -(-depth // DEPTH)))
    return found


def _with_relay(body: Body, tiling: GemmTiling) -> GemmTiling:
    """A relay makes a kernel longer, so it must be able to save time at some token count."""
    if not tiling.stagger:  # its groups take turns at tiles, or must sum in order
        return tiling
    relayed, (tiles, stages) = dataclasses.replace(tiling, relay=True), _loads(body, tiling)[-1]
    tiles = tiles if isinstance(body.rows, int) else PAIRS // 2 + 1
    saved = (waves(tiles, tiling, stages) - waves(tiles, relayed, stages)) * stages
    return relayed if saved > 2 * tiling.handover else tiling


def _busy(body: Body, tiling: GemmTiling) -> float:
    """The share of the GPU's waves that is filled."""
    return statistics.fmean(n / PAIRS / waves(n, tiling, x) for n, x in _loads(body, tiling))


def _cost(body: Body, choice: Choice) -> float:
    """Time per row, in multiply-adds. The constants are fitted on an H100.

    Under load the GPU runs at its power limit. So a narrow tile, which moves more bytes for each
    multiply, is slower than its cycles suggest, and idle time is partly paid back by the clock.
    The less work the stages hold, the more often the mainloop waits for a slow load.
    """
    tiling = choice.tiling
    assert isinstance(tiling, GemmTiling)
    rate = float(numpy.interp(tiling.columns, list(_RATES), list(_RATES.values())))
    rate += 0.02 * (tiling.stages == 3) + 0.02 * max(0, 1000 / tiling.stages / tiling.columns - 1)
    loads, stores = _boxes(body, choice.chunks, choice.box_bytes)
    cramped = stores > tiling.staging.stores or loads > tiling.staging.loads
    total = 0.0
    for group, chunk in zip(body.groups, choice.chunks, strict=True):
        mainloop = rate * _depth(body, group)
        epilogue = _epilogue(group, tiling) * (1.03 if cramped else 1) * max(1, 32 / chunk)
        if tiling.pingpong:
            held = min(112, chunk * (_traffic(group)[0] + 1) / 4 + _work(group))
            mainloop *= 1 + 0.01 * max(0, tiling.columns + held - 232)  # registers spill
            time = max(mainloop, 2 * epilogue) + 0.45 * epilogue
        else:
            spills = tiling.columns / 2 + chunk * sum(_traffic(group)) / 8 > 240
            time = mainloop + 0.9 * (50 + epilogue) + 800 * spills
        total += _across(group, tiling) * tiling.columns * time
    return total / _busy(body, tiling) ** IDLE_COST


def _work(group: Group) -> float:
    """Operations for each column of the segment."""
    return sum(width(n) for n in group.nodes if is_elementwise_flat(n)) / group.width


def _epilogue(group: Group, tiling: GemmTiling) -> float:
    """The time for one element of an accumulator, as so many multiply-adds."""
    loaded, stored = _traffic(group)
    crowding = max(1, tiling.columns / 128) if tiling.pingpong else 1
    maxima = sum(sink.target.how == "sumexp" for sink in group.sinks)
    loaded -= min(loaded, 4) / 2 * bool(tiling.staging.held)  # these come during the mainloop
    traffic = 45 * loaded + 40 * stored * crowding + 25 * stored * _adds(group)
    waiting = 260 * maxima + 300 * _normalises_heads(group)
    return (traffic + 8 * _work(group) + waiting) / len(group.products)
