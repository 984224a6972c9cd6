"""Translation of ATen operators, before or after dispatch, into the IR's primitives."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from coda_algebra.ir import build as b
from coda_algebra.ir import composites as c
from coda_algebra.ir.aten import (  # noqa: F401 (importing them fills the tables)
    backwards,
    bits,
    contractions,
    indexing,
    layout,
    losses,
    norms,
    ordering,
    pointwise,
    reductions,
    rounding,
)
from coda_algebra.ir.aten.registry import FUSIBLE, VERIFIER_ONLY, Unsupported, in_place
from coda_algebra.ir.node import Node
from coda_algebra.ir.sizes import UndecidedSize, as_size, floor_quotient, product

__all__ = ["Unsupported", "from_fx", "in_place", "literal", "translate"]

MAX_LITERAL_ELEMENTS = 256
_PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})


def handler_for(name: str, overload: str, verifying: bool = False) -> Callable[..., Any] | None:
    """Return the function that translates an operator, if there is one."""
    tables = (VERIFIER_ONLY, FUSIBLE) if verifying else (FUSIBLE,)
    keys = (f"{name}.{overload}", name)
    return next((table[key] for key in keys for table in tables if key in table), None)


def call(handler: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Apply a translation. Where and how a tensor is stored does not bear on its value."""
    if "out" in kwargs:
        raise Unsupported("an operator with `out=`")
    try:
        return handler(*args, **{k: v for k, v in kwargs.items() if k not in _PLACEMENT})
    except TypeError as error:
        raise Unsupported(f"these arguments have no translation ({error})") from error


def translate(
    target: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> Any:
    """Return `target(*args, **kwargs)` as a node or a tuple of nodes, or raise `Unsupported`.

    Nodes stand for tensors and `Size`s for SymInts. Result dtypes are eager PyTorch's. Operators
    that mutate an argument are unsupported, and devices are not modelled.
    """
    name = target.overloadpacket.__name__
    known = target.namespace in ("aten", "prims") and not target._schema.is_mutable
    handler = handler_for(name, target._overloadname) if known else None
    if handler is None:
        raise Unsupported(f"{target} has no translation into the IR")
    try:
        return call(handler, args, kwargs or {})
    except (Unsupported, UndecidedSize) as error:
        raise Unsupported(f"{target}: {error}") from error


def literal(tensor: torch.Tensor) -> Node:
    """Return a small constant tensor as a node."""
    if tensor.is_meta or tensor.is_complex() or tensor.numel() > MAX_LITERAL_ELEMENTS:
        raise Unsupported(
            f"a constant tensor must hold at most {MAX_LITERAL_ELEMENTS} real values; "
            "pass this one as an input"
        )
    values = tensor.flatten().tolist()
    if any(map(math.isnan, values)):
        raise Unsupported("a constant holds NaN")
    if len(set(values)) <= 1:
        return c.full(tensor.shape, values[0] if values else 0, tensor.dtype)
    return b.reshape(b.cat([c.full([1], v, tensor.dtype) for v in values], 0), tensor.shape)


_SIZE_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.sym_size.int: lambda x, dim: x.shape[dim],
    torch.ops.aten.sym_numel.default: lambda x: product(x.shape),
    operator.getitem: operator.getitem,
    operator.add: lambda x, y: as_size(x + y),
    operator.sub: lambda x, y: as_size(x - y),
    operator.mul: lambda x, y: as_size(x * y),
    operator.neg: lambda x: as_size(-x),
    operator.floordiv: floor_quotient,
    operator.truediv: operator.truediv,
    operator.pow: operator.pow,
    torch.sym_float: lambda x: x,
}


def _without_mutation(step: torch.fx.Node) -> Any:
    """An in-place update of a temporary that nothing else sees is the plain operator."""
    target: Any = step.target
    operand = step.args[0] if step.args else None
    if torch.Tag.inplace_view in target.tags or not isinstance(operand, torch.fx.Node):
        return target
    fresh = isinstance(operand.target, OpOverload) and not operand.target.is_view
    updated_before = "_." in str(operand.target)  # then it is whatever that update wrote to
    name = target.overloadpacket.__name__
    if name.endswith("_") and fresh and len(operand.users) == 1 and not updated_before:
        return getattr(getattr(torch.ops.aten, name[:-1], None), target._overloadname, target)
    return target


def from_fx(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Return the flattened outputs of an ATen graph, given a node or size per placeholder."""
    values: dict[torch.fx.Node, Any] = dict(
        zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    )
    for step in module.graph.nodes:
        args, kwargs = torch.fx.map_arg((step.args, step.kwargs), values.__getitem__)
        if step.op == "output":
            return tuple(torch.utils._pytree.tree_leaves(args))
        if step.op == "get_attr":
            values[step] = literal(operator.attrgetter(step.target)(module))
        elif step.target in _SIZE_FUNCTIONS:
            values[step] = _SIZE_FUNCTIONS[step.target](*args)
        elif step.target is torch.ops.aten._assert_tensor_metadata.default:
            continue
        elif isinstance(step.target, OpOverload):
            values[step] = translate(_without_mutation(step), args, kwargs)
        elif step.op != "placeholder":
            raise Unsupported(f"{step.target} is not an ATen operator")
    raise ValueError("the graph has no output")
