"""Small passes wait for Python, not for the GPU. So a pass is recorded, and its launches replayed.

A recording holds for inputs with the same sizes and strides.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

from coda_algebra.lower.device.kernel import counts, processors
from coda_algebra.lower.device.loading import Cells
from coda_algebra.lower.device.operands import FOLLOWS, HOLDS_BACK
from coda_algebra.planner import Schedule
from coda_algebra.runtime.recording import (
    Call,
    Entry,
    Generated,
    Launch,
    Packing,
    Pointer,
    Recording,
    record,
    unpack,
)

_CALLS_BEFORE_RECORDING, _MOST_LAYOUTS = 2, 64
_unseen_by_autograd = torch._C._AutoDispatchBelowADInplaceOrView
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class Replayed:
    """A pass on one device.

    A forward packs what it saves after its `shown` outputs, and notes how in `packings`.
    """

    def __init__(self, entry: Entry, device: int, shown: int = 0) -> None:
        self.entry, self.device, self.shown = entry, device, shown
        self.packings: dict[tuple[int, ...], Packing] = {}
        self.calls: dict[Any, int] = {}
        self.tapes: dict[Any, Tape | None] = {}

    def run(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        # A checkpoint's hooks want the same tensors from both forwards, replayed or not.
        shown = self.shown if _saved_tensor_hooks(True) is None else 0
        layout = (shown, *sizes, *map(Tensor.stride, tensors))
        if () in layout:  # a number may be on the CPU
            layout += tuple([x.is_cuda for x in tensors if not x.ndim])
        if tape := self.tapes.get(layout) or self._tape(layout, tensors, sizes):
            addresses = [*map(Tensor.data_ptr, tensors)]
            if not functools.reduce(operator.or_, addresses) & 15:
                return tape.play(tensors, addresses)
        with torch._C._DisableAutocast():
            return self.entry.call(self.entry.function, tensors, sizes)

    def _tape(self, layout: Any, tensors: list[Tensor], sizes: list[int]) -> Tape | None:
        """The first layout is usually the only one. Later ones must come up a few times."""
        if layout in self.tapes:
            return None
        is_first = not self.calls
        if len(self.calls) > _MOST_LAYOUTS:
            self.calls, self.tapes = {}, {}
        self.calls[layout] = calls = self.calls.get(layout, 0) + 1
        if is_first or calls > _CALLS_BEFORE_RECORDING:
            recording = record(self.entry, tensors, sizes, layout[0])
            if recording and recording.packing:
                self.packings[tuple(sizes)] = recording.packing
            self.tapes[layout] = recording and Tape(recording, self.device)
        return self.tapes.get(layout)


def replayed(entries: Sequence[Entry], schedule: Schedule, device: int) -> list[Replayed]:
    """A schedule's forward, and its backward if it has one."""
    if schedule.backward is None:
        return [Replayed(entries[0], device)]
    forward = Replayed(entries[0], device, len(schedule.results))
    (backward, call), count = entries[1], len(schedule.backward.inputs)

    def unpacking(function: Generated, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        if len(tensors) < count:
            unpack(forward.packings[tuple(sizes)], tensors)
        return call(function, tensors, sizes)

    return [forward, Replayed(Entry(backward, unpacking), device)]


def _overlaps(work: Sequence[Launch | Call]) -> list[int]:
    """Each launch's flags. A kernel that wants an idle GPU may come after the last one, too."""
    wants = [isinstance(x, Launch) and x.kernel.wants_idle_gpu(x.rows) for x in work]
    follows = [False, *(isinstance(x, Launch) for x in work)]
    holds = [*wants[1:], True]
    return [FOLLOWS * (x and follows[i]) + HOLDS_BACK * holds[i] for i, x in enumerate(wants)]


class Tape:
    """A recording, with its launches bound to one table of addresses."""

    def __init__(self, recording: Recording, device: int) -> None:
        self.recording, self.device = recording, device
        first = processors(device) if device >= 0 else 0
        pairs = zip(recording.work, _overlaps(recording.work), strict=True)
        listed = [[first, flags, *x.integers[2:]] for x, flags in pairs if isinstance(x, Launch)]
        self.pointers = [*dict.fromkeys(x for xs in listed for x in xs if isinstance(x, Pointer))]
        fixed = [*dict.fromkeys(x for xs in listed for x in xs if isinstance(x, int))]
        self.cells = Cells(len(self.pointers), fixed)
        places = {x: i for i, x in enumerate([*self.pointers, *fixed])}
        positions = ([places[x] for x in integers] for integers in listed)
        self.work = [
            x if isinstance(x, Call) else x.kernel.launcher.bound(self.cells, next(positions))
            for x in recording.work
        ]
        self.launches = len(listed)
        self.empty = getattr(guards, "_empty_strided_cuda" if device >= 0 else "_empty_strided_cpu")

    def play(self, tensors: list[Tensor], addresses: list[int]) -> list[Tensor]:
        allocations, _, views, results, _ = self.recording
        new, cells = [*itertools.starmap(self.empty, allocations)], self.cells
        memory, addresses = tensors + new, [*addresses, *map(Tensor.data_ptr, new)]
        memory += [view.of(memory) for view in views]
        stream = torch._C._cuda_getCurrentRawStream(self.device) if self.device >= 0 else 0
        with cells.lock:
            cells.fill(stream, *[addresses[tensor] + byte for tensor, byte in self.pointers])
            for work in self.work:
                if isinstance(work, Call):
                    with _unseen_by_autograd():  # or it would take the views above for stale
                        work.function(*map(memory.__getitem__, work.tensors))
                elif work():
                    failed: Any = self.recording.work[self.work.index(work)]
                    raise cells.failure(failed.kernel.launcher.path)
        counts["launches"] += self.launches
        return [*map(memory.__getitem__, results)]
