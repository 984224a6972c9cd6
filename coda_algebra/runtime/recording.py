"""Runs a generated function on meta tensors, and notes its launches, ops and memory."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from coda_algebra.lower.device.kernel import Kernel
from coda_algebra.runtime.calls import Writer, aten, operands, writer

MAX_BYTES = 512 << 20
"""A replay allocates everything at once. A pass that needs more keeps the GPU busy anyway."""

_ALIGNMENT = 512
_WITHOUT_WORK = (aten.empty.memory_format, aten.new_empty.default, aten._unsafe_view.default)
_LOOPING = {"range", "spare"}  # what a loop calls, and a pass that finishes its result

Generated = Callable[..., list[Tensor]]
_Work = tuple[Kernel | Writer, list[int], Sequence[Tensor]]
StandIn = Callable[[str, Kernel], Any]


class Entry(NamedTuple):
    """A generated function, and how to call one like it on a list of tensors and one of sizes."""

    function: Generated
    call: Callable[..., list[Tensor]]


def with_kernels(function: Any, stand_in: StandIn) -> Generated:
    """A copy of a generated function that calls something else in each kernel's place."""
    scope = function.__globals__
    swapped = {name: stand_in(name, x) for name, x in scope.items() if isinstance(x, Kernel)}
    return types.FunctionType(function.__code__, scope | swapped)


class View(NamedTuple):
    """Part of one of a replay's tensors."""

    tensor: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, memory: Sequence[Tensor]) -> Tensor:
        x = memory[self.tensor]
        x = x if x.dtype == self.dtype else x.view(self.dtype)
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


class Call(NamedTuple):
    function: Writer
    tensors: list[int]


Packing = dict[int, View]
"""The saved values that lie in one tensor, by their places. That tensor is saved first."""


def unpack(packing: Packing, saved: list[Tensor]) -> None:
    """Put the values in the list where a backward expects them."""
    packed = [saved.pop(0)]
    for place, view in packing.items():
        saved.insert(place, view.of(packed))


class Recording(NamedTuple):
    """Its tensors are the inputs, then those that it allocates, then views of those."""

    allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    work: list[Launch | Call]
    views: list[View]
    results: list[int]
    packing: Packing


class _Unrecordable(Exception):
    pass


class _Recorder(TorchDispatchMode):
    """Notes launches, and the ops that do more than allocate or make a view."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work: list[_Work] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view or op in _WITHOUT_WORK:
            return op(*args, **kwargs or {})
        function, tensors = writer(op, args, kwargs or {}), operands(args)
        if function is None:
            raise _Unrecordable
        if op.overloadpacket is aten.mm:  # not every release has `out_dtype` on meta tensors
            left, right, *dtype = args
            result = left.new_empty((len(left), right.shape[1]), dtype=next(iter(dtype), None))
        else:
            result = op(*args, **kwargs or {})
        if not result.is_meta:
            raise _Unrecordable
        self.work.append((function, [], (*tensors, result)))
        return result

    def launch(self, kernel: Kernel, rows: int, *arguments: Any) -> None:
        integers, matrices = kernel.integers(rows, arguments)
        self.work.append((kernel, integers, matrices))


def record(
    entry: Entry, tensors: list[Tensor], sizes: list[int], shown: int = 0
) -> Recording | None:
    """None unless the pass is small, has no loop, and can give each of its ops memory to write to.

    With `shown`, the results after so many are saved values, which it may pack.
    """
    if not _LOOPING.isdisjoint(entry.function.__code__.co_names):
        return None  # a loop is there to save memory, and a replay frees none
    recorder = _Recorder()
    listening = with_kernels(entry.function, lambda _, x: functools.partial(recorder.launch, x))
    with _disable_current_modes(), torch.inference_mode(False), torch._C._DisableAutocast():
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=place)
            for x, place in ((x, "meta" if x.is_cuda or x.ndim else "cpu") for x in tensors)
        ]
        try:
            with recorder:
                results = entry.call(listening, list(inputs), sizes)
        except _Unrecordable:
            return None
    return _Layout(inputs).recording(recorder.work, results, shown or len(results))


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class _Layout:
    """Gives each result and operand of an op a tensor, and the other temporaries one to share.

    The saved values that are neither, nor inputs, share another.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tensors = list(inputs)
        self.given = len(inputs)
        self.starts = {_storage(x): Pointer(i, 0) for i, x in enumerate(inputs)}
        self.views: dict[View, int] = {}

    def recording(
        self, work: Sequence[_Work], results: list[Tensor], shown: int
    ) -> Recording | None:
        """Of the results, all but the first `shown` may be packed."""
        given = (x for how, _, xs in work if not isinstance(how, Kernel) for x in xs)
        for x in (*results[:shown], *given):
            self._own(x)
        hidden = {i: x for i, x in enumerate(results) if _storage(x) not in self.starts}
        hidden = hidden if len(hidden) > 1 else {}
        if hidden:
            results = [x for i, x in enumerate(results) if i not in hidden]
            results.insert(shown, self._share(hidden.values()))
        for x in results:
            self._own(x)
        self._share([x for _, _, xs in work for x in xs if _storage(x) not in self.starts])
        if sum(x.nbytes for x in self.tensors[self.given :]) > MAX_BYTES:
            return None
        listed = [
            Launch(how, self._with_pointers(integers, tensors))
            if isinstance(how, Kernel)
            else Call(how, [*map(self._position, tensors)])
            for how, integers, tensors in work
        ]
        positions = list(map(self._position, results))
        allocations = [(tuple(x.shape), x.stride(), x.dtype) for x in self.tensors[self.given :]]
        packing = {i - shown: self._view(x)._replace(tensor=0) for i, x in hidden.items()}
        return Recording(allocations, listed, list(self.views), positions, packing)

    def _own(self, x: Tensor) -> None:
        """Allocate it in its final shape if it shows all of its storage."""
        if _storage(x) not in self.starts:
            self.starts[_storage(x)] = Pointer(len(self.tensors), 0)
            count = x.untyped_storage().nbytes() // x.itemsize
            whole = x.numel() == count and 0 not in x.stride()
            self.tensors.append(x if whole else x.as_strided((count,), (1,), 0))

    def _share(self, tensors: Iterable[Tensor]) -> Tensor:
        """Return the bytes that hold them all."""
        size = 0
        for storage, x in {_storage(x): x for x in tensors}.items():
            self.starts[storage] = Pointer(len(self.tensors), size)
            size += -(-x.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
        shared = torch.empty(size, dtype=torch.uint8, device="meta")
        if size:
            self._own(shared)
        return shared

    def _view(self, x: Tensor) -> View:
        tensor, byte = self.starts[_storage(x)]
        offset = byte // x.itemsize + int(x.storage_offset())
        return View(tensor, x.dtype, tuple(x.shape), x.stride(), offset)

    def _position(self, x: Tensor) -> int:
        view = self._view(x)
        if view == self._view(self.tensors[view.tensor]):
            return view.tensor
        return self.views.setdefault(view, len(self.tensors) + len(self.views))

    def _with_pointers(self, integers: list[int], matrices: Sequence[Tensor]) -> list[Any]:
        found: list[Any] = [*integers]
        for i, view in enumerate(map(self._view, matrices)):
            found[Kernel.pointer(i)] = Pointer(view.tensor, view.offset * view.dtype.itemsize)
        return found
