"""Follow the global state that a graph switches as it runs: autocast, autograd, `torch.func`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.amp import autocast_mode

from coda_algebra.capture.fragments import BOOKKEEPING, Fragment
from coda_algebra.capture.values import op_name

_SWITCH = Fragment(reason="it changes how later calls run", ordered=True)
_TRANSFORMED = Fragment(reason="it runs under a `torch.func` transform", ordered=True)
# Each takes its setter's arguments, without the last, which is the new value.
_GETTERS: dict[Any, Any] = {
    torch._C._set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
}


def calls_in_mode(graph: fx.Graph) -> Iterator[tuple[fx.Node, Fragment | None]]:
    """Yield each call while the state it runs in is set, with its fragment if that decides it.

    Regions may move across an autocast block, because their casts are explicit.
    """
    transforms = 0
    with contextlib.ExitStack() as restore:
        autocasts: list[contextlib.ExitStack] = []
        for node in [node for node in graph.nodes if node.op.startswith("call")]:
            target: Any = node.target
            name, args = op_name(node), node.args
            if target is autocast_mode._enter_autocast:
                autocasts.append(restore.enter_context(contextlib.ExitStack()))
                autocasts[-1].enter_context(torch.autocast(*args))
                yield node, BOOKKEEPING
            elif target is autocast_mode._exit_autocast:
                autocasts.pop().close()
                yield node, BOOKKEEPING
            elif target in _GETTERS:
                previous = (*args[:-1], _GETTERS[target](*args[:-1]))
                restore.callback(functools.partial(target, *previous))
                target(*args)
                yield node, _SWITCH
            elif name == "_log_api_usage_once":
                yield node, BOOKKEEPING
            else:
                transforms += _transforms_entered(name)
                yield node, _TRANSFORMED if transforms else None


def _transforms_entered(name: str) -> int:
    """Return 1 for a call that enters a `torch.func` transform, and -1 for one that leaves it."""
    if "autocast" in name:
        return 0
    if name.endswith("increment_nesting"):
        return 1
    return -1 if name.endswith("decrement_nesting") else 0
