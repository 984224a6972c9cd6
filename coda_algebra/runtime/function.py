"""A schedule as a differentiable function: one autograd node per call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Sizes
from coda_algebra.ir.steps import VIEWS, rearranged, viewed
from coda_algebra.planner import Schedule, plan_region
from coda_algebra.runtime import gpu, reference, tuning
from coda_algebra.runtime.reference import Executor

_NOTHING = contextlib.nullcontext()


def executors(schedule: Schedule, device: torch.device) -> list[Executor]:
    """Return what runs the forward on a device, and the backward if there is one."""
    if gpu.is_hopper(device):
        return gpu.executors(schedule, device)
    return [reference.executor(x) for x in (schedule.forward, schedule.backward) if x]


@functools.lru_cache(maxsize=256)
def bind(schedule: Schedule) -> Bound:
    """Return a function from the region's inputs to the tuple of its outputs."""
    return Bound(schedule)


class Call(NamedTuple):
    """One forward. Its backward runs in the same module, even if tuning has chosen another."""

    executors: list[Executor]
    sizes: Sizes
    device: torch.device


class Bound:
    """A schedule that can be called. What does not change between calls is worked out once."""

    def __init__(self, schedule: Schedule) -> None:
        graph = schedule.region.graph
        self.schedule, self.count = schedule, len(graph.outputs)
        self._executors: dict[torch.device, list[Executor]] = {}
        self._tuned: set[torch.device] = set()
        self.axes = {
            size: (i, axis)
            for i, node in enumerate(graph.inputs)
            for axis, size in enumerate(node.shape)
            if isinstance(size, sympy.Symbol)
        }
        # A rank-0 tensor may be on the CPU, whatever the device of the others.
        self.placed = next((i for i, node in enumerate(graph.inputs) if node.rank), 0)
        self.inert = [i for i in range(self.count) if i not in schedule.seeded]
        self.fresh_views = [
            i
            for i, node in enumerate(schedule.forward.outputs[: self.count])
            if node.op in VIEWS and viewed(node) not in graph.inputs
        ]

    def __call__(self, *tensors: Tensor, sizes: Sizes | None = None) -> tuple[Tensor, ...]:
        if self.schedule.backward is not None and not torch.is_grad_enabled():
            return self.without_gradients(*tensors, sizes=sizes)
        known = {symbol: tensors[i].shape[axis] for symbol, (i, axis) in self.axes.items()}
        known = {**sizes, **known} if sizes else known
        if self.schedule.backward is not None:
            return _Region.apply(self, known, *tensors)  # type: ignore[no-any-return]
        with torch.no_grad():
            return tuple(self.forward(tensors, known)[0])

    def executors(self, device: torch.device) -> list[Executor]:
        if device not in self._executors:
            self._executors[device] = executors(self.schedule, device)
        return self._executors[device]

    def _tune(self, tensors: Sequence[Tensor], sizes: Sizes, device: torch.device) -> None:
        if device not in self._tuned and gpu.is_hopper(device):
            ranks = tuning.fastest(self.schedule, tensors, sizes, device, tuning.candidates.get())
            self._executors[device] = gpu.executors(self.schedule, device, ranks)
            self._tuned.add(device)

    @functools.cached_property
    def without_gradients(self) -> Bound:
        """The same region, planned to save nothing and to do no work for a backward."""
        region = self.schedule.region
        frozen = dataclasses.replace(region, requires_grad=(False,) * len(region.requires_grad))
        return bind(plan_region(frozen, self.schedule.options))

    @functools.cached_property
    def causes(self) -> list[list[int]]:
        """For each gradient, the outputs whose cotangents it depends on."""
        schedule = self.schedule
        assert schedule.backward is not None
        cotangents = schedule.backward.inputs[len(schedule.saved) :]
        cones = (set(ir.topological([node], schedule.saved)) for node in schedule.backward.outputs)
        pairs = list(zip(schedule.seeded, cotangents, strict=True))
        return [[i for i, cotangent in pairs if cotangent in cone] for cone in cones]

    @functools.cached_property
    def repeats(self) -> list[tuple[int, int, bool]]:
        """Each gradient whose memory is an earlier one's, that one, and whether they are the same.

        Autograd adopts a tensor as a `.grad` unless it sees another reference to that very object.
        """
        assert self.schedule.backward is not None
        nodes = self.schedule.backward.outputs
        wholes = [rearranged(node) for node in nodes]
        firsts = enumerate(map(wholes.index, wholes))
        return [(k, first, nodes[k] is nodes[first]) for k, first in firsts if first < k]

    def check_indices(self, tensors: Sequence[Tensor], sizes: Sizes) -> None:
        """Kernels pick by comparing positions, which by itself would pass over a bad index."""
        values = dict(zip(self.schedule.region.graph.inputs, tensors, strict=True))
        for node, size in self.schedule.checks:
            (index,) = ir.evaluate([node], values, sizes)
            inside = (index.clamp(0, size - 1) == index).all()
            if index.device.type != "cpu":
                torch._assert_async(inside, f"an index or label is outside 0..{size - 1}")
            elif not inside:
                bad = index[(index < 0) | (index >= size)][0].item()
                raise IndexError(f"index or label {bad} is out of bounds for {size} columns")

    def forward(
        self, tensors: Sequence[Tensor], sizes: Sizes
    ) -> tuple[list[Tensor], Sequence[Tensor], Call]:
        """Return the outputs, the values to save, and what the backward must know."""
        device = tensors[self.placed].device if tensors else torch.get_default_device()
        with _without_autocast():
            if tuning.candidates.get():
                self._tune(tensors, sizes, device)
            call = Call(self.executors(device), sizes, device)
            if self.schedule.checks and device.type == "cpu":
                self.check_indices(tensors, sizes)
            results = call.executors[0](list(tensors), sizes)
            if self.schedule.checks and device.type != "cpu":  # while the GPU is busy
                self.check_indices(tensors, sizes)
        # Autograd forbids writing in place to a view that a custom function returns.
        outputs = results[: self.count]
        for i in self.fresh_views:
            outputs[i] = outputs[i].detach() if outputs[i]._is_view() else outputs[i]
        return outputs, results[self.count :], call

    def backward(
        self,
        given: list[Tensor],
        cotangents: Sequence[Tensor | None],
        call: Call,
    ) -> list[Tensor | None]:
        """Return each input's gradient. As in eager, it is None if only unused outputs need it.

        `given` holds the saved values, and is used up.
        """
        schedule, graph, unused = self.schedule, self.schedule.region.graph, False
        for i in schedule.seeded:
            if (cotangent := cotangents[i]) is None:
                shape = [ir.size_value(size, call.sizes) for size in graph.outputs[i].shape]
                cotangent = torch.zeros(shape, dtype=graph.outputs[i].dtype, device=call.device)
                unused = True
            given.append(cotangent)
        with _without_autocast():
            results = call.executors[1](given, call.sizes)
        for k, first, same in self.repeats:
            results[k] = results[first] if same else results[k].clone()
        gradients: list[Tensor | None] = [None] * len(graph.inputs)
        for k, (i, gradient) in enumerate(zip(schedule.receivers, results, strict=True)):
            if not unused or any(cotangents[j] is not None for j in self.causes[k]):
                gradients[i] = gradient
        return gradients


def _without_autocast() -> Any:
    return torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else _NOTHING


class _Region(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Bound, sizes: Sizes, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, saved, call = bound.forward(tensors, sizes)
        ctx.call = bound, call
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        for i in bound.inert:
            outputs[i] = outputs[i].detach()  # it may be the same tensor as another output
        if bound.inert:
            ctx.mark_non_differentiable(*(outputs[i] for i in bound.inert))
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # `backward()` may be called inside a compiled function
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a fused region has no second derivative, so its backward cannot run with "
                "create_graph=True; call the uncompiled function or module for that"
            )
        (bound, call), saved = ctx.call, list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        return None, None, *bound.backward(saved, cotangents, call)
