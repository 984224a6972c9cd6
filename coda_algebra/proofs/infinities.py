"""Infinite mask values are not reals. This rewrites them away, into a finite value and a mask."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra.workspace import GaveUp

_LIMITS = {"exp": {-1: 0}, "sigmoid": {-1: 0, 1: 1}, "tanh": {-1: -1, 1: 1}}
COMPARISONS = ("lt", "le", "eq", "ne")


class Extended(NamedTuple):
    """`direction * inf` where `mask` holds, else `value`. Direction 0 is always finite."""

    value: Node
    mask: Node
    direction: int


def has_infinity(nodes: Sequence[Node]) -> bool:
    return any(node.op == "const" and isinstance(node.attrs[0], float) for node in nodes)


def without_infinities(
    roots: Sequence[Node], sign: Mapping[Node, signs.Sign]
) -> tuple[list[tuple[Node, Node]], list[Node]]:
    """Return two finite nodes per root, which two roots share exactly if they are equal.

    Also returns the maxima that are assumed to meet at least one finite element.
    """
    new: dict[Node, Extended] = {}
    maxima = []
    for node in ir.topological(roots):
        operands = [new[x] for x in node.inputs]
        if has_infinity([node]):
            direction = 1 if node.attrs[0] > 0 else -1
            new[node] = Extended(ir.const(0, node.dtype), ir.const(True), direction)
        elif any(x.direction for x in operands):
            value, mask, direction = _extended(node, operands, sign)
            direction = 0 if _never(mask) else direction
            value, mask = (ir.expand(x, node.shape) for x in (value, mask))
            new[node] = Extended(value, mask, direction)
            if node.op == "max":
                maxima.append(node)
        else:
            value = ir.rebuild(node, [x.value for x in operands])
            new[node] = Extended(value, ir.full(node.shape, False, torch.bool), 0)
    results = [new[root] for root in roots]
    finite = [ir.where(x.mask, 0, x.value) if x.direction else x.value for x in results]
    return [(value, x.mask * x.direction) for value, x in zip(finite, results, strict=True)], maxima


def _never(mask: Node) -> bool:
    """Whether a mask is false by construction, as that of `maximum(-inf, x)` is."""
    while mask.op in ("expand", "reshape"):
        mask = mask.inputs[0]
    return any(map(_never, mask.inputs)) if mask.op == "and" else mask is ir.const(False)


def _extended(node: Node, operands: list[Extended], sign: Mapping[Node, signs.Sign]) -> Extended:
    directions = {x.direction for x in operands} - {0}
    direction, finite = min(directions), ir.const(False)
    value = ir.rebuild(node, [x.value for x in operands])
    masks = [x.mask for x in operands]
    either = functools.reduce(ir.logical_or, masks) if ir.is_elementwise(node.op) else masks[0]
    op = node.op if len(directions) == 1 else "mixed"
    if op in ("reshape", "permute", "expand", "slice", "cat"):
        return Extended(value, ir.rebuild(node, masks), direction)
    if op == "gather":
        return Extended(value, ir.rebuild(node, [masks[0], operands[1].value]), direction)
    if op == "where":
        return Extended(value, ir.where(operands[0].value, *masks[1:]), direction)
    if op in ("add", "neg"):
        return Extended(value, either, -direction if op == "neg" else direction)
    if direction in _LIMITS.get(op, ()):
        return Extended(ir.where(either, _LIMITS[op][direction], value), finite, 0)
    if op == "sum":
        return Extended(value, ir.gt(ir.sum(masks[0], node.attrs[0]), 0), direction)
    if op == "max" and direction < 0:
        # A hidden element counts as the least of its row, so it never wins against a visible one.
        (source, mask, _), axes = operands[0], node.attrs[0]
        least = -ir.max(-source, axes)
        return Extended(ir.max(ir.where(mask, least, source), axes), finite, 0)
    if (op, direction) in (("maximum", -1), ("minimum", 1)):
        value = ir.where(masks[0], operands[1].value, ir.where(masks[1], operands[0].value, value))
        return Extended(value, ir.logical_and(*masks), direction)
    plain = [x for x, operand in zip(node.inputs, operands, strict=True) if not operand.direction]
    if op == "mul" and plain and sign[plain[0]] in (signs.POSITIVE, signs.NEGATIVE):
        return Extended(value, either, direction * min(sign[plain[0]]))
    if op in COMPARISONS:
        ranks = [x.mask * x.direction for x in operands]
        return Extended(ir.where(either, ir.rebuild(node, ranks), value), finite, 0)
    raise GaveUp(f"an infinite value reaches {node.op}, where it has no meaning over the reals")
