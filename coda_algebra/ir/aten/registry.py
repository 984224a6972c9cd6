"""The table from ATen operators to functions of nodes, and the helpers its entries share."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.node import Node, Operand

FUSIBLE: dict[str, Callable[..., Any]] = {}
"""Operators by name (`add`), or by name and overload (`max.dim`), which is looked up first."""
VERIFIER_ONLY: dict[str, Callable[..., Any]] = {}
"""Operators whose translation states their meaning but is no way to compute them."""


_ARBITRARY = itertools.count()


class Unsupported(Exception):
    """An operation that has no translation into the IR. The message says why."""


def _registered_in[Handler: Callable[..., Any]](
    table: dict[str, Any], names: str
) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def translates[Handler: Callable[..., Any]](names: str) -> Callable[[Handler], Handler]:
    """Register a function, which has the operator's signature, under space-separated names."""
    return _registered_in(FUSIBLE, names)


def verifier_only[Handler: Callable[..., Any]](names: str) -> Callable[[Handler], Handler]:
    """Likewise, for an operator that plans leave to PyTorch."""
    return _registered_in(VERIFIER_ONLY, names)


def aligned(*operands: Operand) -> list[Any]:
    """Bring tensors to one rank, as broadcasting does. Numbers and rank 0 stay as they are."""
    rank = max((x.rank for x in operands if isinstance(x, Node)), default=0)
    return [c.with_rank(x, rank) if isinstance(x, Node) and x.rank else x for x in operands]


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


def in_place(value: Node, dtype: torch.dtype) -> Node:
    """An operator's result, as its in-place form leaves it in a tensor of this dtype."""
    if not torch.can_cast(value.dtype, dtype):  # PyTorch truncates the operands instead
        raise Unsupported(f"in place on {dtype}, this op does not follow its formula")
    return b.cast(value, dtype)


def arbitrary(what: str, like: Node) -> Node:
    """A value that PyTorch leaves open, as an extra input: a proof must hold whatever it is."""
    return b.input(f"{what} {next(_ARBITRARY)}", like.shape, like.dtype)
