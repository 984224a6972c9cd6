"""Remembering what tracing refused, in case the function catches the error and goes on.

At real sizes there would be no error, so the path that it then takes is not the function's.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_REFUSALS: ContextVar[list[Exception]] = ContextVar("refusals")


def may_refuse[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Make any error of `function` end the trace that it happens in."""

    @functools.wraps(function)
    def remembering(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            _REFUSALS.get([]).append(error)
            raise

    return remembering


@contextlib.contextmanager
def refusals_raised() -> Iterator[None]:
    """Raise the first refusal within the block, if the block ends as though there were none."""
    refusals: list[Exception] = []
    token = _REFUSALS.set(refusals)
    try:
        yield
    finally:
        _REFUSALS.reset(token)
    if refusals:
        raise refusals[0]
