"""Tracing a Python function of tensors into the IR, at symbolic sizes.

The function runs on tensors that hold nodes. PyTorch's own autograd runs above them, so
`torch.autograd.grad`, `torch.func` and custom `autograd.Function`s trace as they execute.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import sympy
import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from coda_algebra.ir import aten, build
from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.aten.layout import expand
from coda_algebra.ir.graph import Graph
from coda_algebra.ir.node import Node, topological
from coda_algebra.ir.tracing.source import is_users, position, user_frame
from coda_algebra.ir.tracing.spellings import SPELLINGS
from coda_algebra.ir.tracing.symbolic import SYMBOLIC, Number, from_torch
from coda_algebra.ir.tracing.tensor import Traced

_ALLOCATIONS = itertools.count()
_AUTOGRAD = torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DECOMPOSITIONS = "torch._decomp.decompositions"
_EMPTY = {"empty": "zeros", "empty_like": "zeros_like", "new_empty": "new_zeros"}
_ON_DATA = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"}
_GLOBAL_STATE = threading.RLock()


def trace(function: Callable[..., Any], inputs: Sequence[Node]) -> Graph:
    """Return the graph of `function(*tensors)`, with one tensor for each of the `inputs`.

    The outputs are the tensors that it returns, flattened. The graph holds for all sizes >= 1.
    Otherwise this raises `Unsupported`, or `UndecidedSize` where an operator such as `x[:64]`
    acts differently at different sizes.
    """
    recorder = _Recorder()
    floats = [x.dtype for x in inputs if x.dtype.is_floating_point]
    with default_dtype(torch.float64 if torch.float64 in floats else torch.float32):
        tensors = [Traced(x) for x in inputs]
        with _symbolic_math(), torch.enable_grad(), _WholeOperators(), recorder:
            result = function(*tensors)
    if recorder.refusal is not None:
        raise recorder.refusal  # the function caught it, and went on along some other path
    outputs = tuple(build.as_node(_unwrapped(leaf)) for leaf in returned(result))
    return Graph(tuple(inputs), outputs, recorder.names(), recorder.origins)


def returned(result: Any) -> list[Any]:
    """The tensors and numbers that a function returned, flattened. Dicts go by sorted key."""
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result, key=str)]
    if isinstance(result, (tuple, list)) and result:
        return [leaf for part in result for leaf in returned(part)]
    leaves = tree_leaves(result)
    for leaf in leaves or [result]:
        if not isinstance(leaf, (torch.Tensor, int, float, *SYMBOLIC)):
            raise TypeError(f"the function must return tensors, but returned {leaf!r}")
    return leaves


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make factories such as `torch.ones` use `dtype`."""
    with _GLOBAL_STATE:
        previous = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)


@contextlib.contextmanager
def _symbolic_math() -> Iterator[None]:
    """Keep sizes symbolic in `len(x)`, `math.sqrt(d)` and `math.log(n)`, for a trace's duration."""
    plain_len = builtins.len
    originals = {name: getattr(math, name) for name in ("sqrt", "log")}

    def extended(name: str, x: Any, *rest: Any) -> Any:
        if isinstance(x, SYMBOLIC) and not rest:
            return torch.SymFloat(Number(getattr(sympy, name)(from_torch(x)), float))
        return originals[name](x, *rest)

    def length(x: Any, /) -> Any:
        traced = type(x) is Traced and is_users(sys._getframe(1)) and x.ndim
        return x.shape[0] if traced else plain_len(x)

    vars(math).update({name: functools.partial(extended, name) for name in originals})
    builtins.len = length
    try:
        yield
    finally:
        builtins.len = plain_len
        vars(math).update(originals)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.read()
    if isinstance(value, torch.Tensor):
        with torch.utils._python_dispatch._disable_current_modes():
            return aten.literal(value)
    if isinstance(value, SYMBOLIC):
        return from_torch(value)
    return [*map(_unwrapped, value)] if isinstance(value, (list, tuple)) else value


class _WholeOperators(TorchFunctionMode):
    """Skip autograd where no gradient is wanted, since it would decompose `linear` and the like."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SPELLINGS:
            with self:
                if (result := SPELLINGS[func](*args, **kwargs)) is not NotImplemented:
                    return result
        leaves = tree_leaves((args, kwargs))
        wanted = any(isinstance(x, torch.Tensor) and x.requires_grad for x in leaves)
        if wanted or torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD):
            return func(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    """Translates each operator as it runs, and notes the user's line and names."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[Node, str] = {}
        self.frames: dict[FrameType, None] = {}
        self.refusal: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # asking for it would import Dynamo, which takes most of a second

    def names(self) -> dict[Node, str]:
        """The variables that held each value when the user's functions returned."""
        variables = (item for frame in self.frames for item in frame.f_locals.items())
        named = {x.read(): name for name, x in variables if isinstance(x, Traced)}
        return {node: name for node, name in named.items() if node.inputs}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._run(func, args, kwargs or {})
        except Exception as error:
            self.refusal = self.refusal or error
            raise

    def _run(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name in _ON_DATA:
            raise Unsupported("a branch on data, or a tensor used as a number; try torch.where")
        if name in ("is_same_size", "_has_same_storage_numel"):
            return args[0].shape == args[1].shape
        in_place = func._schema.is_mutable and name.endswith("_")
        plain = name.removesuffix("_") if in_place else _EMPTY.get(name, name)
        handler = aten.handler_for(plain, func._overloadname, extended=True)
        if handler is None or func.namespace not in ("aten", "prims"):
            return self._decomposed(func, args, kwargs)
        operands = _unwrapped(args)
        options = {key: _unwrapped(value) for key, value in kwargs.items()}
        result = aten.call(handler, operands, options)
        if name in _EMPTY:
            label = f"uninitialized {next(_ALLOCATIONS)}"  # an extra input, which may hold anything
            result = build.input(label, result.shape, result.dtype)
        self._note(result)
        target = args[0] if args else None
        if in_place:
            if not isinstance(target, Traced) or torch.Tag.inplace_view in func.tags:
                if plain == "detach":
                    return target
                raise Unsupported(f"{func} changes a constant, or a tensor's shape, in place")
            target.write(expand(build.cast(result, target.dtype), operands[0].shape))
            return target

        def wrapped(node: Node | None, position: int | None = None) -> Traced | None:
            if node is None:
                return None
            if not (func.is_view and isinstance(target, Traced) and node.dtype == target.dtype):
                return Traced(node)

            def view(source: Node) -> Any:
                shown = aten.call(handler, [source, *operands[1:]], options)
                return shown if position is None else shown[position]

            return Traced(node, target, view)

        if isinstance(result, Node):
            return wrapped(result)
        return tuple(wrapped(node, position) for position, node in enumerate(result))

    def _decomposed(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run PyTorch's own definition of the operator in terms of others."""
        definition = decomposition_table.get(func)
        with self:
            if getattr(inspect.unwrap(definition or len), "__module__", "") == _DECOMPOSITIONS:
                return definition(*args, **kwargs)  # type: ignore[misc]
            if func.has_kernel_for_dispatch_key(_COMPOSITE):
                return func.decompose(*args, **kwargs)
        raise Unsupported(f"{func} has no stated meaning in the verifier")

    def _note(self, result: Node | Sequence[Node | None]) -> None:
        frame = user_frame()
        if frame is not None:
            self.frames[frame] = None
        roots = [result] if isinstance(result, Node) else filter(None, result)
        for node in topological(roots, stop=self.origins):
            self.origins.setdefault(node, position(frame))
