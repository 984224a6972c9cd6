"""The reference executor: a pass, step by step in PyTorch, partials and loops included.

It is the oracle for the kernels. Like them, it computes in float32 or wider inside a step, and
rounds only where it stores. Partials lie along a last axis of their own.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Node, Sizes
from coda_algebra.ir.steps import (
    Loop,
    Pass,
    Step,
    is_sum_of_rows,
    running_max,
    unrolled,
    viewed,
)

TILE = 128

Executor = Callable[[list[Tensor], list[int]], list[Tensor]]
"""Runs a pass on its inputs and sizes. It may empty the list of inputs, to free each one early."""

Memory = MutableMapping[Node, Tensor]


def executor(pass_: Pass, symbols: Sequence[sympy.Symbol], tile: int = TILE) -> Executor:
    """Return a function from the pass's inputs and the size symbols' values to its outputs."""
    # A partial is the only reduction that a pass can take as an input: see `Step`.
    partials = {x for step in unrolled(pass_.steps) for x in step.partials}
    partials |= {x for x in pass_.inputs if x.op in ("sum", "max")}
    run_steps = _sequence(pass_.steps, pass_.inputs, pass_.outputs, partials, tile)

    def run(tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        memory = dict(zip(pass_.inputs, tensors, strict=True))
        sizes = dict(zip(symbols, numbers, strict=True))
        device = max((x.device for x in tensors), key=lambda d: d.type != "cpu", default=None)
        with torch._C._DisableAutocast():
            run_steps(memory, _Context(sizes, device))
            return [read(node, memory, sizes) for node in pass_.outputs]

    return run


class _Context(NamedTuple):
    sizes: Sizes
    device: torch.device | None
    rows: int | None = None  # in a loop, how many the current chunk has


Runner = Callable[[Memory, _Context], None]


def read(node: Node, memory: Mapping[Node, Tensor], sizes: Sizes) -> Tensor:
    """Return a stored value, or a view of one."""
    if node in memory:
        return memory[node]
    return ir.apply(node, [read(node.inputs[0], memory, sizes)], sizes)


def _sequence(
    steps: Sequence[Step | Loop],
    given: Sequence[Node],
    kept: Sequence[Node],
    partials: Container[Node],
    tile: int,
) -> Runner:
    """Run steps in order, and free each value after its last use."""
    stored, last_use = set(given), dict[Node, int]()
    for i, step in enumerate(steps):
        for inner in unrolled([step]):
            last_use |= {viewed(x, stored): i for x in inner.inputs}
            stored.update(inner.outputs)
    for node in (*given, *kept):
        last_use.pop(viewed(node, stored), None)
    runners = [
        _loop(x, partials, tile) if isinstance(x, Loop) else _step(x, partials, tile) for x in steps
    ]
    freed = [[node for node, last in last_use.items() if last == i] for i in range(len(steps))]

    def run(memory: Memory, context: _Context) -> None:
        for runner, dead in zip(runners, freed, strict=True):
            runner(memory, context)
            for node in dead:
                memory.pop(node, None)

    return run


def _loop(loop: Loop, partials: Container[Node], tile: int) -> Runner:
    body = _sequence(loop.steps, loop.sliced, loop.stacked + loop.summed, partials, tile)

    def run(memory: Memory, context: _Context) -> None:
        whole = {node: read(node, memory, context.sizes) for node in loop.sliced}
        rows = len(whole[loop.sliced[0]])
        results: dict[Node, Tensor] = {}
        for start in range(0, max(rows, 1), loop.rows):
            span = slice(start, min(start + loop.rows, rows))
            chunk = ChainMap({node: value[span] for node, value in whole.items()}, memory)
            body(chunk, _Context(context.sizes, context.device, span.stop - start))
            for node in loop.stacked:
                if not start:
                    results[node] = chunk[node].new_empty((rows, *chunk[node].shape[1:]))
                results[node][span] = chunk[node]
            for node in loop.summed:
                results[node] = results[node].add_(chunk[node]) if start else chunk[node]
        memory.update(results)

    return run


def _step(step: Step, partials: Container[Node], tile: int) -> Runner:
    body, split = step.body, step.partials
    wide = any(node.dtype == torch.float64 for node in (*body, *step.inputs))
    working = None if step.kind == "torch" else torch.float64 if wide else torch.float32
    last_use = {x: node for node in body for x in node.inputs}
    for node in split:  # each tile's sum of exponentials starts again from the unshifted values
        if top := running_max(node):
            last_use.pop(top.inputs[0], None)

    def run(memory: Memory, context: _Context) -> None:
        values = {x: _load(x, memory, partials, context) for x in step.inputs}
        for node in body:
            operands = [values[x] for x in node.inputs]
            value = values[node] = _compute(node, operands, working, context)
            if node in split:
                memory[node] = _partials(node, values, tile).to(_unrounded(node.dtype))
            elif node in step.outputs:
                # What a pass returns or saves is never the memory of another value.
                memory[node] = value.to(node.dtype, copy=_may_alias(node))
            if node in step.rounded:
                values[node] = memory[node]
            for x in node.inputs:
                if last_use.get(x) is node:
                    values.pop(x, None)

    return run


def _unrounded(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def _may_alias(node: Node) -> bool:
    while node.op == "cast":
        node = node.inputs[0]
    return ir.PRIMITIVES[node.op].kind in ("leaf", "layout") and node.op != "cat"


def _compute(
    node: Node, operands: Sequence[Tensor], working: torch.dtype | None, context: _Context
) -> Tensor:
    if working and node.op == "matmul":
        left, right = operands
        if left.is_cuda and left.itemsize == 2 and working == torch.float32:
            return torch.mm(left, right, out_dtype=working)  # type: ignore[call-overload]
        exact = torch.promote_types(left.dtype, torch.float32)
        return (left.to(exact) @ right.to(exact)).to(working)
    if context.rows is not None and node.op in ("reshape", "expand") and node.shape[0] != 1:
        shape = (context.rows, *node.shape[1:])
        return getattr(operands[0], node.op)(shape)  # type: ignore[no-any-return]
    if working and node.op != "cast":
        operands = [x.to(working) if x.is_floating_point() and x.ndim else x for x in operands]
    return ir.apply(node, operands, context.sizes, dtype=working, device=context.device)


def _load(node: Node, memory: Memory, partials: Container[Node], context: _Context) -> Tensor:
    """Read a step's input, merging it if it is stored as partials."""
    value = read(node, memory, context.sizes)
    if node not in partials:
        return value
    if top := running_max(node):
        tops = memory[top]
        value = value * (tops - tops.amax(-1, keepdim=True)).exp()
    return value.amax(-1) if node.op == "max" else value.sum(-1)


def _partials(node: Node, values: Mapping[Node, Tensor], tile: int) -> Tensor:
    """Reduce each tile on its own. The last tile may be ragged."""
    top = running_max(node)
    x = values[(top or node).inputs[0]]
    if is_sum_of_rows(node):
        tiles = x.split(tile, node.attrs[0][0])
        return torch.stack([part.sum(node.attrs[0], keepdim=True) for part in tiles], -1)
    reduce = _sum_of_exponentials if top else torch.amax if node.op == "max" else torch.sum
    parts = [reduce(part, -1) for part in x.flatten(1).split(tile, -1)]
    return torch.stack(parts, -1).reshape(len(x), *node.shape[1:], len(parts))


def _sum_of_exponentials(x: Tensor, axis: int) -> Tensor:
    top = x.amax(axis, keepdim=True)
    return (x - top.nan_to_num(neginf=0)).exp().sum(axis)  # a tile of -inf adds nothing
