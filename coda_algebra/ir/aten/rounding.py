"""ATen operators that round to whole numbers, all written as casts to an integer."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir.aten.registry import (
    add,
    div,
    mul,
    verifier_only,
)
from coda_algebra.ir.node import Node


@verifier_only("floor")
def _floor(x: Node) -> Node:
    if not x.dtype.is_floating_point:
        return x
    truncated = b.cast(b.cast(x, torch.int64), x.dtype)
    return truncated - b.cast(b.gt(truncated, x), x.dtype)


verifier_only("ceil")(lambda x: -_floor(-x))


@verifier_only("trunc")
def _trunc(x: Node) -> Node:
    return b.cast(b.cast(x, torch.int64), x.dtype)


verifier_only("frac")(lambda x: x - _trunc(x))


@verifier_only("round.default")
def _round(x: Node) -> Node:
    """To the nearest integer, and at a tie to the even one."""
    up = _floor(x + 0.5)
    return b.where(b.eq(up, x + 0.5), _floor(up / 2) * 2, up)


@verifier_only("floor_divide")
def floor_divide(x: Any, y: Any) -> Node:
    quotient = mul(b.cast(x, torch.float64), b.cast(y, torch.float64) ** -1)
    return b.cast(_floor(quotient), b.result_dtype(x, y))


@verifier_only("remainder")
def remainder(x: Any, y: Any) -> Node:
    return add(x, -mul(floor_divide(x, y), y))


@verifier_only("div.Tensor_mode div.Scalar_mode")
def _divide(x: Node, y: Any, rounding_mode: str | None = None) -> Node:
    result = div(x, y)
    if rounding_mode == "trunc":
        return b.cast(b.cast(result, torch.int64), b.result_dtype(x, y))
    return result if rounding_mode is None else floor_divide(x, y)


verifier_only("fmod")(lambda x, y: add(x, -mul(_divide(x, y, "trunc"), y)))
verifier_only("round.decimals")(
    lambda x, decimals: _round(x * Fraction(10) ** decimals) / Fraction(10) ** decimals
)
