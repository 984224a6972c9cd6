"""The bytes, arithmetic and predicted time of a step, fused and with one kernel per op."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from coda_algebra import ir, lower
from coda_algebra.ir import Node, Sizes
from coda_algebra.ir.steps import VIEWS, Loop, Pass, Step, unrolled, viewed

# Sustained rates of an H100 SXM.
FLOPS_PER_SECOND = {2: 700e12, 4: 50e12, 8: 50e12}  # by the operands' bytes per element
BYTES_PER_SECOND = 2.9e12
LAUNCH_SECONDS = 3e-6
EXPOSED = 0.5  # the share of an epilogue's traffic that the mainloop does not hide
TILE = 128
SPLIT_BYTES = 3  # of each element of a loop's split total


class Cost(NamedTuple):
    bytes: int = 0
    flops: int = 0  # of matrix products
    seconds: float = 0.0

    def __add__(self, other: Cost) -> Cost:  # type: ignore[override]
        return Cost(
            self.bytes + other.bytes, self.flops + other.flops, self.seconds + other.seconds
        )


def elements(node: Node, sizes: Sizes) -> int:
    return math.prod(ir.size_value(size, sizes) for size in node.shape)


def kernel(moved: int, flops: int = 0, itemsize: int = 2, extra: int = 0) -> Cost:
    """One launch that moves `moved` bytes, of which `extra` are a GEMM's epilogue's."""
    arithmetic = flops / FLOPS_PER_SECOND.get(itemsize, FLOPS_PER_SECOND[4])
    busy = max(arithmetic + EXPOSED * extra / BYTES_PER_SECOND, moved / BYTES_PER_SECOND)
    return Cost(moved, flops, LAUNCH_SECONDS + busy)


def _ceiling(count: int, size: int) -> int:
    """How many pieces of a size it takes to cover a count."""
    return (count + size - 1) // size


def _shown(node: Node, sizes: Sizes) -> int:
    """The elements that a view shows, each counted once."""
    return min(elements(node, sizes), elements(viewed(node), sizes))


def _stored_bytes(node: Node, sizes: Sizes, partial: bool = False) -> int:
    count = _shown(node, sizes)
    tiles = _ceiling(elements(node.inputs[0], sizes), count * TILE or 1) if partial else 1
    return count * tiles * node.dtype.itemsize


def _flops(node: Node, sizes: Sizes) -> int:
    if node.op != "matmul":
        return 0
    return 2 * elements(node, sizes) * ir.size_value(node.inputs[0].shape[-1], sizes)


def fused_cost(step: Step, sizes: Sizes, loop: Loop | None = None) -> Cost:
    """In a loop, what is not cut by rows is read, or added to, once for each chunk."""
    if step.kind == "torch":
        return unfused_cost(step, sizes)
    if step.finish and step.finish.scale:  # the loss's gradient is usually 1
        return kernel(_stored_bytes(step.finish.scale, sizes))
    chunks = _ceiling(ir.size_value(loop.sliced[0].shape[0], sizes), loop.rows) if loop else 1
    by_row = {*loop.sliced, *(x for inner in loop.steps for x in inner.outputs)} if loop else ()
    patches = step.patches

    def read(node: Node) -> int:
        if node in patches.values():
            return 0
        if step.finish and node is step.finish.value and node.dtype != step.outputs[0].dtype:
            return elements(node, sizes) * SPLIT_BYTES
        times = 1 if viewed(node, by_row) in by_row else chunks
        return times * _stored_bytes(node, sizes, partial=node.op in ("sum", "max"))

    def written(node: Node) -> int:
        if node in patches:
            return ir.size_value(node.shape[0], sizes) * node.dtype.itemsize
        times = 2 * chunks - 1 if loop and node in loop.summed else 1
        if loop and node in loop.split:
            return times * elements(node, sizes) * SPLIT_BYTES
        return times * _stored_bytes(node, sizes, partial=node in step.partials)

    products = [node for node in step.body if node.op == "matmul"]
    moved = sum(map(read, step.inputs)) + sum(map(written, step.outputs))
    itemsize = products[0].dtype.itemsize if products else 2
    bare = sum(map(read, {x for node in products for x in node.inputs}))
    bare += sum(elements(node, sizes) * itemsize for node in products)
    cost = kernel(moved, sum(_flops(x, sizes) for x in products), itemsize, max(moved - bare, 0))
    return cost._replace(seconds=cost.seconds + (chunks - 1) * LAUNCH_SECONDS)


def unfused_cost(step: Step, sizes: Sizes) -> Cost:
    """The same ops, each as a kernel of its own, on tiles of the step's narrowest float dtype."""
    floats = [x.dtype.itemsize for x in step.inputs + step.outputs if x.dtype.is_floating_point]
    narrowest, total = min(floats, default=4), Cost()
    for node in step.body:
        if node.inputs and node.op not in (*VIEWS, "cast", "detach"):
            moved = sum(_shown(x, sizes) for x in (node, *node.inputs)) * narrowest
            total += kernel(moved, _flops(node, sizes), node.dtype.itemsize)
    copy = kernel(sum(_stored_bytes(x, sizes) for x in step.inputs + step.outputs))
    return total if total.bytes else copy


def step_cost(step: Step, sizes: Sizes, loop: Loop | None = None) -> Cost:
    """That of its kernel. If it is divided, that of its parts and of the copies that join them."""
    refusal = lower.refusal(step, loop is not None)
    if not (refusal and refusal.division):
        return fused_cost(step, sizes, loop)
    (*parts, last), results, is_fused = refusal.division
    joins = (kernel(2 * _stored_bytes(x, sizes)) for x in results.values() if x.op == "cat")
    rest = (fused_cost if is_fused else unfused_cost)(last, sizes)
    return sum((*(fused_cost(part, sizes) for part in parts), *joins), rest)


def steps_with_loops(pass_: Pass | None) -> Iterator[tuple[Step, Loop | None]]:
    """Each step of a pass, with the loop that it is in."""
    for part in pass_.steps if pass_ else ():
        for step in unrolled([part]):
            yield step, part if isinstance(part, Loop) else None


def pass_cost(pass_: Pass, sizes: Sizes) -> Cost:
    return sum((step_cost(step, sizes, loop) for step, loop in steps_with_loops(pass_)), Cost())
