"""A term that is constant along each row, such as a mean, leaves sums and GEMMs."""

from __future__ import annotations

from coda_algebra import ir
from coda_algebra.rules.matching import row_sum, width
from coda_algebra.rules.kinds import Identity

_SHIFTED = {"x": "M K", "t": "M 1"}

ROW_SHIFT = Identity(
    name="row shift",
    effect="a norm's mean becomes a rank-one term in the next GEMM's epilogue",
    before=lambda x, t, g, w: ((x + t) * g) @ w,
    after=lambda x, t, g, w: (x * g) @ w + t * (g @ w),
    shapes=_SHIFTED | {"g": "1 K", "w": "K N"},
    needs_range=True,
)

ROW_SHIFT_WITHOUT_GAIN = Identity(
    name="row shift without a gain",
    effect=ROW_SHIFT.effect,
    before=lambda x, t, w: (x + t) @ w,
    after=lambda x, t, w: x @ w + t * (ir.full((1, w.shape[0]), 1, w.dtype) @ w),
    shapes=_SHIFTED | {"w": "K N"},
    needs_range=True,
)

OPERAND_BIAS = Identity(
    name="bias through a GEMM",
    effect="a bias on the operand becomes a bias on the result, and uncovers the row scale",
    before=lambda x, b, w: (x + b) @ w,
    after=lambda x, b, w: x @ w + b @ w,
    shapes={"x": "M K", "b": "1 K", "w": "K N"},
    needs_range=True,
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
