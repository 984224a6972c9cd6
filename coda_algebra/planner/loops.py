"""Run steps on chunks of rows, where every one of them allows it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Size, Sizes
from coda_algebra.ir.build import make
from coda_algebra.ir.steps import VIEWS, Loop, Step, is_column_statistic, is_over_rows, viewed
from coda_algebra.lower.device.operands import BAND
from coda_algebra.lower.waves import IDLE_COST, filled, filled_with_relay
from coda_algebra.planner.heads import AGAIN
from coda_algebra.planner.options import Options
from coda_algebra.planner.roles import in_rows

_MOST_ROWS = 4096
_TURN_ROWS = 260  # adding to the weight's gradient once more costs as much as multiplying these


def with_loop(
    part: Sequence[tuple[bool, Step]],
    heads: Sequence[Node],
    outputs: Sequence[Node],
    sizes: Sizes,
    options: Options,
) -> tuple[Step | Loop, ...]:
    """Wrap the steps that are marked in a loop, if they allow it and there are rows enough."""
    steps = tuple(step for _, step in part)
    inside = [step for looped, step in part if looped]
    if not inside:
        return steps
    rows = heads[0].shape[0]
    chunk = options.loop_rows or _chunk_rows(heads[0], inside, sizes, options.chunk_bytes)
    if isinstance(rows, int) and rows <= chunk:
        return steps
    start = steps.index(inside[0])
    before, after = steps[:start], steps[start + len(inside) :]
    made = {x for step in inside for x in step.outputs}
    read = [*outputs, *(x for step in after for x in step.inputs)]
    loop = as_loop(inside, rows, chunk, {viewed(x, made) for x in read})
    return steps if loop is None else (*before, *_skipping_dead_rows(loop), *after)


def _chunk_rows(head: Node, steps: Sequence[Step], sizes: Sizes, budget: int) -> int:
    """The fastest count that fits the budget, but fewer than all rows where that saves memory.

    Each chunk reads and writes the weight's gradient, so a chunk may take a little more memory
    than that does. The input's gradient has few tiles, and they should fill the GPU.
    """
    itemsize = min(x.dtype.itemsize for x in steps[0].inputs if x.dtype.is_floating_point)
    depth = head.inputs[0].shape[1]
    # Rounded up, so that nearby token counts share their kernels.
    total = 1 << (ir.size_value(head.shape[0], sizes) - 1).bit_length()
    quarter = max(total // 4, depth, BAND)
    most = 11 * min(_MOST_ROWS, quarter, budget // (head.shape[1] * itemsize)) // 8
    most = min(most, _MOST_ROWS + 3 * depth // 4)  # a narrow weight's gradient is cheap to add to
    if any(is_over_rows(node) for step in steps for node in step.body):
        most = max(most, min(11 * depth // 8, 2 * _MOST_ROWS))

    def share(rows: int) -> float:
        in_order = head.attrs == AGAIN
        return filled(rows, depth) if in_order else filled_with_relay(rows, depth, head.shape[1])

    def time(rows: int) -> float:
        """As so many rows of one product. The next call may bring more rows than the example."""
        whole, last = divmod(max(total, 2 * most), rows)
        chunks = [(whole, rows), (1, last)] if last else [(whole, rows)]
        return sum(n * (x / share(x) ** IDLE_COST + _TURN_ROWS) for n, x in chunks)

    return min(range(BAND, most + 1, BAND), key=time, default=BAND)


def as_loop(steps: Sequence[Step], rows: Size, chunk: int, later: Collection[Node]) -> Loop | None:
    """Return the steps as a loop over their `rows`, if that computes the same.

    `later` holds the stored values that anything after the steps reads.
    """
    per_row: set[Node] = set()  # made in the loop, a chunk of rows at a time
    totals: set[Node] = set()  # made in the loop, and right only once all chunks are added up
    sliced: dict[Node, None] = {}
    whole: set[Node] = set()
    for step in steps:
        uses = _uses(step, rows, per_row, totals)
        if uses is None:
            return None
        sliced |= {x: None for x in uses.by_row if viewed(x, per_row) not in per_row}
        whole.update(uses.shared)
        totals.update(uses.summed)
        per_row.update(x for x in step.outputs if x not in uses.summed)
    made = [x for step in steps for x in step.outputs if x in later]
    inner_partials = {x for step in steps for x in step.partials}
    reads = [x for step in steps for x in step.inputs]
    if any(x in inner_partials for x in made) or not sliced:
        return None
    if any(x.op in ("sum", "max") and x not in inner_partials for x in reads):
        return None
    if any(viewed(x, sliced) in sliced for x in whole):
        return None
    stacked = tuple(x for x in made if x in per_row)
    return Loop(tuple(steps), chunk, tuple(sliced), stacked, tuple(x for x in made if x in totals))


class _Uses(NamedTuple):
    by_row: list[Node]  # the inputs that are cut by rows
    shared: list[Node]  # the inputs that every chunk reads whole
    summed: list[Node]  # the outputs that add up over chunks


def _uses(
    step: Step, rows: Size, per_row: Collection[Node], totals: Collection[Node]
) -> _Uses | None:
    """How a step runs on a chunk, if it can."""
    if step.kind == "torch":
        return None
    if any(viewed(x, totals) in totals for x in step.inputs):
        merges = all(x.op == "cast" and is_column_statistic(x.inputs[0]) for x in step.outputs)
        direct = merges and all(x.inputs[0] in step.inputs for x in step.outputs)
        return _Uses([], [], list(step.outputs)) if direct else None
    products = [node for node in step.body if node.op == "matmul"]
    if any(_sums_over_chunks(node, per_row) for node in products):
        uses = _uses_over_rows(step, products)
    else:
        uses = _uses_by_rows(step, products, rows)
    if uses and all(x.shape[0] == rows and _keeps_rows(x, per_row) for x in uses.by_row):
        return uses
    return None


def _sums_over_chunks(product: Node, per_row: Collection[Node]) -> bool:
    left, right = (viewed(x, per_row) in per_row for x in product.inputs)
    return right or (left and is_over_rows(product))


def _uses_over_rows(step: Step, products: Sequence[Node]) -> _Uses | None:
    """Each chunk adds to the result, so nothing but its conversion may follow the products."""
    bare = all(node.op in ("matmul", "add", "cast") for node in step.body)
    operands = {x for node in products for x in node.inputs}
    if not bare or not all(map(is_over_rows, products)) or set(step.inputs) != operands:
        return None
    lefts = [node.inputs[0].inputs[0] for node in products]
    rights = [node.inputs[1] for node in products]
    return _Uses([*lefts, *rights], [], list(step.outputs))


def _uses_by_rows(step: Step, products: Sequence[Node], rows: Size) -> _Uses | None:
    weights = [node.inputs[1] for node in products]
    operands = {x for node in step.body if node not in products for x in node.inputs}
    operands.update(node.inputs[0] for node in products)
    local = [x for x in step.inputs if x in operands or x not in weights]
    by_row = [x for x in local if x.shape[:1] not in ((), (1,))]
    summed = [x for x in step.partials if is_column_statistic(x)]
    if any(x.shape[0] != rows for x in step.outputs if x not in summed):
        return None
    return _Uses(by_row, [*weights, *(x for x in local if x not in by_row)], summed)


def _keeps_rows(node: Node, per_row: Collection[Node]) -> bool:
    """Whether a view of a value made in the loop can be taken of each chunk."""
    if viewed(node, per_row) not in per_row:
        return True
    while node not in per_row and node.op in VIEWS:
        if node.op != "slice" or not node.attrs[0] or not in_rows(node):
            return False
        node = node.inputs[0]
    return True


def _skipping_dead_rows(loop: Loop) -> tuple[Step | Loop, ...]:
    """If a flag can make all of a row's results zero, store it for the loop to skip by."""
    rows = loop.sliced[0].shape[0]
    for flag in (x for step in loop.steps for x in step.body):
        if flag.dtype != torch.bool or flag.shape != (rows, 1):
            continue
        cone = ir.topological([flag], stop=loop.sliced)
        given = tuple(node for node in cone if node in loop.sliced)
        if all(node in given or node.op == "const" or ir.is_elementwise(node.op) for node in cone):
            for live in (flag, ir.logical_not(flag)):
                stored = make("cast", [live], dtype=torch.bool)  # the loop computes its own flag
                if vanish(loop, stored):
                    return Step("merge", given, (stored,)), replace(loop, live=stored)
    return (loop,)


