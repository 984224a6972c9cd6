"""The two modes that a traced function runs under: above autograd, and below it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from coda_algebra.ir import aten, build
from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.aten.indexing import bincount
from coda_algebra.ir.aten.layout import expand
from coda_algebra.ir.aten.pointwise import power_of_positive
from coda_algebra.ir.aten.registry import arbitrary
from coda_algebra.ir.node import Node, topological
from coda_algebra.ir.sizes import Size
from coda_algebra.ir.tracing.paths import unwatched
from coda_algebra.ir.tracing.refusals import may_refuse
from coda_algebra.ir.tracing.source import position, user_frame
from coda_algebra.ir.tracing.spellings import SPELLINGS
from coda_algebra.ir.tracing.symbolic import SYMBOLIC, from_torch, same_shape
from coda_algebra.ir.tracing.tensor import Traced
from coda_algebra.ir.tracing.windows import OPERATORS

_AUTOGRAD = torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DECOMPOSITIONS = "torch._decomp.decompositions"
_EMPTY = {"empty": "zeros", "empty_like": "zeros_like", "new_empty": "new_zeros"}
_ON_DATA = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"}
_ON_STRIDES = {"is_contiguous", "stride", "storage_offset"}
_VIEW_OR_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}


def unwrapped(value: Any) -> Any:
    """An operator's argument, with nodes for tensors and sizes for SymInts."""
    if isinstance(value, Traced):
        return value.read()
    if isinstance(value, Tensor):
        with _disable_current_modes():
            return aten.literal(value)
    if isinstance(value, SYMBOLIC):
        return from_torch(value)
    return [*map(unwrapped, value)] if isinstance(value, (list, tuple)) else value


class Facts:
    """What is known of the values, for the operators whose meaning needs it. Here, nothing."""

    def is_positive(self, node: Node) -> bool:
        return False

    def is_index(self, node: Node, size: Size) -> bool:
        """Whether the node's elements lie in `range(size)`."""
        return False


