"""`plan`: trace a call as `compile` would, and report instead of running it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from coda_algebra.capture.compiling import argument_names, for_graph
from coda_algebra.capture.dynamo import traced
from coda_algebra.capture.fusion import Options, fuse
from coda_algebra.capture.twin import untwinned
from coda_algebra.planner import Region, Unfused, plan_region
from coda_algebra.report import Plan

Parts = list[Region | Unfused]


class _Traced(Exception):
    """Ends a call once the whole of it has been seen."""


def plan(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Return what `compile(target)` would run for these arguments. Meta tensors will do.

    Nothing is computed, unless the call cannot be traced as one graph: then it runs once in eager
    PyTorch, to find the graphs that follow each break.
    """
    if not callable(target):
        raise TypeError(f"plan takes a function or a module, not {type(target).__name__}")
    if isinstance(target, nn.Module):
        target = untwinned(target)
        target, args, kwargs = _on_one_device(target, args, kwargs)
    function = target.forward if isinstance(target, nn.Module) else target
    options = Options(arguments=argument_names(function))
    try:
        parts = _whole(target, args, kwargs, options)
    except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError):
        parts = _in_pieces(target, args, kwargs, options)
    return Plan(tuple(plan_region(part) if isinstance(part, Region) else part for part in parts))


def _whole(target: Callable[..., Any], args: Any, kwargs: Any, options: Options) -> Parts:
    parts: Parts = []

    def stop(*inputs: Any) -> None:
        raise _Traced

    def record(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        parts[:] = fuse(module, options).parts
        return stop

    with contextlib.suppress(_Traced):
        traced(target, record, fullgraph=True)(*args, **kwargs)
    return parts


def _in_pieces(target: Callable[..., Any], args: Any, kwargs: Any, options: Options) -> Parts:
    parts: Parts = []

    def record(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        found = fuse(module, for_graph(module, options)).parts

        def run(*inputs: Any) -> Any:
            parts.extend(found)
            return module.forward(*map(_expendable, inputs))

        return run

    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            traced(target, record)(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        if "meta tensor" in str(error):
            error.add_note("This code reads values, so plan it with real tensors.")
        raise
    return parts


def _expendable(value: Any) -> Any:
    """Copy what a graph might write to, such as a norm's running statistics."""
    return value.clone() if type(value) is Tensor else value


def _on_one_device(module: nn.Module, args: Any, kwargs: Any) -> tuple[nn.Module, Any, Any]:
    """If the weights or the arguments are meta tensors, stand meta tensors in for the others."""
    state = [*module.parameters(), *module.buffers()]
    given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not any(x.is_meta for x in state + given):
        return module, args, kwargs
    if not all(x.is_meta for x in state):
        module = copy.deepcopy(module, {id(x): _on_meta(x) for x in state})
    args, kwargs = pytree.tree_map_only(Tensor, _on_meta, (args, kwargs))
    return module, args, kwargs


def _on_meta(x: Tensor) -> Tensor:
    if x.is_meta:
        return x
    meta = torch.empty_like(x, device="meta", requires_grad=x.requires_grad)
    return nn.Parameter(meta, x.requires_grad) if isinstance(x, nn.Parameter) else meta
