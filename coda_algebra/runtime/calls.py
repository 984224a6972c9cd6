"""PyTorch's ops as a replay calls them: on tensors that it lists, and into memory that it gives."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from coda_algebra.lower.device.copying import copied_into

aten = torch.ops.aten

Writer = Callable[..., Any]
"""Takes an op's tensor operands, and then the tensor for its result."""


def writer(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Writer | None:
    """None unless the op has one result, and its tensors come ahead of its other arguments."""
    if op in (aten.clone.default, aten._to_copy.default):
        return lambda source, result: copied_into(result, source)
    if op is aten.copy_.default:
        return lambda target, source, _: copied_into(target, source)
    if op is aten.mm.default:
        return lambda left, right, result: torch.mm(left, right, out=result)
    if op is aten.full.default:
        return lambda result: result.fill_(args[1])
    if (into := _with_out(op)) is None:
        return None
    if op is aten.cat.default:
        axis = args[1:]
        return lambda *tensors: into(tensors[:-1], *axis, out=tensors[-1])
    rest = [*itertools.dropwhile(torch.is_tensor, args)]
    if operands([*rest, *kwargs.values()]):
        return None
    return lambda *tensors: into(*tensors[:-1], *rest, **kwargs, out=tensors[-1])


def operands(args: Sequence[Any]) -> list[Tensor]:
    """The tensors among the arguments, and in their lists."""
    listed = (x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg]))
    return [x for x in listed if isinstance(x, Tensor)]


@functools.cache
def _with_out(op: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments, and `out`."""
    wanted = [(x.name, str(x.type)) for x in op._schema.arguments] + [("out", "Tensor")]
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    same = (x for x in overloads if [(a.name, str(a.type)) for a in x._schema.arguments] == wanted)
    return None if op._schema.is_mutable else next(same, None)
