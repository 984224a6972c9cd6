"""The table from ATen operators to functions of nodes, and the helpers its entries share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.node import Node, Operand

Handler = TypeVar("Handler", bound=Callable[..., Any])

FUSIBLE: dict[str, Callable[..., Any]] = {}
"""Operators by name (`add`), or by name and overload (`max.dim`), which is looked up first."""
EXTENDED: dict[str, Callable[..., Any]] = {}
"""Operators whose translation states their meaning but is no way to compute them."""


class Unsupported(Exception):
    """An operation that has no translation into the IR. The message says why."""


def translates(names: str, *, extended: bool = False) -> Callable[[Handler], Handler]:
    """Register a function, which has the operator's signature, under space-separated names."""

    def register(handler: Handler) -> Handler:
        (EXTENDED if extended else FUSIBLE).update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def aligned(*operands: Operand) -> list[Any]:
    """Bring tensors to one rank, as broadcasting does. Numbers and rank 0 stay as they are."""
    ranked = [isinstance(x, Node) and x.rank for x in operands]
    return [c.with_rank(x, max(ranked)) if r else x for x, r in zip(operands, ranked, strict=True)]


def broadcasting(function: Callable[..., Node]) -> Callable[..., Node]:
    """Let an elementwise builder take operands of different ranks."""
    return lambda *operands: function(*aligned(*operands))


add, sub, mul, div = map(broadcasting, (b.add, b.sub, b.mul, b.div))
where = broadcasting(b.where)


def widened(x: Node) -> Node:
    """Return `x` in the dtype in which PyTorch's kernels compute with it."""
    return b.cast(x, torch.promote_types(x.dtype, torch.float32))


def converted(x: Node, dtype: torch.dtype | None) -> Node:
    """Apply an operator's optional `dtype` argument."""
    return x if dtype is None else b.cast(x, dtype)
