"""Where each op of a graph is drawn: in rows from top to bottom, near its neighbours."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from coda_algebra.report.picture.ops import Op

_ROW, _GAP, _LETTER, _PADDING = 23, 8, 6.3, 12  # in pixels
_LONGEST = 14  # letters of a label
_SWEEPS = 12  # down and up in turn, each moving every box towards its neighbours


class Box(NamedTuple):
    op: Op
    text: str
    x: int  # of its centre
    y: int
    width: int


class Drawing(NamedTuple):
    boxes: list[Box]
    width: int
    height: int


def laid_out(ops: Sequence[Op]) -> Drawing:
    """`ops` come after their operands."""
    texts = [x.label if len(x.label) <= _LONGEST else x.label[: _LONGEST - 1] + "…" for x in ops]
    widths = [round(_LETTER * len(text)) + _PADDING for text in texts]
    users: list[list[int]] = [[] for _ in ops]
    for i, op in enumerate(ops):
        for operand in op.operands:
            users[operand].append(i)
    levels, xs = _levels(ops, users), [0.0] * len(ops)
    rows = defaultdict(list)
    for i, level in enumerate(levels):
        rows[level].append(i)
    for sweep in range(_SWEEPS):
        for level in sorted(rows, reverse=bool(sweep % 2)):
            near = {i: [xs[j] for j in (*ops[i].operands, *users[i])] for i in rows[level]}
            wishes = {i: statistics.fmean(near[i] or [0]) for i in near}
            for i, x in _spread(wishes, widths).items():
                xs[i] = x
    left = min((x - width / 2 for x, width in zip(xs, widths, strict=True)), default=0) - _GAP
    boxes = [
        Box(op, texts[i], round(xs[i] - left), _ROW * levels[i] + _ROW // 2, widths[i])
        for i, op in enumerate(ops)
    ]
    right = max((box.x + box.width // 2 for box in boxes), default=0)
    return Drawing(boxes, right + _GAP, _ROW * (max(levels, default=0) + 1))


def _levels(ops: Sequence[Op], users: Sequence[Sequence[int]]) -> list[int]:
    """Each step starts below the last. A given value sits just above its first user."""
    levels: list[int] = []
    starts: dict[int | None, int] = {None: 0}
    for op in ops:
        start = starts.setdefault(op.step, max(levels, default=0) + 1)
        levels.append(max([start, *(levels[i] + 1 for i in op.operands)]))
    ends: dict[int | None, int] = {}
    for op, level in zip(ops, levels, strict=True):
        ends[op.step] = max(level, ends.get(op.step, 0))
    for i, op in reversed(list(enumerate(ops))):
        latest = min((levels[user] - 1 for user in users[i]), default=levels[i])
        levels[i] = latest if op.step is None else min(latest, ends[op.step])
    return levels


def _spread(wishes: dict[int, float], widths: Sequence[int]) -> dict[int, float]:
    """Push the boxes of a row apart, and keep their mean where it was wished."""
    xs, edge = {}, float("-inf")
    for i in sorted(wishes, key=wishes.__getitem__):
        xs[i] = max(wishes[i], edge + widths[i] / 2)
        edge = xs[i] + widths[i] / 2 + _GAP
    shift = statistics.fmean(xs.values()) - statistics.fmean(wishes.values())
    return {i: x - shift for i, x in xs.items()}
