"""From TARGET to a function or module with example arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from coda_algebra import capture, ir
from coda_algebra.cli import blocks, console, depth, files, models
from coda_algebra.cli.errors import InputError
from coda_algebra.cli.settings import BUILT_IN, Settings
from coda_algebra.ir.tracing import default_dtype
from coda_algebra.proofs import ClaimError, parse_inputs
from coda_algebra.report import Plan

_HOW = (
    "give its arguments, as in --input x='M 4096', "
    "or name a function that returns (function or module, example arguments)"
)


class Target(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    training: bool
    layers: int = 0
    """The depth of a model whose config says all about its layers."""

    @property
    def arguments(self) -> list[Tensor]:
        return [x for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]

    @property
    def tensors(self) -> list[Tensor]:
        """The arguments and the parameters, each once."""
        held = self.function.parameters() if isinstance(self.function, nn.Module) else ()
        return list(dict.fromkeys([*self.arguments, *held]))

    def to(self, device: str | None, dtype: torch.dtype) -> Target:
        """Convert the arguments, and a module in place."""

        def moved(x: Tensor) -> Tensor:
            own = dtype if x.is_floating_point() else x.dtype
            return x.detach().to(device=device, dtype=own).requires_grad_(x.requires_grad)

        if isinstance(self.function, nn.Module):
            self.function.to(device=device, dtype=dtype)
        copies = {x: moved(x) for x in self.arguments}  # a tensor given twice stays one
        args, kwargs = pytree.tree_map_only(Tensor, copies.__getitem__, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)


def load(settings: Settings, device: str) -> Target:
    """Build the target on a device. Weights are random."""
    console.progress(f"loading {settings.target}")
    if settings.inputs and not settings.is_python:
        raise InputError("--input is for targets of the form file.py:name")
    if settings.target in BUILT_IN:
        target = _built(getattr(blocks, settings.target.replace("-", "_")), settings, device)
    elif settings.is_python:
        target = _from_file(settings, device)
    else:
        model, kwargs, layers = models.load(settings, device)
        target = Target(model, (), kwargs, settings.training, layers)
    if isinstance(target.function, nn.Module):
        target.function.train(settings.training)
    return target


def plan(target: Target) -> Plan:
    def traced() -> Plan:
        console.progress("tracing and planning")
        with torch.set_grad_enabled(target.training):
            return capture.plan(target.function, *target.args, **target.kwargs)

    try:
        return depth.extrapolated(target.function, target.layers, traced)
    except Exception as error:
        cause = str(error).partition("\n")[0]  # later lines name the device of every operand
        if "meta" in cause.lower():
            error.add_note("  the example inputs hold no values; --device cpu gives them some")
        raise


def _from_file(settings: Settings, device: str) -> Target:
    found = vars(files.run(settings.path))
    name = settings.name
    if name not in found:
        own = [k for k, x in found.items() if getattr(x, "__module__", "") == found["__name__"]]
        problem = f"{settings.path} has no {name!r}" if name else f"say {settings.path}:NAME"
        raise InputError(f"{problem}; it defines {', '.join(own) or 'no function or module'}")
    value, dtype = found[name], getattr(torch, settings.dtype)
    if isinstance(value, tuple):
        return _unpacked(value, settings).to(device, dtype)
    if not callable(value):
        raise InputError(f"{settings.target} is a {type(value).__name__}, not a function or module")
    if not settings.inputs:
        if isinstance(value, nn.Module | type):
            raise InputError(f"{settings.target} needs example inputs: {_HOW}")
        return _built(value, settings, device)
    if isinstance(value, type):
        wanted = inspect.signature(value).parameters
        with torch.device(device):
            value = value(**{key: x for key, x in settings.values.items() if key in wanted})
    return Target(value, (), _inputs(settings, device), settings.training).to(device, dtype)


def _built(builder: Callable[..., Any], settings: Settings, device: str) -> Target:
    """Call a builder with the options that it names. What it makes has their device and dtype."""
    dtype, wanted = getattr(torch, settings.dtype), inspect.signature(builder).parameters
    offered = {
        "tokens": settings.tokens, "batch": settings.sequences(), "dtype": dtype, "device": device,
    }  # fmt: skip
    for key, value in settings.values.items():
        if key not in wanted:
            others = ", ".join(x for x in wanted if x not in offered) or "none"
            raise InputError(f"{settings.target} has no setting {key!r}; it has: {others}")
        if builder.__module__ == blocks.__name__ and (type(value) is not int or value < 1):
            raise InputError(f"{key} must be a positive integer, not {value!r}")
    given = {key: value for key, value in offered.items() if key in wanted} | settings.values
    try:
        inspect.signature(builder).bind(**given)
    except TypeError as error:
        raise InputError(f"{settings.target} is {error}: {_HOW}") from None
    with torch.device(device), default_dtype(dtype):
        return _unpacked(builder(**given), settings)


def _unpacked(value: Any, settings: Settings) -> Target:
    match value:
        case (function, Mapping() as kwargs) if callable(function):
            return Target(function, (), kwargs, settings.training)
        case (function, [*args], Mapping() as kwargs) if callable(function):
            return Target(function, tuple(args), kwargs, settings.training)
        case (function, [*args]) | (function, *args) if callable(function) and args:
            return Target(function, tuple(args), {}, settings.training)
    kind = type(value).__name__
    raise InputError(f"{settings.target} gives a {kind}, not (function or module, arguments)")


def _inputs(settings: Settings, device: str) -> dict[str, Tensor]:
    """Tensors for `--input`. M counts the tokens, B the sequences and S their length."""
    try:
        signature = parse_inputs(settings.inputs, getattr(torch, settings.dtype))
    except ClaimError as error:
        raise InputError(str(error).splitlines()[0]) from None
    batch = settings.sequences()
    sizes = {"M": settings.tokens, "B": batch, "S": settings.tokens // batch} | settings.values
    known = {ir.symbol(name): size for name, size in sizes.items() if type(size) is int}

    def number(size: ir.Size) -> int:
        if missing := sorted(map(str, getattr(size, "free_symbols", set()) - known.keys())):
            raise InputError(f"the size {missing[0]} needs a value, as in --set {missing[0]}=4096")
        return ir.size_value(size, known)

    tensors = {}
    for name, node in zip(signature.names, signature.nodes, strict=True):
        shape, domain = [number(size) for size in node.shape], signature.domains[name]
        if node.dtype.is_floating_point:
            x = torch.randn(shape, device=device)
            if -1 not in domain.sign:
                x = x.abs() + 0.1
            # Weights are scaled as at initialisation, so that `bench` meets ordinary values.
            is_weight = len(shape) == 2 and not {"M", "B", "S"} & set(map(str, node.shape))
            tensors[name] = (x / shape[-1] ** 0.5 if is_weight else x).requires_grad_()
        else:
            limit = 2 if domain.limit is None else number(domain.limit)
            tensors[name] = torch.randint(limit, shape, device=device).to(node.dtype)
    return tensors
