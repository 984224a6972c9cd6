"""Run nodes in PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from coda_algebra.ir.node import Node, topological
from coda_algebra.ir.primitives import PRIMITIVES, Call
from coda_algebra.ir.sizes import Sizes


def _computed_in(node: Node, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype is not None and node.dtype.is_floating_point else node.dtype


def apply(
    node: Node,
    tensors: Sequence[Tensor],
    sizes: Sizes | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Compute one node from its operands' values.

    With `dtype`, a float result has that dtype instead of the node's. A float constant comes as
    a rank-0 float64 tensor, so that it acts as a Python number does and is not rounded first.
    """
    call = Call(node, sizes or {}, _computed_in(node, dtype), device)
    result = PRIMITIVES[node.op].meaning(call, *tensors)
    return result if node.op == "const" else result.to(call.dtype)


def evaluate(
    outputs: Iterable[Node],
    values: Mapping[Any, Tensor],
    sizes: Sizes | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """Compute the outputs. `values` maps input names, or any nodes, to tensors.

    A symbol that is the whole size of some given axis need not be in `sizes`. With `dtype`,
    every float is computed in that dtype.
    """
    roots = tuple(outputs)
    order = topological(roots, stop=values)
    known: dict[Node, Tensor] = {}
    found: dict[Any, int] = {}
    for node in order:
        given = values.get(node, values.get(node.attrs[0]) if node.op == "input" else None)
        if given is not None:
            known[node] = given if dtype is None else given.to(_computed_in(node, dtype))
            axes = zip(node.shape, given.shape, strict=True)
            found.update({size: n for size, n in axes if isinstance(size, sympy.Symbol)})
    found.update(sizes or {})
    device = next((tensor.device for tensor in values.values() if tensor.ndim), None)
    pending = [node for node in order if node not in known]
    uses = Counter([*roots, *(x for node in pending for x in node.inputs)])
    for node in pending:
        operands = [known[x] for x in node.inputs]
        known[node] = apply(node, operands, found, dtype=dtype, device=device)
        for x in node.inputs:
            uses[x] -= 1
            if not uses[x]:
                del known[x]
    return tuple(
        known[n].to(_computed_in(n, dtype)) if n.op == "const" else known[n] for n in roots
    )
