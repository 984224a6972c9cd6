"""Run a function under Dynamo, with our settings in force while it traces and at no other time."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo

from coda_algebra.capture.errors import explained

_serial = itertools.count()


def traced(
    function: Callable[..., Any], compiler: Callable[..., Any], *, fullgraph: bool = False
) -> Callable[..., Any]:
    """Return `function` under Dynamo, with traces and settings that no other function shares."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo keeps its traces on the code object, and what it learns about sizes under its name.
    entry.__code__ = entry.__code__.replace(co_name=f"entry_{next(_serial)}")
    optimize: Any = torch._dynamo.optimize(compiler, nopython=fullgraph)
    if hasattr(optimize, "callback"):  # it has none where Dynamo is turned off
        optimize.callback = _with_our_settings(optimize.callback)
    optimized = optimize(entry)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        try:
            return optimized(*args, **kwargs)
        except torch._dynamo.exc.TorchRuntimeError as error:
            raise explained(error) from None

    return run


def _with_our_settings(trace_frame: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap what Dynamo calls for a frame that has no trace yet, so that other calls pay nothing."""

    @functools.wraps(trace_frame)
    def trace(*args: Any, **kwargs: Any) -> Any:
        with _settings(), _without_fake_tracebacks(), without_garbage_collection():
            return trace_frame(*args, **kwargs)

    return trace


def _settings() -> Any:
    config: Any = torch._dynamo.config
    return config.patch(
        skip_nnmodule_hook_guards=False,  # notice hooks that are added after the first call
        optimize_ddp=False,  # regions release gradients layer by layer without cuts inside one
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # else its layers would run untraced
        recompile_limit=max(64, config.recompile_limit),  # modes x masks x (1 token or many)
        record_runtime_overhead=False,  # a mark for the profiler, which each call would pay for
        ignore_logging_functions=_WithNotices(config.ignore_logging_functions),
    )


class _WithNotices(set[Any]):
    """Also holds methods such as `Logger.warning_once`, which would break the graph each time."""

    def __contains__(self, function: object) -> bool:
        name = getattr(function, "__name__", "")
        is_notice = name.endswith("_once") and getattr(logging.Logger, name, None) is function
        return is_notice or super().__contains__(function)


@contextlib.contextmanager
def _without_fake_tracebacks() -> Iterator[None]:
    """A fake op that fails logs its own stack, which would bury the error that we raise."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    log = logging.getLogger("torch._subclasses.fake_tensor")
    log.addFilter(has_no_traceback)
    try:
        yield
    finally:
        log.removeFilter(has_no_traceback)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Tracing and planning make many live objects, which the collector would keep scanning."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