def vanish(loop: Loop, live: Node) -> bool:
    """Whether a row adds exactly zero to every result of the loop, if `live` is false there."""
    truth = {live: False}
    while live.op in ("cast", "not") and live.inputs[0].dtype == torch.bool:
        truth[live.inputs[0]] = truth[live] ^ (live.op == "not")
        live = live.inputs[0]
    results = loop.stacked + loop.summed
    made = {node for step in loop.steps for node in step.body}
    outside = {x for step in loop.steps for x in step.inputs if viewed(x, made) not in made}
    zeros = {node for node, value in truth.items() if not value}
    for node in ir.topological(results, stop=outside):
        zero = [x in zeros for x in node.inputs]
        if node in outside:
            continue
        if node.op == "where":
            cases = {True: zero[1], False: zero[2], None: zero[1] and zero[2]}
            vanishes = cases[truth.get(node.inputs[0])]
        elif node.op in ("mul", "matmul", "and"):
            vanishes = any(zero)
        elif node.op == "const":
            vanishes = node.attrs == (0,)
        elif node.op == "not":
            vanishes = truth.get(node.inputs[0], False)
        else:
            vanishes = node.op in ("add", "neg", "cast", "sum", "cat", *VIEWS) and all(zero)
        if vanishes:
            zeros.add(node)
            if node.dtype == torch.bool:
                truth[node] = False
    return zeros.issuperset(results)
