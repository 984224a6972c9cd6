"""Rules hold over the reals, where there is one float dtype and casts change nothing."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from coda_algebra import ir
from coda_algebra.ir import Node

REAL = torch.float64
"""The one float dtype of rules, and of the graphs that they rewrite."""


def without_casts(outputs: Sequence[Node]) -> dict[Node, Node]:
    """Map each node that the outputs need to its value over the reals."""
    real: dict[Node, Node] = {}
    for node in ir.topological(outputs):
        operands = [real[x] for x in node.inputs]
        if not node.dtype.is_floating_point:
            real[node] = ir.rebuild(node, operands)
        elif node.op == "cast":
            real[node] = ir.cast(operands[0], REAL)
        elif node.op == "matmul":
            real[node] = ir.matmul(*operands)
        elif node.inputs:
            real[node] = ir.rebuild(node, operands)
        else:
            real[node] = Node(node.op, (), node.attrs, node.shape, REAL)
    return real
