"""A step for PyTorch to run as its kernel would: in float32, rounding only what it stores.

Each conversion is a pass over memory, so columns that are only moved keep their dtype.
"""

from __future__ import annotations

from collections.abc import Container

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Step

_SELECTIONS = ("reshape", "permute", "slice")


def widened(step: Step, unrounded: Container[Node]) -> list[Node]:
    """The step's outputs, with a cast wherever one is needed. Some may stay `unrounded`."""
    given, body = set(step.inputs), step.body
    moves = (*_SELECTIONS, "cast")
    computed_with = {x for node in body if node.op not in moves for x in node.inputs}
    cheapest = {x: x for x in given}  # each value, in the dtype that takes the fewest passes

    def wide(node: Node) -> Node:
        return ir.cast(cheapest[node], _wide(node.dtype))

    for node in body:
        first = node.inputs[0] if node.inputs else node
        if not node.inputs:
            value = node
        elif node.op == "matmul" and node.rank == 2 and given >= set(node.inputs):
            value = ir.like(node, node.inputs, dtype=_wide(node.dtype))
        elif node.op == "cast" and node.dtype.is_floating_point and first.dtype.is_floating_point:
            value = cheapest[first]
        elif node.op in _SELECTIONS:
            source = wide(first) if first in computed_with else cheapest[first]
            value = ir.like(node, [source], dtype=source.dtype)
        else:
            value = ir.like(node, [*map(wide, node.inputs)], dtype=_wide(node.dtype))
        cheapest[node] = ir.cast(value, node.dtype) if node in step.rounded else value
    return [
        wide(x) if x in unrounded else _narrowed(cheapest[x], x.dtype, given) for x in step.outputs
    ]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _narrowed(value: Node, dtype: torch.dtype, given: Container[Node]) -> Node:
    """Round the pieces of a join before they are joined."""
    if value.dtype == dtype or value in given:
        return ir.cast(value, dtype)
    if value.op in ("cat", "reshape"):
        return ir.like(value, [_narrowed(x, dtype, given) for x in value.inputs], dtype=dtype)
    was_narrow = value.op == "cast" and value.inputs[0].dtype == dtype
    return value.inputs[0] if was_narrow else ir.cast(value, dtype)
