"""Reverse-mode differentiation from the primitives' gradient records."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Sequence

from coda_algebra.ir import build, composites, transposes
from coda_algebra.ir.node import Node, topological
from coda_algebra.ir.primitives import PRIMITIVES
from coda_algebra.ir.sizes import ShapeError


def gradients(
    outputs: Sequence[Node],
    cotangents: Sequence[Node | None],
    wrt: Sequence[Node],
    stop: Container[Node] = (),
) -> tuple[Node | None, ...]:
    """Return the gradient of `sum(output * cotangent)` for each node of `wrt`.

    Ties and kinks follow PyTorch. The entry is None where no gradient flows. Slices that cover
    their source, as halves and interleaved pairs do, get one `cat` rather than a sum of paddings.
    Nodes in `stop` count as inputs: nothing flows through them.
    """
    order = topological(outputs, stop)
    active = {node for node in wrt if node.dtype.is_floating_point}
    for node in order:
        passes = node.dtype.is_floating_point and node.op != "detach"
        if passes and not active.isdisjoint(node.inputs):
            active.add(node)
    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    slices: defaultdict[Node, dict[Node, Node]] = defaultdict(dict)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent is not None and output in active:
            if cotangent.shape != output.shape:
                raise ShapeError(f"the cotangent {cotangent} does not fit the output {output}")
            terms[output].append(build.cast(cotangent, output.dtype))
    totals: dict[Node, Node] = {}
    for node in reversed(order):
        if node in slices:
            terms[node] += _through_slices(slices[node])
        if not terms[node]:
            continue
        grad = totals[node] = functools.reduce(build.add, terms[node])
        for which, operand in enumerate(() if node in stop else node.inputs):
            if operand not in active:
                continue
            if node.op == "slice":
                slices[operand][node] = grad
            elif (term := operand_gradient(node, grad, which)) is not None:
                terms[operand].append(term)
    return tuple(totals.get(node) for node in wrt)


def operand_gradient(node: Node, grad: Node, which: int) -> Node | None:
    """Return what `node`, given its cotangent, adds to the cotangent of one of its operands."""
    if node.op == "opaque":
        raise ValueError(f"{node.attrs[0]} is opaque: the IR does not know its gradient")
    rule = PRIMITIVES[node.op].gradient
    term = rule(node, grad, which) if rule else None
    shape = node.inputs[which].shape
    return term if term is None or term.shape == shape else composites.sum_to(term, shape)


def _through_slices(grads: dict[Node, Node]) -> list[Node]:
    joined = transposes.of_slices(grads)
    if joined is not None:
        return [joined]
    return [transposes.of_slice(piece, grad, 0) for piece, grad in grads.items()]
