"""A term that is constant along each row, such as a mean, leaves sums and GEMMs."""

from __future__ import annotations

from collections.abc import Mapping

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.rules.kinds import Identity
from coda_algebra.rules.matching import row_sum, width

_SHIFTED = {"x": "M K", "t": "M 1"}


def affine_parts(variables: Mapping[str, Node]) -> list[Node | None]:
    """The shift, gain, scale and bias of `r * (x + t) * g + b`. Any of them may be missing."""
    return [variables.get(name) for name in ("t", "g", "r", "b")]


def _affine(x: Node, t: Node | None, g: Node | None, r: Node | None, b: Node | None) -> Node:
    x = x + t if t else x
    x = x * g if g else x
    x = r * x if r else x
    return x + b if b else x


def _normalized(x: Node, w: Node, **parts: Node) -> Node:
    return _affine(x, *affine_parts(parts)) @ w


def _deferred(x: Node, w: Node, **parts: Node) -> Node:
    """`r * ((x * g) @ w + t * (g @ w)) + b @ w`.

    Only `r` and `t` take their gradients from that form, which has them ready a GEMM early. The
    others take theirs from the product as it was, where no large terms have to cancel.
    """
    t, g, r, b = affine_parts(parts)
    unscaled_bias = b / ir.detach(r) if b and r else b
    original = _affine(x, t and ir.detach(t), g, None, unscaled_bias) @ w
    result = ir.detach((x * g if g else x) @ w) + (original - ir.detach(original))
    if t:
        gain = g or ir.full((1, x.shape[1]), 1, x.dtype)
        result = result + t * ir.detach(gain @ w)
    return _affine(result, None, None, r, b and ir.detach(b @ w))


ROW_SHIFT = Identity(
    name="row shift",
    effect="a norm's mean and bias become rank-one terms in the next GEMM's epilogue",
    before=_normalized,
    after=_deferred,
    shapes=_SHIFTED | {"r": "M 1", "g": "1 K", "b": "1 K", "w": "K N"},
    forms=[
        *(f"x w t {rest}" for rest in ("g r b", "g r", "r b", "r", "g b", "g", "b", "")),
        "x w r b",
    ],
    needs_range=True,
)

SHIFT_BEFORE_SCALE = Identity(
    name="shift before a scale",
    effect="a row scale is applied after a row shift, so that both can be deferred",
    before=lambda r, x, t: r * x + t,
    after=lambda r, x, t: r * (x + t / r),
    shapes=_SHIFTED | {"r": "M 1"},
    needs_range=True,
)

CANCELLATION = Identity(
    name="cancellation",
    effect="a term that only carried a gradient is dropped",
    before=lambda x, y: x + (y - y),
    after=lambda x, y: x,
    shapes={"x": "M N", "y": "M N"},
)

SHIFTED_SUM = Identity(
    name="sum of a shifted row",
    effect="the sum no longer waits for the shift",
    before=lambda x, t: row_sum(x + t),
    after=lambda x, t: row_sum(x) + t * width(x),
    shapes=_SHIFTED,
)

SHIFTED_SQUARES = Identity(
    name="squares of a shifted row",
    effect="a variance no longer waits for the mean",
    before=lambda x, t: row_sum((x + t) ** 2),
    after=lambda x, t: row_sum(x**2) + t * (row_sum(x) * 2 + t * width(x)),
    shapes=_SHIFTED,
    needs_range=True,
)

NONNEGATIVE_SQUARES = Identity(
    name="squares are not negative",
    effect="a variance is clamped, in case rounding takes its expanded form below zero",
    before=lambda x: row_sum(x**2),
    after=lambda x: ir.maximum(row_sum(x**2), 0),
    shapes={"x": "M K"},
    needs_range=True,
)
