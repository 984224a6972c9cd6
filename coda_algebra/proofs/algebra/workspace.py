"""What one attempt at a proof keeps: its deadline, its effort, its atoms and its memo tables."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


class GaveUp(Exception):
    """The proof passed a limit of time or size."""


class Undefined(Exception):
    """A term is undefined everywhere, as 1/0 is."""


class Effort(enum.IntEnum):
    """How far functions are taken apart. More proves more, and makes larger polynomials."""

    WHOLE = 0
    """Activations, clamps and maxima stay whole."""
    EXPANDED = 1
    """Activations are written in exp, clamps as cases, and cases move out of functions."""
    FACTORED = 2
    """Maxima are written as cases too, and polynomials are factored."""


@dataclass
class Workspace:
    """The atoms and memo tables of one attempt at a proof."""

    deadline: float = math.inf
    effort: Effort = Effort.WHOLE
    least_size: int = 1
    """What every size symbol is at least. Proofs are for 1."""
    atoms: dict[Hashable, Any] = field(default_factory=dict)
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def active(self) -> Iterator[Workspace]:
        token = _WORKSPACE.set(self)
        try:
            yield self
        finally:
            _WORKSPACE.reset(token)


_WORKSPACE: ContextVar[Workspace] = ContextVar("workspace")
workspace = _WORKSPACE.get


def check_time(deadline: float | None = None) -> None:
    """Give up past a deadline, by default the workspace's."""
    if time.monotonic() > (workspace().deadline if deadline is None else deadline):
        raise GaveUp("the time limit was reached")


def share_of(deadline: float, fraction: float) -> float:
    """The deadline for a step that may take this fraction of the time that is left."""
    return deadline - (1 - fraction) * max(0.0, deadline - time.monotonic())


def memoized[Function: Callable[..., Any]](function: Function) -> Function:
    """Remember results for as long as the workspace lives."""

    @functools.wraps(function)
    def remembering(*args: Hashable) -> Any:
        memo, key = workspace().memo, (function, *args)
        if key not in memo:
            check_time()
            memo[key] = function(*args)
        return memo[key]

    return remembering  # type: ignore[return-value]