class Functions(TorchFunctionMode):
    """Sees each PyTorch function as the user calls it."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @may_refuse
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        self.recorder.depends_on_strides |= name in _ON_STRIDES
        if name in _VIEW_OR_COPY and args and isinstance(args[0], Traced):
            args[0].shared.may_be_copied = True
        if isinstance(kwargs.get("out"), Traced):
            out = kwargs.pop("out")
            return _written_to(out, self.__torch_function__(func, types, args, kwargs))
        if func in SPELLINGS:
            with self:
                if (result := SPELLINGS[func](*args, **kwargs)) is not NotImplemented:
                    return result
        leaves = tree_leaves((args, kwargs))
        wanted = any(isinstance(x, Tensor) and x.requires_grad for x in leaves)
        if wanted or torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs)
        # Autograd would decompose `linear` and the like, so skip it where no gradient is wanted.
        with torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD):
            return func(*args, **kwargs)


def _is_in_place(func: OpOverload) -> bool:
    return bool(func._schema.is_mutable and func.overloadpacket.__name__.endswith("_"))


def _written_to(out: Traced, result: Traced) -> Tensor:
    if (out.read().shape, out.dtype) != (result.read().shape, result.dtype):
        raise Unsupported("`out=` with a tensor of another shape or dtype than the result")
    return out.copy_(result)


class Recorder(TorchDispatchMode):
    """Translates each operator as it runs, and notes the user's line and names."""

    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.facts = facts
        self.origins: dict[Node, str] = {}
        self.frames: dict[FrameType, None] = {}
        self.integers: dict[Node, None] = {}
        self.depends_on_strides = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # asking for it would import Dynamo, which takes most of a second

    def names(self) -> dict[Node, str]:
        """The variables that held each value when the user's functions returned."""
        variables = (item for frame in self.frames for item in frame.f_locals.items())
        named = {x.read(): name for name, x in variables if isinstance(x, Traced)}
        return {node: name for node, name in named.items() if node.inputs}

    @may_refuse
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name in _ON_DATA:
            raise Unsupported("a branch on data, or a tensor used as a number; try torch.where")
        if name == "is_same_size":
            return same_shape(args[0].shape, args[1].shape)
        if name == "_has_same_storage_numel":
            return args[0].shape == args[1].shape
        plain = name.removesuffix("_") if _is_in_place(func) else _EMPTY.get(name, name)
        handler = aten.handler_for(plain, func._overloadname, verifying=True)
        if name == "bincount" and args[2:] and self.facts.is_index(*unwrapped(args[::2])):
            handler = bincount
        if handler is None or func.namespace not in ("aten", "prims"):
            return self._decomposed(func, args, kwargs)
        with unwatched():
            return self._translated(func, handler, args, kwargs)

    def _translated(
        self, func: OpOverload, handler: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        name = func.overloadpacket.__name__
        operands = unwrapped(args)
        options = {key: unwrapped(value) for key, value in kwargs.items()}
        if name in ("pow", "pow_") and self._is_real_power(*operands):
            handler = power_of_positive
            # A power of integers is written in reals, but can overflow all the same.
            self._note(build.cast(power_of_positive(*operands), build.result_dtype(*operands)))
        result = aten.call(handler, operands, options)
        if name in _EMPTY:
            result = arbitrary("uninitialized", result)
        self._note(result)
        if _is_in_place(func):
            return self._overwritten(func, args[0], result)
        if func.is_view and isinstance(args[0], Traced):
            return _views(
                args[0], result, lambda x: aten.call(handler, [x, *operands[1:]], options)
            )
        if isinstance(result, Node):
            return Traced(result)
        return tuple(None if node is None else Traced(node) for node in result)

    def _is_real_power(self, base: Any, exponent: Any) -> bool:
        """Whether a power with a tensor for its exponent is `exp(exponent * log(base))`."""
        if not isinstance(exponent, Node) or exponent.op == "const":
            return False
        # In integers, a negative exponent gives 0.
        is_exact = build.result_dtype(base, exponent).is_floating_point or self.facts.is_positive(
            exponent + 1
        )
        return is_exact and self.facts.is_positive(build.as_node(base))

    def _overwritten(self, func: OpOverload, target: Tensor, value: Node) -> Tensor:
        if func.overloadpacket is torch.ops.aten.detach_:
            return target
        if not isinstance(target, Traced) or torch.Tag.inplace_view in func.tags:
            raise Unsupported(f"{func} changes a constant, or a tensor's shape, in place")
        self.depends_on_strides |= target.shared.may_be_copied
        self._note(stored := aten.in_place(value, target.dtype))
        target.write(expand(stored, target.read().shape))
        return target

    def _decomposed(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run PyTorch's own definition of the operator in terms of others."""
        definition = decomposition_table.get(func)
        with self:
            spelling = OPERATORS.get(func)
            if spelling and (result := spelling(*args, **kwargs)) is not NotImplemented:
                return result
            if definition and inspect.unwrap(definition).__module__ == _DECOMPOSITIONS:
                return definition(*args, **kwargs)
            if func.has_kernel_for_dispatch_key(_COMPOSITE):
                return func.decompose(*args, **kwargs)
        raise Unsupported(f"{func} has no stated meaning in the verifier")

    def _note(self, result: Node | Sequence[Node | None]) -> None:
        frame = user_frame()
        if frame is not None:
            self.frames[frame] = None
        roots = [result] if isinstance(result, Node) else [*filter(None, result)]
        self.integers |= {node: None for node in roots if build.is_integer(node.dtype)}
        for node in topological(roots, stop=self.origins):
            self.origins.setdefault(node, position(frame))


def _views(parent: Traced, result: Node | Sequence[Node], operator: Callable[[Node], Any]) -> Any:
    """Wrap what a view operator gave, so that it follows later writes to `parent`."""
    if isinstance(result, Node):
        # `to` counts as a view, but copies if the dtype changes.
        return Traced(result, parent, operator) if result.dtype == parent.dtype else Traced(result)

    def part(which: int) -> Traced:
        return Traced(result[which], parent, lambda source: operator(source)[which])

    return tuple(map(part, range(len(result))))
