"""A second handle on a module, which differs from it only in its `forward`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class _OwnForward:
    """Keeps a twin's `forward` out of the shared attributes, even when a library replaces it."""

    def __init__(self, plain: Callable[..., Any]) -> None:
        self.plain = plain

    def __get__(self, twin: Any, owner: type | None = None) -> Callable[..., Any]:
        return self.plain if twin is None else twin._twin_forward

    def __set__(self, twin: Any, forward: Callable[..., Any]) -> None:
        object.__setattr__(twin, "_twin_forward", forward)


@functools.cache
def _twin_class(base: type[nn.Module]) -> type:
    """Return a subclass whose own state is in slots, as its `__dict__` is another module's."""
    members = {
        "__slots__": ("_twin_forward", "_twin_module", "_twin_wrap"),
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "forward": _OwnForward(base.forward),
        "_replicate_for_data_parallel": lambda twin: untwinned(twin)._replicate_for_data_parallel(),
        # Equality makes the twin find what libraries keep in dictionaries keyed by the module.
        "__eq__": lambda twin, other: other is twin or other is twin._twin_module,
        "__hash__": lambda twin: hash(twin._twin_module),
        "__reduce_ex__": lambda twin, _: (twin_of, (twin._twin_module, twin._twin_wrap)),
        "__deepcopy__": lambda twin, memo: twin_of(
            copy.deepcopy(twin._twin_module, memo), twin._twin_wrap
        ),
    }
    return type(base.__name__, (base,), members)


def untwinned(module: nn.Module) -> nn.Module:
    return getattr(module, "_twin_module", module)


def twin_of(module: nn.Module, wrap: Wrapper) -> nn.Module:
    """Return a module with the very attributes of `module`, whose `forward` is wrapped."""
    module = untwinned(module)
    twin: Any = object.__new__(_twin_class(type(module)))  # type: ignore[arg-type]
    state = {"__dict__": module.__dict__, "_twin_module": module, "_twin_wrap": wrap}
    for name, value in state.items():
        object.__setattr__(twin, name, value)
    twin.forward = wrap(module.forward)
    return twin
