"""The range of a region's labels, as a small region of its own."""

from __future__ import annotations

import torch

from coda_algebra import ir
from coda_algebra.planner.region import Region
from coda_algebra.planner.schedule import IndexCheck


def as_region(check: IndexCheck) -> Region:
    """It takes the inputs that the indices come from, and says whether all are in range."""
    indices, size = check
    outside = ir.cast(ir.logical_or(ir.lt(indices, 0), ir.le(size, indices)), torch.float32)
    inside = ir.eq(ir.sum(outside, tuple(range(outside.rank))), 0)
    inputs = tuple(node for node in ir.topological([inside]) if node.op == "input")
    return Region(ir.Graph(inputs, (inside,)), (False,) * len(inputs))
