"""Translate one call of Dynamo's graph to the IR, by running it on fake tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from coda_algebra import ir
from coda_algebra.capture.fragments import Fragment
from coda_algebra.capture.symbols import shape_of, size_of
from coda_algebra.capture.values import by_name, example, is_plain, op_name, operands, tensors
from coda_algebra.ir import Node
from coda_algebra.ir.aten import Unsupported, in_place, translate
from coda_algebra.ir.sizes import UndecidedSize

aten = torch.ops.aten

# Functions from these modules do nothing but dispatch ATen ops. Any other may hide an effect.
_PLAIN_MODULES = {
    "_operator", "torch", "torch.functional", "torch.nn.functional", "torch._C._nn",
    "torch._C._linalg", "torch._C._special", "torch._ops.aten", "torch._tensor", "einops.einops",
}  # fmt: skip
_DTYPES = {
    torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32,
    torch.bool,
}  # fmt: skip
_READS_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_UNDECLARED_WRITES = {aten.batch_norm, aten.instance_norm, aten.native_batch_norm}
# With sizes that vary, a fake `nll_loss` takes its reduction for another argument.
_MISREAD = {aten.cross_entropy_loss, aten.nll_loss_nd, aten.nll_loss}
_SAME_DTYPE = {aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.einsum}
_CHANGES_AUTOGRAD = {"requires_grad_", "detach_", "retain_grad", "register_hook"}

_OPAQUE = Fragment(reason="it may have effects that a trace cannot follow", ordered=True)
_SPECIAL = Fragment(reason="it works on a special kind of tensor", ordered=True)
_ATTENTION = Fragment(
    reason="attention mixes tokens, and has a fused kernel of its own", random=True
)


class _Decomposing(TorchDispatchMode):
    """Runs composite ops as their parts, as they run outside inference mode."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim" or not _is_composite(func):
            return func(*args, **kwargs or {})
        with self:
            return func.decompose(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """Follows the ATen ops of a call. After one without a meaning, it only watches for effects."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.arguments = arguments
        self.inputs: tuple[Node, ...] = ()
        # By `id`. Each tensor is kept beside its node, so that no other can be given that `id`.
        self.meanings: dict[int, tuple[Tensor, Node]] = {}
        self.writes: set[int] = set()
        self.random = self.undecided = False
        self.reason = ""
        try:
            self.inputs = tuple(
                ir.input(f"#{i}", shape_of(x), x.dtype) for i, x in enumerate(arguments)
            )
            self.define(list(arguments), list(self.inputs))
        except Unsupported as error:
            self.reason = str(error)

    def define(self, values: Any, meanings: Any) -> None:
        leaves, nodes = pytree.tree_leaves(values), pytree.tree_leaves(meanings)
        for value, node in zip(leaves, nodes, strict=True):
            if not isinstance(value, Tensor) or not isinstance(node, Node):
                raise Unsupported("one of its results has no formula")
            if value.dtype not in _DTYPES:
                raise Unsupported(f"kernels do not take {value.dtype}")
            if self.arguments and value.device != self.arguments[0].device:
                raise Unsupported("it spans two devices")
            if 0 in node.shape:
                raise Unsupported("a tensor is empty")
            if (node.shape, node.dtype) != (shape_of(value), value.dtype):
                raise Unsupported("its formula has another shape or dtype than PyTorch's result")
            self.meanings[id(value)] = value, node

    def meaning(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self.meanings:
                raise Unsupported("it reads a constant tensor")
            return self.meanings[id(value)][1]
        if isinstance(value, SymFloat | SymBool):
            raise Unsupported("it reads a number that changes between calls")
        return size_of(value) if isinstance(value, SymInt) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        self.note_effects(func, args, kwargs)
        meaning = None
        if not self.reason:
            try:
                meaning = self.translate(func, args, kwargs)
            except (Unsupported, ValueError) as error:
                if _is_composite(func):
                    with self:
                        result = func.decompose(*args, **kwargs)
                    if self.reason:  # name the op that the user called, not one of its parts
                        self.reason = str(error)
                    return result
                self.reason = str(error)
                self.undecided = isinstance(error.__cause__, UndecidedSize)
        if _READS_DATA.intersection(func.tags) and func is not aten.index.Tensor:
            raise Unsupported("its result depends on the data in ways that a trace cannot follow")
        with _Decomposing() if func.overloadpacket in _MISREAD else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if meaning is not None:
            try:
                self.define(result, meaning)
            except Unsupported as error:
                self.reason = str(error)
        return result

    def note_effects(self, func: Any, args: Any, kwargs: Any) -> None:
        reshapes = torch.Tag.inplace_view in func.tags and any(args[0] is x for x in self.arguments)
        if func.namespace != "aten" or reshapes:
            raise Unsupported(f"{func} has effects that a trace cannot follow")
        self.random |= torch.Tag.nondeterministic_seeded in func.tags
        given = by_name([a.name for a in func._schema.arguments], args, kwargs)
        written = [
            given.get(a.name)
            for a in func._schema.arguments
            if (a.alias_info and a.alias_info.is_write)
            or (func.overloadpacket in _UNDECLARED_WRITES and a.name.startswith("running"))
        ]
        for target in pytree.tree_leaves(written):
            for i, argument in enumerate(self.arguments):
                if target is not None and target.untyped_storage() is argument.untyped_storage():
                    self.writes.add(i)
        if written and not (self.arguments and written[0] is self.arguments[0]):
            self.reason = self.reason or "it writes into part of a tensor"

    def translate(self, func: Any, args: Any, kwargs: Any) -> Any:
        dtypes = {x.dtype for x in pytree.tree_leaves(args) if isinstance(x, Tensor)}
        if func.overloadpacket in _SAME_DTYPE and len(dtypes) > 1:
            self.reason = "its operands' dtypes differ"
            return None
        args, kwargs = pytree.tree_map(self.meaning, (args, kwargs))
        if not func._schema.is_mutable:
            return translate(func, args, kwargs)
        pure = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None)
        overload = getattr(pure, func._overloadname, None)
        if overload is None or overload._schema.is_mutable:
            raise Unsupported(f"{func} works only in place")
        return in_place(translate(overload, args, kwargs), args[0].dtype)


def _is_composite(func: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))


def _callable(node: fx.Node) -> Callable[..., Any] | None:
    """Return what a node calls, if it is safe to run and translate."""
    name = op_name(node)
    if node.op == "call_method":
        if name in _CHANGES_AUTOGRAD:
            return None
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
    if node.target is getattr:
        return getattr if node.args[1] in ("T", "mT", "H", "mH") else None
    plain = getattr(node.target, "__module__", None) in _PLAIN_MODULES
    return node.target if plain and callable(node.target) else None


def _record(node: fx.Node, function: Callable[..., Any], sources: list[fx.Node]) -> Fragment:
    """Run a call on fresh fakes. In inference mode, composites such as `linear` arrive whole."""
    fakes = tensors(sources[0] if sources else node)[0].fake_mode  # type: ignore[attr-defined]
    with (
        fakes,
        fakes.shape_env.suppress_guards(),
        enable_python_dispatcher(),
        torch.inference_mode(),
    ):
        fresh = {
            source: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for source, x in zip(sources, map(example, sources), strict=True)
        }
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: fresh.get(n, example(n)))
        recorder = _Recorder(list(fresh.values()))
        with recorder:
            value = function(*args, **kwargs)
    writes, random = frozenset(recorder.writes), recorder.random
    if recorder.reason or value is None:
        reason = recorder.reason or "it writes in place"
        return Fragment(reason=reason, writes=writes, random=random, undecided=recorder.undecided)
    if isinstance(value, Tensor):
        return Fragment(recorder.inputs, recorder.meaning(value), writes=writes)
    return Fragment(recorder.inputs, tuple(map(recorder.meaning, value)), writes=writes)


def _signature(value: Any, sources: list[fx.Node]) -> Hashable:
    """Return what a translation depends on. Sizes are text, as comparing them adds guards."""
    if isinstance(value, fx.Node):
        if value not in sources:
            return repr(example(value))
        x = example(value)
        return sources.index(value), repr(x.shape), repr(x.stride()), x.dtype, x.device
    if isinstance(value, slice):
        return slice, _signature((value.start, value.stop, value.step), sources)
    if isinstance(value, tuple | list):
        return isinstance(value, list), *(_signature(item, sources) for item in value)
    return repr(value)


class Translator:
    """Translates calls under the current autocast state. Equal calls are translated once."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Fragment] = {}

    def __call__(self, node: fx.Node) -> Fragment:
        sources = operands(node)
        function = _callable(node)
        if function is None or not (sources or tensors(node)):
            return _OPAQUE
        values = [example(source) for source in sources] + tensors(node)
        if not all(map(is_plain, values)):
            return _SPECIAL
        if node.target is torch.nn.functional.scaled_dot_product_attention:
            return _ATTENTION
        device = values[0].device.type
        autocast = device != "meta" and torch.is_autocast_enabled(device)
        key = (
            node.target,
            _signature((node.args, list(node.kwargs.items())), sources),
            autocast and torch.get_autocast_dtype(device),
        )
        if key not in self.known:
            try:
                self.known[key] = _record(node, function, sources)
            except (Unsupported, RuntimeError, TypeError, ValueError) as error:
                self.known[key] = Fragment(reason=str(error).partition("\n")[0], ordered=True)
        return self.known[key]
