"""Describe, for a plan, the calls that stay in PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from coda_algebra.capture.attention import is_attention
from coda_algebra.capture.origins import origin
from coda_algebra.capture.partition import PREPARATION
from coda_algebra.capture.program import Program
from coda_algebra.capture.symbols import elements, hint
from coda_algebra.capture.values import example, is_trained, op_name, operands, tensors
from coda_algebra.planner import Unfused


def describe(program: Program, reasons: Mapping[fx.Node, str]) -> dict[fx.Node, Sequence[Unfused]]:
    """Return an entry for each call that does work. All preparation shares one."""
    working = [
        node
        for node in reasons
        if (tensors(node) and not program.is_view(node)) or program.fragments[node].writes
    ]
    preparation = [node for node in working if reasons[node] == PREPARATION]
    entries: dict[fx.Node, Sequence[Unfused]] = {}
    for node in working:
        if reasons[node] != PREPARATION:
            name = "attention" if is_attention(node) else op_name(node)
            entries[node] = [_entry(name, reasons[node], [node], program)]
    if preparation:
        entries[preparation[0]] = [_entry("preparation", PREPARATION, preparation, program)]
    return entries


def _entry(name: str, reason: str, nodes: Sequence[fx.Node], program: Program) -> Unfused:
    moved = (x for node in nodes for source in (node, *operands(node)) for x in tensors(source))
    return Unfused(
        name,
        reason,
        origin(nodes[0]),
        sum(elements(x) * x.itemsize for x in moved),
        sum(_flops(node, program) for node in nodes),
        any(map(is_trained, nodes)),
    )


def _flops(node: fx.Node, program: Program) -> int:
    """Count the multiplications and additions of matrix products. Attention is counted unmasked."""
    if is_attention(node) and len(node.args) > 1:
        key: Any = node.args[1]
        return 4 * elements(example(node)) * hint(example(key).shape[-2])
    return sum(
        2 * program.symbols.traced_value((*product.shape, product.inputs[0].shape[-1]))
        for product in program.fragments[node].products
    )
