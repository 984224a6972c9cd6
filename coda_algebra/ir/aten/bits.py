"""Bitwise ATen operators on integers, with a constant for one operand, as arithmetic."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten import pointwise  # noqa: F401 (it registers the boolean operators)
from coda_algebra.ir.aten.registry import FUSIBLE, Unsupported, verifier_only
from coda_algebra.ir.aten.rounding import floor_divide, remainder
from coda_algebra.ir.node import Node


def _masked(x: Node, mask: int) -> Node:
    """`x & mask`, run of set bits by run. In two's complement that holds for negative `x` too."""
    if mask < 0:
        return x - _masked(x, ~mask)
    runs = (run.span() for run in re.finditer("1+", f"{mask:b}"[::-1]))
    parts = (remainder(floor_divide(x, 2**low), 2 ** (high - low)) * 2**low for low, high in runs)
    return sum(parts, x * 0)


def _shift(x: Node, bits: int) -> int:
    if not 0 <= bits < torch.iinfo(x.dtype).bits - 1:
        raise Unsupported(f"a shift of {x.dtype} by {bits} bits")
    return 1 << bits


def _shifted_right(x: Node, bits: Node) -> Node:
    """By a tensor. A shift that is out of range is an index that is, and gets its condition."""
    dtype = b.result_dtype(x, bits)
    powers = b.cat([c.full([1], 1 << n, dtype) for n in range(torch.iinfo(dtype).bits - 1)], 0)
    divisors = b.reshape(b.gather(powers, b.reshape(bits, [-1]), 0), bits.shape)
    return b.cast(floor_divide(x, divisors), dtype)


def _register(names: str, function: Callable[[Node, int], Node], by_tensor: Any = None) -> None:
    on_booleans = FUSIBLE.get(names.split()[0])

    @verifier_only(names)
    def handler(x: Any, y: Any) -> Any:
        if on_booleans and b.result_dtype(x, y) == torch.bool:
            return on_booleans(x, y)
        if by_tensor and isinstance(x, Node) and isinstance(y, Node):
            return by_tensor(x, y)
        if not (isinstance(x, Node) and b.is_integer(x.dtype) and isinstance(y, int)):
            raise Unsupported("a bitwise operator on integers needs a number on its right")
        if not torch.iinfo(x.dtype).min <= y <= torch.iinfo(x.dtype).max:
            raise Unsupported(f"{y} does not fit {x.dtype}")
        return function(x, y)


_register("bitwise_and __and__", _masked)
_register("bitwise_or __or__", lambda x, mask: x + mask - _masked(x, mask))
_register("bitwise_xor __xor__", lambda x, mask: x + mask - 2 * _masked(x, mask))
_register("bitwise_left_shift __lshift__", lambda x, bits: x * _shift(x, bits))
_register(
    "bitwise_right_shift __rshift__",
    lambda x, bits: floor_divide(x, _shift(x, bits)),
    _shifted_right,
)
verifier_only("bitwise_not")(lambda x: b.logical_not(x) if x.dtype == torch.bool else -x - 1)
