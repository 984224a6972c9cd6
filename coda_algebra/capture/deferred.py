"""Results that are computed when they are first read, such as the logits beside a loss."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

aten = torch.ops.aten

_STALE = (
    "this result (the logits, if it came with a loss) is computed when it is first read, and the "
    "weights or inputs that it needs have changed since the forward pass. Read it before the "
    "optimizer's step, for example with `.clone()`, or store it always: "
    "`ca.compile(model, defer=False)`."
)


def _checksum(x: Tensor) -> Tensor:
    """Sum a tensor's bits. Fused optimizers and writes to `.data` leave no other trace."""
    raw = x.contiguous().view(-1).view(torch.uint8)
    aligned = raw.numel() % 8 == 0 and raw.storage_offset() % 8 == 0
    return (raw.view(torch.int64) if aligned else raw).sum()


def _weights_are_borrowed() -> bool:
    """Whether FSDP2 is in use, which frees a weight's memory when its module returns."""
    states = sys.modules.get("torch.distributed._composable_state")
    return bool(getattr(states, "_module_state_mapping", None))


class _Recipe:
    """A computation with the values it needs. `watched` are those that the caller can change."""

    def __init__(
        self, compute: Callable[..., Tensor], inputs: Sequence[Tensor], watched: Sequence[int]
    ) -> None:
        self.compute = compute
        self.inputs = [x.detach() for x in inputs]
        self.checksums: dict[int, Tensor] = {}
        for i in watched:
            if _weights_are_borrowed():
                self.inputs[i] = self.inputs[i].clone()
            else:
                self.checksums[i] = _checksum(self.inputs[i])

    def checked_inputs(self) -> list[Tensor]:
        for i, checksum in self.checksums.items():
            x = self.inputs[i]
            if not x.untyped_storage().nbytes() or _checksum(x) != checksum:
                raise RuntimeError(_STALE)
        return self.inputs

    def value(self) -> Tensor:
        with torch.no_grad():
            return self.compute(*self.checked_inputs())

    def gradients(self, grad: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        pairs = zip(self.checked_inputs(), needed, strict=True)
        inputs = [x.detach().requires_grad_(need) for x, need in pairs]
        with torch.enable_grad():
            result = self.compute(*inputs)
        if not result.requires_grad:
            return [None] * len(inputs)
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(result, wanted, grad, allow_unused=True))
        return [next(found) if need else None for need in needed]


class Deferred(Tensor):
    """A tensor that has its type at once, and computes its values when an op first needs them."""

    _source: Callable[[], Tensor] | Tensor

    @staticmethod
    def __new__(
        cls, source: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> Deferred:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._source = source
        return self

    def _value(self) -> Tensor:
        if not isinstance(self._source, Tensor):
            self._source = self._source().contiguous()
        return self._source

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, x = kwargs or {}, args[0]
        if func is aten.detach.default:
            return Deferred(x._value, x.shape, x.dtype, x.device)
        if func is aten._to_copy.default and _only_converts(x, kwargs):
            dtype = kwargs["dtype"]  # mixed-precision wrappers convert every output, read or not
            return Deferred(lambda: x._value().to(dtype, copy=True), x.shape, dtype, x.device)
        values, options = pytree.tree_map_only(Deferred, Deferred._value, (args, kwargs))
        result = func(*values, **options)
        wrote_to_us = func._schema.is_mutable and isinstance(x, Deferred) and result is values[0]
        return x if wrote_to_us else result

    # The methods below read a tensor's memory without dispatching an op.

    def _plain(self) -> Tensor:
        return self._value().detach().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def tolist(self) -> Any:
        return self._value().tolist()

    def data_ptr(self) -> int:
        return self._value().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._value().untyped_storage()


def _only_converts(x: Deferred, options: dict[str, Any]) -> bool:
    unread = not isinstance(x._source, Tensor)
    stays = options.get("device", x.device) == x.device
    return unread and stays and options.get("dtype") is not None


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, result: Deferred, *inputs: Tensor) -> Tensor:
        ctx.recipe = recipe
        return result.detach()

    @staticmethod
    @torch.compiler.disable
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.recipe.gradients(grad, ctx.needs_input_grad[2:])


def defer(
    compute: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    watched: Sequence[int],
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """Return `compute(*inputs)`, with its gradient, but do no work until either is needed."""
    first = inputs[0]
    if first.is_meta or (first.is_cuda and torch.cuda.is_current_stream_capturing()):
        return compute(*inputs)
    recipe = _Recipe(compute, inputs, watched)
    return _Defer.apply(recipe, Deferred(recipe.value, shape, dtype, first.device), *inputs)
