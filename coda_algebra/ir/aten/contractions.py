"""ATen operators that multiply and sum: every spelling of a matrix product."""

from __future__ import annotations

import operator
import string
from collections.abc import Sequence
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten.registry import add, aligned, translates, verifier_only
from coda_algebra.ir.node import Node
from coda_algebra.ir.sizes import ShapeError, product

Labelled = tuple[Node, str]


@translates("matmul mm.default bmm.default mv dot vdot linalg_matmul")
def matmul(x: Node, y: Node) -> Node:
    """A product with a plain matrix is rank 2, whatever leading axes the left operand has."""
    if not x.rank or not y.rank:
        raise ShapeError(f"matmul needs operands of rank 1 or more: {x} and {y}")
    if y.rank == 1:
        return c.squeeze(matmul(x, c.unsqueeze(y, 1)), -1)
    if y.rank == 2:
        rows = b.reshape(x, (product(x.shape[:-1]), x.shape[-1]))
        return b.reshape(rows @ y, (*x.shape[:-1], y.shape[1]))
    product_ = b.matmul(*aligned(x, y))
    return c.squeeze(product_, -2) if x.rank == 1 else product_


@translates("linear")
def _linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    y = matmul(x, c.transpose(weight) if weight.rank == 2 else weight)
    return y if bias is None else add(y, bias)


def _with_bias(bias: Node, products: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    scaled = products * alpha
    return scaled if beta == 0 else add(scaled, bias * beta)


@translates("addmm.default addmv baddbmm.default")
def _addmm(bias: Node, x: Node, y: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    return _with_bias(bias, matmul(x, y), beta, alpha)


@translates("outer ger")
def _outer(x: Node, y: Node) -> Node:
    return c.unsqueeze(x, 1) * c.unsqueeze(y, 0)


@verifier_only("addr")
def _addr(bias: Node, x: Node, y: Node, **scales: Any) -> Node:
    return _with_bias(bias, _outer(x, y), **scales)


@verifier_only("addbmm")
def _addbmm(bias: Node, x: Node, y: Node, **scales: Any) -> Node:
    return _with_bias(bias, c.squeeze(b.sum(x @ y, 0), 0), **scales)


@verifier_only("kron")
def _kron(x: Node, y: Node) -> Node:
    x, y = (c.with_rank(z, max(x.rank, y.rank)) for z in (x, y))
    outer = b.reshape(x, [n for size in x.shape for n in (size, 1)])
    inner = b.reshape(y, [n for size in y.shape for n in (1, size)])
    return b.reshape(outer * inner, map(operator.mul, x.shape, y.shape))


@verifier_only("linalg_cross")
def _cross(x: Node, y: Node, dim: int = -1) -> Node:
    if x.shape[dim] != 3 or y.shape[dim] != 3:
        raise ShapeError(f"a cross product needs axes of size 3: {x} and {y}")
    u, v = ([b.slice(z, dim, i, i + 1) for i in range(3)] for z in (x, y))
    return b.cat([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], dim)


verifier_only("_int_mm")(lambda x, y: b.cast(x, torch.int32) @ b.cast(y, torch.int32))
translates("mm.dtype bmm.dtype")(lambda x, y, dtype: matmul(b.cast(x, dtype), b.cast(y, dtype)))


@translates("tensordot")
def _tensordot(x: Node, y: Node, x_dims: Sequence[int], y_dims: Sequence[int]) -> Node:
    left, right = string.ascii_lowercase[: x.rank], list(string.ascii_uppercase[: y.rank])
    for i, j in zip(x_dims, y_dims, strict=True):
        right[j] = left[i]
    kept = "".join(label for label in (*left, *right) if (label in left) != (label in right))
    return einsum(f"{left},{''.join(right)}->{kept}", [x, y])


@translates("einsum")
def einsum(equation: str, operands: Sequence[Node], path: Any = None) -> Node:
    """Contract from left to right, with a matmul wherever two operands share a summed label."""
    terms, output = _parse(equation, operands)
    pending = [_distinct_labels(x, labels) for x, labels in zip(operands, terms, strict=True)]
    wide = {k for x, labels in pending for k, n in zip(labels, x.shape, strict=True) if n != 1}
    pending = [_without_broadcast(term, wide) for term in pending]
    result = pending.pop(0)
    while pending:
        other = pending.pop(0)
        result = _contract(result, other, output + "".join(labels for _, labels in pending))
    return _arranged(_summed(result, output), output)


def _parse(equation: str, operands: Sequence[Node]) -> tuple[list[str], str]:
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    # The axes that "..." stands for get Greek letters, which no equation can hold.
    spans = [x.rank - len(term) + len("...") for x, term in zip(operands, terms, strict=True)]
    most = max((n for n, term in zip(spans, terms, strict=True) if "..." in term), default=0)
    dots = "".join(chr(ord("α") + i) for i in range(most))
    if not arrow:
        output = "..." + "".join(sorted(k for k in left if k.isalpha() and left.count(k) == 1))
    terms = [term.replace("...", dots[most - n :]) for term, n in zip(terms, spans, strict=True)]
    if any(len(term) != x.rank for x, term in zip(operands, terms, strict=True)):
        raise ShapeError(f"the equation {equation!r} does not fit {list(operands)}")
    return terms, output.replace("...", dots)


def _distinct_labels(x: Node, labels: str) -> Labelled:
    """Take the diagonal wherever a label is repeated."""
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) != axis:
            x = c.squeeze(b.gather(x, c.positions(x.shape[first], first, x.rank), axis), axis)
            labels = labels[:axis] + labels[axis + 1 :]
    return x, labels


def _without_broadcast(term: Labelled, wide: set[str]) -> Labelled:
    x, labels = term
    axes = [axis for axis, k in enumerate(labels) if k in wide and x.shape[axis] == 1]
    return c.squeeze(x, axes), "".join(k for axis, k in enumerate(labels) if axis not in axes)


def _summed(term: Labelled, needed: str) -> Labelled:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    kept = "".join(label for label in labels if label in needed)
    return c.squeeze(b.sum(x, axes), axes) if axes else x, kept


def _arranged(term: Labelled, order: str) -> Node:
    """Permute to `order`, with an axis of size 1 for each label that the term lacks."""
    x, labels = term
    permuted = b.permute(x, [labels.index(k) for k in order if k in labels])
    return b.reshape(permuted, [x.shape[labels.index(k)] if k in labels else 1 for k in order])


def _contract(left: Labelled, right: Labelled, needed: str) -> Labelled:
    left, right = _summed(left, needed + right[1]), _summed(right, needed + left[1])
    inner = "".join(k for k in left[1] if k not in needed)
    batch = "".join(k for k in left[1] if k in right[1] and k in needed)
    rows = "".join(k for k in left[1] if k not in right[1])
    columns = "".join(k for k in right[1] if k not in left[1])
    if not inner or not rows + columns:
        order = left[1] + columns
        return _summed((_arranged(left, order) * _arranged(right, order), order), needed)
    size = {k: n for x, labels in (left, right) for k, n in zip(labels, x.shape, strict=True)}

    def matrices(term: Labelled, first: str, second: str) -> Node:
        x = _arranged(term, batch + first + second)
        groups = (x.shape[len(batch) :][: len(first)], x.shape[len(batch + first) :])
        return b.reshape(x, (*x.shape[: len(batch)], *map(product, groups)))

    result = matrices(left, rows, inner) @ matrices(right, inner, columns)
    return b.reshape(result, [size[k] for k in batch + rows + columns]), batch + rows + columns
