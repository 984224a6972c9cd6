"""Runs a generated function on meta tensors, and notes its launches, products and memory."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from coda_algebra.lower.device.kernel import Kernel

MAX_BYTES = 512 << 20
"""A replay allocates everything at once. A pass that needs more keeps the GPU busy anyway."""

_ALIGNMENT = 512

Generated = Callable[..., list[Tensor]]
StandIn = Callable[[str, Kernel], Any]


def with_kernels(function: Any, stand_in: StandIn) -> Generated:
    """A copy of a generated function that calls something else in each kernel's place."""
    scope = function.__globals__
    swapped = {name: stand_in(name, x) for name, x in scope.items() if isinstance(x, Kernel)}
    return types.FunctionType(function.__code__, scope | swapped)


class View(NamedTuple):
    """Part of one of a replay's tensors."""

    tensor: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, memory: Sequence[Tensor]) -> Tensor:
        x = memory[self.tensor]
        return x.as_strided(self.shape, self.stride, x.storage_offset() + self.offset)


class Pointer(NamedTuple):
    tensor: int
    byte: int


class Launch(NamedTuple):
    kernel: Kernel
    integers: list[Any]  # with a `Pointer` for each address

    @property
    def rows(self) -> int:
        return int(self.integers[2])


class Product(NamedTuple):
    left: int
    right: int
    result: int


class Recording(NamedTuple):
    """Its tensors are the inputs, then those that it allocates, then views of those."""

    allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    work: list[Launch | Product]
    views: list[View]
    results: list[int]


class _Unrecordable(Exception):
    pass


class _Recorder(TorchDispatchMode):
    """Notes launches and plain products. Any other op must only allocate, or make a view."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work: list[tuple[Kernel | None, list[int], Sequence[Tensor]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default:
            left, right = args
            result = left.new_empty((left.shape[0], right.shape[1]))
            self.work.append((None, [], (left, right, result)))
            return result
        if not (op.is_view or op is torch.ops.aten.empty.memory_format):
            raise _Unrecordable
        return op(*args, **kwargs or {})

    def launch(self, kernel: Kernel, rows: int, *arguments: Any) -> None:
        if kernel.chunk or any(kernel is x for x, _, _ in self.work):
            raise _Unrecordable  # a loop is there to save memory, and a replay frees none
        integers, matrices = kernel.integers(rows, arguments)
        self.work.append((kernel, integers, matrices))


def record(
    function: Generated, call: Callable[..., list[Tensor]], tensors: list[Tensor], sizes: list[int]
) -> Recording | None:
    """None unless the pass consists of launches and products alone, has no loop, and is small."""
    recorder = _Recorder()
    listening = with_kernels(function, lambda _, x: functools.partial(recorder.launch, x))
    with _disable_current_modes(), torch.inference_mode(False), torch._C._DisableAutocast():
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=place)
            for x, place in ((x, "meta" if x.is_cuda or x.ndim else "cpu") for x in tensors)
        ]
        try:
            with recorder:
                results = call(listening, list(inputs), sizes)
        except _Unrecordable:
            return None
    return _Layout(inputs).recording(recorder, results)


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class _Layout:
    """Gives each result and operand of cuBLAS a tensor, and the other temporaries one to share."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tensors = list(inputs)
        self.given = len(inputs)
        self.numbers = {_storage(x): i for i, x in enumerate(inputs)}
        self.offsets: dict[int, int] = {}  # in the shared tensor
        self.shared = 0
        self.views: dict[View, int] = {}

    def recording(self, recorder: _Recorder, results: Sequence[Tensor]) -> Recording | None:
        for x in results:
            self._own(x)
        for x in (x for kernel, _, operands in recorder.work if not kernel for x in operands):
            self._own(x)
        pointed = [self._with_pointers(*x[1:]) if x[0] else [] for x in recorder.work]
        if self.shared:
            self.tensors.append(torch.empty(self.shared, dtype=torch.uint8, device="meta"))
        if sum(x.nbytes for x in self.tensors[self.given :]) > MAX_BYTES:
            return None
        work = [
            Launch(kernel, integers) if kernel else Product(*map(self._position, operands))
            for (kernel, _, operands), integers in zip(recorder.work, pointed, strict=True)
        ]
        shown = list(map(self._position, results))
        allocations = [(tuple(x.shape), x.stride(), x.dtype) for x in self.tensors[self.given :]]
        return Recording(allocations, work, list(self.views), shown)

    def _own(self, x: Tensor) -> None:
        """Allocate it in its final shape if it shows all of its storage."""
        if _storage(x) not in self.numbers:
            self.numbers[_storage(x)] = len(self.tensors)
            count = x.untyped_storage().nbytes() // x.itemsize
            whole = x.numel() == count and 0 not in x.stride()
            self.tensors.append(x if whole else x.as_strided((count,), (1,), 0))

    def _position(self, x: Tensor) -> int:
        number = self.numbers[_storage(x)]
        own, whole = (
            (tuple(y.shape), y.stride(), int(y.storage_offset())) for y in (x, self.tensors[number])
        )
        if own == whole:
            return number
        return self.views.setdefault(View(number, *own), len(self.tensors) + len(self.views))

    def _with_pointers(self, integers: list[int], matrices: Sequence[Tensor]) -> list[Any]:
        found: list[Any] = [*integers]
        for i, x in enumerate(matrices):
            storage, offset = _storage(x), int(x.storage_offset()) * x.itemsize
            if storage not in self.numbers and storage not in self.offsets:
                self.offsets[storage] = self.shared
                self.shared += -(-x.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
            tensor = self.numbers.get(storage, len(self.tensors))
            found[Kernel.pointer(i)] = Pointer(tensor, offset + self.offsets.get(storage, 0))
        return found
