"""`compile`, and the backend that it shares with `torch.compile`."""

from __future__ import annotations

import functools
import inspect
import itertools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch._dynamo
from torch import fx, nn

from coda_algebra.capture.errors import CaptureWarning, explained
from coda_algebra.capture.fusion import Options, fuse
from coda_algebra.capture.twin import twin_of

Target = TypeVar("Target", bound=Callable[..., Any])

_serial = itertools.count()
_FAKES_LOG = logging.getLogger("torch._subclasses.fake_tensor")


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The `"coda"` backend of `torch.compile`. Its one option is `defer`, as in `compile`."""
    unknown = set(options or ()) - {"defer"}
    if unknown:
        raise ValueError(f"the coda backend has one option, 'defer', but got {sorted(unknown)}")
    return lower(module, Options(**options or {}))


if "coda" not in torch.compiler.list_backends():  # an installed package has an entry point
    torch._dynamo.register_backend(backend, name="coda")  # type: ignore[arg-type]


def lower(module: fx.GraphModule, options: Options) -> Callable[..., Any]:
    try:
        fused = fuse(module, for_graph(module, options))
        forward = fx.GraphModule(module, fused.graph).forward
    except Exception as error:
        warnings.warn(f"a graph runs unfused, as capturing it failed: {error!r}", CaptureWarning, 1)
        return module.forward
    prepare = functools.cache(fused.prepare)  # not here, where Dynamo would wrap its errors

    def run(*inputs: Any) -> Any:
        prepare()
        return forward(*inputs)

    return run


def for_graph(module: fx.GraphModule, options: Options) -> Options:
    """Defer nothing ahead of a graph break: the next graph would have to trace the stand-in."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return Options(
        options.defer and reason is not None and not reason.graph_break, options.arguments
    )


def argument_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class _WithNotices(set[Any]):
    """Also holds methods such as `Logger.warning_once`, which would break the graph each time."""

    def __contains__(self, function: object) -> bool:
        name = getattr(function, "__name__", "")
        is_notice = name.endswith("_once") and getattr(logging.Logger, name, None) is function
        return is_notice or super().__contains__(function)


def _settings() -> Callable[[], Callable[[], None]]:
    """Return a function that applies our Dynamo settings, and returns one that undoes them."""
    config: Any = torch._dynamo.config
    return config._make_closure_patcher(
        skip_nnmodule_hook_guards=False,  # notice hooks that are added after the first call
        optimize_ddp=False,  # regions release gradients layer by layer without cuts inside one
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # else its layers would run untraced
        recompile_limit=max(64, config.recompile_limit),  # modes x masks x (1 token or many)
        ignore_logging_functions=_WithNotices(config.ignore_logging_functions),
    )


def _not_a_traceback(record: logging.LogRecord) -> bool:
    """A fake op that fails logs its own stack, which would bury the error that we raise."""
    return not record.exc_info


def traced(
    function: Callable[..., Any], compiler: Callable[..., Any], **flags: Any
) -> Callable[..., Any]:
    """Return `function` under Dynamo, with traces and settings that no other function shares."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo keeps its traces on the code object, and what it learns about sizes under its name.
    entry.__code__ = entry.__code__.replace(co_name=f"entry_{next(_serial)}")
    apply_settings = _settings()
    optimized = torch.compile(entry, backend=compiler, **flags)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        restore = apply_settings()
        _FAKES_LOG.addFilter(_not_a_traceback)
        try:
            return optimized(*args, **kwargs)
        except torch._dynamo.exc.TorchRuntimeError as error:
            raise explained(error) from None
        finally:
            _FAKES_LOG.removeFilter(_not_a_traceback)
            restore()

    return run


def compile(target: Target, *, defer: bool = True) -> Target:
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
    return traced(function, lambda module, example_inputs: lower(module, options))
