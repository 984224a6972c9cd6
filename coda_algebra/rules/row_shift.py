"""A term that is constant along each row, such as a mean, leaves sums and GEMMs."""

from __future__ import annotations

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.rules.kinds import Identity
from coda_algebra.rules.matching import row_sum, width

_SHIFTED = {"x": "M K", "t": "M 1"}
_SHAPES = _SHIFTED | {"r": "M 1", "g": "1 K", "b": "1 K", "w": "K N"}


def _affine(x: Node, t: Node | None, g: Node | None) -> Node:
    x = x + t if t else x
    return x * g if g else x


def _normalized(
    r: Node, x: Node, w: Node, t: Node | None = None, g: Node | None = None, b: Node | None = None
) -> Node:
    scaled = r * _affine(x, t, g)
    return (scaled + b if b else scaled) @ w


def _deferred(
    r: Node, x: Node, w: Node, t: Node | None = None, g: Node | None = None, b: Node | None = None
) -> Node:
    """`r * ((x * g) @ w + t * (g @ w)) + b @ w`.

    Only `r` and `t` take their gradients from that form, which has them ready a GEMM early. The
    others take theirs from the product as it was, where no large terms have to cancel.
    """
    operand = _affine(x, t and ir.detach(t), g)
    original = (operand + b / ir.detach(r) if b else operand) @ w
    result = ir.detach(_affine(x, None, g) @ w) + (original - ir.detach(original))
    if t:
        result = result + t * ir.detach((g or ir.full((1, x.shape[1]), 1, x.dtype)) @ w)
    return r * result + ir.detach(b @ w) if b else r * result


def _deferral(name: str, variables: str) -> Identity:
    return Identity(
        name=name,
        effect="a norm's mean and bias become rank-one terms in the next GEMM's epilogue",
        before=_normalized,
        after=_deferred,
        shapes={name: _SHAPES[name] for name in variables.split()},
        needs_range=True,
    )


ROW_SHIFT_AND_BIAS = _deferral("row shift and bias", "r x t g b w")
ROW_SHIFT = _deferral("row shift", "r x t g w")
BARE_ROW_SHIFT = _deferral("row shift without a gain", "r x t w")
OPERAND_BIAS = _deferral("bias through a GEMM", "r x b w")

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
