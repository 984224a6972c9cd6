"""`compile`, and the backend that it shares with `torch.compile`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch._dynamo
from torch import fx, nn

from coda_algebra.capture.dynamo import traced, without_garbage_collection
from coda_algebra.capture.errors import CaptureWarning
from coda_algebra.capture.fusion import Options, fuse
from coda_algebra.capture.twin import twin_of


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The `"coda"` backend of `torch.compile`. Its one option is `defer`, as in `compile`."""
    unknown = set(options or ()) - {"defer"}
    if unknown:
        raise ValueError(f"the coda backend has one option, 'defer', but got {sorted(unknown)}")
    return _compile_graph(module, Options(**options or {}))


if "coda" not in torch.compiler.list_backends():  # an installed package has an entry point
    torch._dynamo.register_backend(backend, name="coda")  # type: ignore[arg-type]


def _compile_graph(module: fx.GraphModule, options: Options) -> Callable[..., Any]:
    try:
        with without_garbage_collection():
            fused = fuse(module, for_graph(module, options))
        forward = fx.GraphModule(module, fused.graph).forward
    except Exception as error:
        message = f"a graph runs unfused, as capturing it failed: {error!r}"
        warnings.warn(message, CaptureWarning, stacklevel=1)
        return module.forward

    is_prepared = False

    def run(*inputs: Any) -> Any:
        nonlocal is_prepared
        if not is_prepared:  # in the first call and not above, where Dynamo would wrap its errors
            with without_garbage_collection():
                fused.prepare()
            is_prepared = True
        return forward(*inputs)

    return run


def for_graph(module: fx.GraphModule, options: Options) -> Options:
    """Defer nothing ahead of a graph break: the next graph would have to trace the stand-in."""
    reason = getattr(module, "compile_subgraph_reason", None)
    is_last = reason is not None and not reason.graph_break
    return dataclasses.replace(options, defer=options.defer and is_last)


def argument_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def compile[Target: Callable[..., Any]](target: Target, *, defer: bool = True) -> Target:
    """Return a function or module that computes what `target` does, with fused kernels.

    A module's twin shares its parameters, buffers, hooks and attributes, and is an instance of its
    class; the module itself keeps running as before. With `defer`, logits that are returned beside
    a loss are computed only if they are read.
    """
    if not callable(target):
        raise TypeError(f"compile takes a function or a module, not {type(target).__name__}")
    if isinstance(target, nn.Module):
        return cast(Target, twin_of(target, functools.partial(_compile_function, defer=defer)))
    return cast(Target, _compile_function(target, defer))


def _compile_function(function: Callable[..., Any], defer: bool) -> Callable[..., Any]:
    options = Options(defer, argument_names(function))
    return traced(function, lambda module, example_inputs: _compile_graph(module, options))
