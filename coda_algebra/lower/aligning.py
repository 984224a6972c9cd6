"""Heads that are cut anywhere, as RoPE on 20 of 80 columns cuts them, in whole blocks of 8 columns.

Four threads share such a block. Each part of a head is computed for the blocks that it ends up in,
from operands that `take` has moved there, and a block with several parts selects by column.
"""

from __future__ import annotations

import functools
import itertools

import torch

from coda_algebra.ir import Node
from coda_algebra.lower import flat
from coda_algebra.lower.flat import Refused, width

_BLOCK = 8


@functools.lru_cache(maxsize=4096)
def in_blocks(x: Node) -> Node:
    """The same value. Where that can be had, none of its moves cuts a block."""
    if width(x) == 1:
        return x
    if groups := _cut_groups(x):
        return _columns(x, groups, 0, width(x) // groups)
    return Node(x.op, tuple(map(in_blocks, x.inputs)), x.attrs, x.shape, x.dtype)


def _cut_groups(x: Node) -> int:
    """How many groups of whole blocks a move makes, if it cuts a block to do so."""
    if x.op not in ("pick", "join"):
        return 0
    groups = _groups(x)
    cuts = any(part % _BLOCK for part in flat.parts(x))
    return groups if cuts and not width(x) // groups % _BLOCK else 0


def _groups(move: Node) -> int:
    return int(move.attrs[0] if move.op == "join" else width(move.inputs[0]) // move.attrs[2])


@functools.lru_cache(maxsize=4096)
def _columns(x: Node, groups: int, start: int, stop: int) -> Node:
    """Some columns of each of the `groups`. Those that do not exist hold anything."""
    size = width(x) // groups
    if width(x) == 1 or x.op == "widen":
        return flat.widen(x, groups * (stop - start))
    if x.op == "pick" and _groups(x) == groups:
        return _columns(x.inputs[0], groups, start + x.attrs[0], stop + x.attrs[0])
    if x.op == "join" and _groups(x) == groups:
        return _joined(x, start, stop)
    if x.op == "spread" and x.attrs[0] == size:
        return flat.spread(in_blocks(x.inputs[0]), stop - start)
    if not size % _BLOCK:
        return _taken(in_blocks(x), size, start, stop)
    if x.op in ("load", "index") and x.attrs[2] == size:
        source, column, _ = x.attrs
        skipped = column % _BLOCK
        period = _BLOCK * -(-(skipped + size) // _BLOCK)
        shape = x.shape[0], groups * period
        table = Node(x.op, (), (source, column - skipped, period), shape, x.dtype)
        return _taken(table, period, start + skipped, stop + skipped)
    if not flat.is_elementwise_flat(x):
        raise Refused(f"it has groups of {size} columns in memory, or reduces them")
    operands = [_columns(y, groups, start, stop) for y in x.inputs]
    return flat.elementwise(x.op, operands, x.attrs, x.dtype)


def _taken(x: Node, size: int, start: int, stop: int) -> Node:
    if not start % _BLOCK and 0 <= start < stop <= size:
        return x if stop - start == size else _move("pick", x, size, start, stop)
    if x.dtype != torch.float32:
        raise Refused("it moves integers by a part of 8 columns")
    return _move("take", x, size, start, stop)


def _move(op: str, x: Node, size: int, start: int, stop: int) -> Node:
    return flat.make(op, [x], (start, stop, size), width(x) // size * (stop - start), x.dtype)


def _joined(x: Node, start: int, stop: int) -> Node:
    groups, edges = _groups(x), [0, *itertools.accumulate(flat.parts(x))]

    def parts_in(first: int) -> range:
        last = first + _BLOCK - 1
        return range(sum(e <= first for e in edges[1:-1]), 1 + sum(e <= last for e in edges[1:-1]))

    runs = []
    for parts, blocks in itertools.groupby(range(start, stop, _BLOCK), parts_in):
        first, *others = blocks
        last = first + _BLOCK * (1 + len(others))
        run, *later = (
            _columns(x.inputs[i], groups, first - edges[i], last - edges[i]) for i in parts
        )
        for i, part in zip(parts[1:], later, strict=True):
            run = flat.elementwise(
                "where", [_before(edges[i] - first, groups), run, part], (), x.dtype
            )
        runs.append(run)
    return flat.join(runs, groups)


def _before(column: int, groups: int) -> Node:
    """Whether each column of a block lies before that one."""
    numbers = Node("index", (), (None, 0, _BLOCK), (0, groups * _BLOCK), torch.int64)
    edge = flat.make("const", [], (column,), 1, torch.int64)
    return flat.elementwise("lt", [numbers, edge], (), torch.bool)
