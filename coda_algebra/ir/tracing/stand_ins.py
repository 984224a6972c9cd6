"""Stand-ins for the Python functions that would not treat a symbolic size as the integer it is."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import sympy
import torch

from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.tracing.refusals import may_refuse
from coda_algebra.ir.tracing.source import is_users
from coda_algebra.ir.tracing.symbolic import SYMBOLIC, Number, from_torch
from coda_algebra.ir.tracing.tensor import Traced

_LEN, _HASH = builtins.len, torch.SymInt.__hash__
_MATH = {"sqrt": math.sqrt, "log": math.log}


def _called_by_user() -> bool:
    return is_users(sys._getframe(2))


def _math(name: str, x: Any, *rest: Any) -> Any:
    if isinstance(x, SYMBOLIC) and not rest:
        return torch.SymFloat(Number(getattr(sympy, name)(from_torch(x)), float))  # type: ignore[arg-type]
    return _MATH[name](x, *rest)


def _len(x: Any, /) -> Any:
    return x.shape[0] if type(x) is Traced and _called_by_user() and x.ndim else _LEN(x)


def _hash(size: torch.SymInt) -> int:
    is_key = isinstance(size.node, Number) and _called_by_user()
    return hash(int(size)) if is_key else _HASH(size)


def _attribute(size: torch.SymInt, name: str) -> Any:
    """`isinstance(size, int)` asks for `__class__`, and must be true as it is at real sizes."""
    if name == "__class__" and isinstance(size.node, Number) and _called_by_user():
        return int
    return object.__getattribute__(size, name)


@may_refuse
def _refuse_text(what: str) -> NoReturn:
    raise Unsupported(f"{what} is turned into text, which a trace cannot follow")


def _size_as_text(size: Any) -> str:
    """PyTorch puts sizes into its messages, but the user's code might read the digits."""
    return _refuse_text("a size") if _called_by_user() else str(size.node._graph_repr())


_STAND_INS: dict[tuple[Any, str], Any] = {
    **{(math, name): functools.partial(_math, name) for name in _MATH},
    **{(kind, "__repr__"): _size_as_text for kind in SYMBOLIC},
    (Traced, "__repr__"): lambda tensor: _refuse_text("a tensor"),
    (torch.SymInt, "__hash__"): _hash,
    (torch.SymInt, "__getattribute__"): _attribute,
    (builtins, "len"): _len,
}


@contextlib.contextmanager
def sizes_as_integers() -> Iterator[None]:
    """Put the stand-ins in place, for the whole process."""
    with contextlib.ExitStack() as stack:
        for (owner, name), stand_in in _STAND_INS.items():
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield
