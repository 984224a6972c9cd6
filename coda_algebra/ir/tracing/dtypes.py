"""The dtypes that the user's PyTorch calls give, in a trace and in a real call.

On integers and booleans an operator may truncate or saturate where its formula does not, for
values that no sample has. Its result then has another dtype than the formula's, at any values.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from coda_algebra.ir.tracing.paths import unwatched
from coda_algebra.ir.tracing.source import position, user_frame


class ResultDtypes(TorchFunctionMode):
    """`found` maps each call, known by its place and its operands' dtypes, to its results'."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Any, set[Hashable]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        with unwatched(), torch._C.DisableTorchFunction():
            if (dtypes := _dtypes(result)) and (frame := user_frame()):
                call = position(frame), frame.f_lasti, func, _dtypes((args, kwargs))
                self.found.setdefault(call, set()).add(dtypes)
        return result


def _dtypes(values: Any) -> tuple[Hashable, ...]:
    """All floats count as one, since casts between them are identities."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return tuple(float if x.dtype.is_floating_point else x.dtype for x in tensors)


def mistyped(real: Mapping[Any, set[Hashable]], traced: Mapping[Any, set[Hashable]]) -> str | None:
    """The first line at which a real call gives a dtype that the trace does not, if any."""
    return next((call[0] for call, x in real.items() if not x <= traced.get(call, x)), None)
