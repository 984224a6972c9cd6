"""Naming the first intermediate value at which two programs part, on a counterexample."""

from __future__ import annotations

import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Graph, Node
from coda_algebra.ir.tracing.source import quoted
from coda_algebra.proofs.derivation import brief, distinct_names
from coda_algebra.proofs.sampling import Sample, all_values

Values = dict[Node, Tensor]

_SLIGHT = ("reshape", "permute", "expand", "cast", "detach")
_MAX_COMPARED = 150


def where_they_part(left: Graph, right: Graph, output: int, faulty: Sample, usual: Sample) -> str:
    """`faulty` is the counterexample, and `usual` any random sample."""
    roots = left.outputs[output], right.outputs[output]
    here, elsewhere = (all_values(roots, sample) for sample in (faulty, usual))
    before, after = _in_step(*roots, here, elsewhere)
    if (before, after) == tuple(map(_peeled, roots)):
        before, after = _by_value(*roots, here, elsewhere)
    names = distinct_names([left, right])
    other = "which `before` does not compute"
    if before is not None:
        other = f"where `before` has {brief(before, names)}"
    text = f"they first part at {brief(after, names)}, {other}"
    origin = right.origins.get(after) or left.origins.get(before or after)
    return f"{text}\n  at {quoted(origin)}" if origin else text


def _agree(a: Node, b: Node, *samples: Values) -> bool:
    pairs = ([values[node].flatten().double() for node in (a, b)] for values in samples)
    return all(
        x.shape == y.shape and torch.allclose(x, y, rtol=1e-12, atol=0, equal_nan=True)
        for x, y in pairs
    )


def _peeled(node: Node) -> Node:
    while node.op in _SLIGHT:
        node = node.inputs[0]
    return node


def _in_step(left: Node, right: Node, *samples: Values) -> tuple[Node | None, Node]:
    """Walk down both sides for as long as they apply one op and differ in just one operand."""
    while True:
        left, right = _peeled(left), _peeled(right)
        if (left.op, left.attrs, len(left.inputs)) != (right.op, right.attrs, len(right.inputs)):
            return left, right
        orders = [right.inputs, right.inputs[::-1]] if left.op in ("add", "mul") else [right.inputs]
        pairings = (zip(left.inputs, order, strict=True) for order in orders)
        differing = min(
            ([p for p in pairs if not _agree(*p, *samples)] for pairs in pairings), key=len
        )
        if len(differing) != 1 or all(node.op == "const" for node in differing[0]):
            return left, right
        left, right = differing[0]


def _by_value(left: Node, right: Node, here: Values, elsewhere: Values) -> tuple[Node | None, Node]:
    """The first value that usually has an equal on the left but not here, or else the first one
    after the last that has."""
    lefts = ir.topological([left])
    shared = set(lefts)
    own = [n for n in ir.topological([right], shared) if n.shape and n not in shared]
    own = [node for node in own if node.inputs and node.op not in _SLIGHT][:_MAX_COMPARED]
    twins = {n: [m for m in lefts[:_MAX_COMPARED] if _agree(m, n, elsewhere)] for n in own}
    for node in own:
        if twins[node] and not any(_agree(twin, node, here) for twin in twins[node]):
            return twins[node][0], node
    matched = [node for node in own if twins[node]]
    settled = set(ir.topological(matched))
    first = next((node for node in own if node not in settled), _peeled(right))
    return (None, first) if matched and first is not _peeled(right) else (left, right)
