"""A cross-entropy's gradient is a row scale times exponentials, apart from the label's column.

So the GEMM that makes the logits can store what the gradient's GEMMs read, with no pass between.
"""

from __future__ import annotations

import functools
import operator

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.composites import sign
from coda_algebra.ir.steps import is_position_test
from coda_algebra.rules.kinds import Identity, law, variable
from coda_algebra.rules.matching import row_sum, width
from coda_algebra.rules.reductions import steady_logsumexp

_TINY = 1e-30  # keeps a division defined where the label's element is 0

ESTIMATED_SHIFT = Identity(
    name="estimated shift",
    effect="a log-sum-exp can be shifted by any number, so it need not wait for the maximum",
    before=lambda x, m, c: steady_logsumexp(x, m),
    after=lambda x, m, c: steady_logsumexp(x, c),
    shapes={"x": "M N", "m": "M 1", "c": "M 1"},
    needs_range=True,
)


def _factors(node: Node) -> list[Node]:
    """The operands of a product of wide values, however it is bracketed."""
    if node.op != "mul" or width(node) == 1:
        return [node]
    return [factor for x in node.inputs for factor in _factors(x)]


def _product(*nodes: Node) -> Node:
    return functools.reduce(operator.mul, nodes)


def _selects_label(node: Node) -> bool:
    """Whether the node is a value per row in the column of the row's label, and zero elsewhere."""
    if node.op != "where" or node.rank != 2 or not is_position_test(node.inputs[0]):
        return False
    hit, value, _ = node.inputs
    positions, label = hit.inputs
    by_row = width(label) == width(value) == 1 and positions is ir.positions(node.shape[1], 1, 2)
    return by_row and node is ir.where(hit, value, 0)


def _gradients() -> list[tuple[Node, Node, Node | None]]:
    e, k, z = (variable(name, "M N") for name in "ekz")
    u, r = variable("u", "M 1"), variable("r", "M 1")
    hit = ir.eq(ir.positions(e.shape[1], 1, 2), variable("y", "M 1", torch.int64))
    gradient = ir.where(hit, -u, 0) + u * row_sum(e) ** -1 * e
    return [(gradient * r, row_sum(e), None), (gradient * (z * k), row_sum(e), z)]


@law("scale of a softmax's gradient", _gradients, needs_range=True)
def scale_of_gradient(node: Node, total: Node, apart: Node | None) -> Node | None:
    """The softmax less the label is a row scale times exponentials, with one of them replaced.

    `node` is a product, and `total` the sum of the exponentials. The factor `apart` stays apart.
    """
    (exponentials,), rest = total.inputs, _factors(node)
    outside = []
    if apart is not None and apart in rest:
        rest.remove(apart)
        outside.append(apart)
    for gradient in (x for x in rest if x.op == "add"):
        for label, softmax in (gradient.inputs, gradient.inputs[::-1]):
            if _selects_label(label) and softmax is (-label.inputs[1] * total**-1) * exponentials:
                rest.remove(gradient)
                hit, upstream = label.inputs[0], -label.inputs[1]
                matrix = _patched(hit, exponentials, [x for x in rest if width(x) != 1])
                narrow = (x for x in rest if width(x) == 1)
                return _product(upstream, total**-1, *narrow) * _product(matrix, *outside)
    return None


def _patched(hit: Node, exponentials: Node, factors: list[Node]) -> Node:
    """The label's element is minus the sum of the others, as `e - sum(e)` would cancel."""
    value = -row_sum(ir.where(hit, 0, exponentials))
    if factors:
        value = value * row_sum(ir.where(hit, _product(*factors), 0))
    return ir.where(hit, value, _product(exponentials, *factors))


def _selections() -> list[Node]:
    hit = variable("p", "M N", torch.bool)
    return [ir.where(hit, variable("v", "M 1"), variable("e", "M N"))]


@law("exact label", _selections, keeps_gradients=False)
def exact_label(node: Node) -> Node | None:
    """The label's element outweighs the others, so the row's scale undoes its rounding.

    The `detach` stands for the element as it is stored. Over the reals, the scale is 1.
    """
    if node.op != "where" or width(node.inputs[1]) != 1:
        return None
    hit, value, others = node.inputs
    stored = ir.detach(value)
    error = (value - stored) * sign(stored) / (ir.abs(stored) + _TINY)
    return (1 + error) * ir.where(hit, stored, others)
