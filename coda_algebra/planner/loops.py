"""Run steps on chunks of rows, where every one of them allows it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Size
from coda_algebra.ir.build import make
from coda_algebra.ir.steps import VIEWS, Loop, Step, is_column_statistic, viewed
from coda_algebra.planner.roles import in_rows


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
        by_row, shared, summed = uses
        sliced |= {x: None for x in by_row if viewed(x, per_row) not in per_row}
        whole.update(shared)
        totals.update(summed)
        per_row.update(x for x in step.outputs if x not in summed)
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


def _uses(
    step: Step, rows: Size, per_row: Collection[Node], totals: Collection[Node]
) -> tuple[list[Node], list[Node], list[Node]] | None:
    """A step's inputs that are cut by rows, those that are not, and its outputs that add up."""
    if step.kind == "torch":
        return None
    if any(viewed(x, totals) in totals for x in step.inputs):
        merges = all(x.op == "cast" and is_column_statistic(x.inputs[0]) for x in step.outputs)
        direct = merges and all(x.inputs[0] in step.inputs for x in step.outputs)
        return ([], [], list(step.outputs)) if direct else None
    products = [node for node in step.body if node.op == "matmul"]
    weights = [node.inputs[1] for node in products]
    if any(
        _is_transposed(node.inputs[0], per_row) or viewed(node.inputs[1], per_row) in per_row
        for node in products
    ):
        # It multiplies over the rows, so nothing but the conversion of its result may follow.
        if any(node.op not in ("matmul", "add", "cast") for node in step.body):
            return None
        if any(node.inputs[0].op != "permute" for node in products):
            return None
        by_row, shared = [*(node.inputs[0].inputs[0] for node in products), *weights], []
        summed = list(step.outputs)
        if set(step.inputs) != {x for node in products for x in node.inputs}:
            return None
    else:
        operands = {x for node in step.body for x in node.inputs[: 1 if node in products else None]}
        local = [x for x in step.inputs if x in operands or x not in weights]
        by_row = [x for x in local if x.shape[:1] not in ((), (1,))]
        shared = [*weights, *(x for x in local if x not in by_row)]
        summed = [x for x in step.partials if is_column_statistic(x)]
        if any(x.shape[0] != rows for x in step.outputs if x not in summed):
            return None
    cut = all(x.shape[0] == rows and _keeps_rows(x, per_row) for x in by_row)
    return (by_row, shared, summed) if cut else None


def _is_transposed(node: Node, per_row: Collection[Node]) -> bool:
    return node.op == "permute" and viewed(node, per_row) in per_row


def _keeps_rows(node: Node, per_row: Collection[Node]) -> bool:
    """Whether a view of a value made in the loop can be taken of each chunk."""
    if viewed(node, per_row) not in per_row:
        return True
    while node not in per_row and node.op in VIEWS:
        if node.op != "slice" or not node.attrs[0] or not in_rows(node):
            return False
        node = node.inputs[0]
    return True


def skipping_dead_rows(loop: Loop) -> tuple[Step | Loop, ...]:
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
        elif node.op in ("const", "not"):
            vanishes = node.attrs == (0,) or (node.op == "not" and truth.get(node.inputs[0], False))
        else:
            vanishes = node.op in ("add", "neg", "cast", "sum", "cat", *VIEWS) and all(zero)
        if vanishes:
            zeros.add(node)
            truth |= {node: False} if node.dtype == torch.bool else {}
    return zeros.issuperset(results)
