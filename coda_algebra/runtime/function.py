"""A schedule as a differentiable function: one autograd node per call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Sizes
from coda_algebra.ir.steps import VIEWS, rearranged, viewed
from coda_algebra.lower.module import symbols
from coda_algebra.planner import Options, Schedule, checks, plan_region
from coda_algebra.runtime import gpu, reference, tuning
from coda_algebra.runtime.reference import Executor

Call = tuple[Executor, list[int], torch.device]
"""A forward's own backward, even if tuning has since chosen another, its sizes and its device."""


def executors(schedule: Schedule, device: torch.device) -> list[Executor]:
    """Return what runs the forward on a device, and the backward if there is one."""
    if gpu.is_hopper(device):
        return gpu.executors(schedule, device)
    return [reference.executor(x, symbols(schedule)) for x in schedule.passes]


@functools.lru_cache(maxsize=256)
def bind(schedule: Schedule) -> Bound:
    """Return a function from the region's inputs to the tuple of its outputs."""
    return Bound(schedule)


class Bound:
    """A schedule that can be called. What does not change between calls is worked out once."""

    def __init__(self, schedule: Schedule) -> None:
        graph = schedule.region.graph
        self.schedule, self.count = schedule, len(graph.outputs)
        self._executors: dict[torch.device, list[Executor]] = {}
        self._tuned: set[torch.device] = set()
        axes = {n: (i, a) for i, x in enumerate(graph.inputs) for a, n in enumerate(x.shape)}
        self.symbols = symbols(schedule)
        self.axes = [(symbol, axes.get(symbol)) for symbol in self.symbols]
        places = {receiver: k for k, receiver in enumerate(schedule.receivers)}
        self.gradients = [places.get(i, -1) for i in range(len(graph.inputs))]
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
        known = [
            tensors[at[0]].size(at[1]) if at else ir.size_value(symbol, sizes or {})
            for symbol, at in self.axes
        ]
        if self.schedule.backward is not None:
            apply = _Region.apply if torch._C._are_functorch_transforms_active() else _apply
            return apply((self, known), *tensors)  # type: ignore[no-any-return]
        with torch.no_grad():
            return tuple(self.forward(tensors, known)[0])

    def executors(self, device: torch.device) -> list[Executor]:
        if device not in self._executors:
            self._executors[device] = executors(self.schedule, device)
            for test, _, _ in self.checks if device.type != "cpu" else ():
                test.executors(device)
        return self._executors[device]

    def _tune(self, tensors: Sequence[Tensor], sizes: list[int], device: torch.device) -> None:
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

    @functools.cached_property
    def checks(self) -> list[tuple[Bound, list[int], int]]:
        """For each range of indices: a region that tests it, the inputs that it takes, its size."""
        inputs = self.schedule.region.graph.inputs
        regions = [(checks.as_region(x), x.size) for x in self.schedule.checks]
        return [
            (bind(plan_region(region, Options())), [*map(inputs.index, region.graph.inputs)], size)
            for region, size in regions
        ]

    def _by_symbol(self, sizes: list[int]) -> Sizes:
        return dict(zip(self.symbols, sizes, strict=True))

    def _raise_for_indices(self, tensors: Sequence[Tensor], sizes: list[int]) -> None:
        """Kernels pick by comparing positions, which by itself would pass over a bad index."""
        values = dict(zip(self.schedule.region.graph.inputs, tensors, strict=True))
        for node, size in self.schedule.checks:
            (index,) = ir.evaluate([node], values, self._by_symbol(sizes))
            if len(bad := index[(index < 0) | (index >= size)]):
                raise IndexError(f"index or label {bad[0]} is out of bounds for {size} columns")

    def _assert_indices(self, tensors: Sequence[Tensor], sizes: list[int]) -> None:
        """The same on a GPU, without waiting for it."""
        for test, positions, size in self.checks:
            (inside,) = test(*(tensors[i] for i in positions), sizes=self._by_symbol(sizes))
            torch._assert_async(inside, f"an index or label is outside 0..{size - 1}")

    def forward(
        self, tensors: Sequence[Tensor], sizes: list[int]
    ) -> tuple[list[Tensor], Sequence[Tensor], Call]:
        """Return the outputs, the values to save, and what the backward must know."""
        device = tensors[self.placed].device if tensors else torch.get_default_device()
        if tuning.candidates.get():
            self._tune(tensors, sizes, device)
        passes = self._executors.get(device) or self.executors(device)
        if self.schedule.checks and device.type == "cpu":
            self._raise_for_indices(tensors, sizes)
        results = passes[0]([*tensors], sizes)
        if self.schedule.checks and device.type != "cpu":  # while the GPU is busy
            self._assert_indices(tensors, sizes)
        # Autograd forbids writing in place to a view that a custom function returns.
        outputs = results[: self.count]
        for i in self.fresh_views:
            outputs[i] = outputs[i].detach() if outputs[i]._is_view() else outputs[i]
        return outputs, results[self.count :], (passes[-1], sizes, device)

    def backward(
        self,
        given: list[Tensor],
        cotangents: Sequence[Tensor | None],
        call: Call,
    ) -> list[Tensor | None]:
        """Return each input's gradient. As in eager, it is None if only unused outputs need it.

        `given` holds the saved values, and is used up.
        """
        (run, sizes, device), schedule, unused = call, self.schedule, False
        for i in schedule.seeded:
            if (cotangent := cotangents[i]) is None:
                output, known = schedule.region.graph.outputs[i], self._by_symbol(sizes)
                shape = [ir.size_value(size, known) for size in output.shape]
                cotangent, unused = torch.zeros(shape, dtype=output.dtype, device=device), True
            given.append(cotangent)
        results: list[Tensor | None] = [*run(given, sizes), None]
        for k, first, same in self.repeats:
            results[k] = results[first] if same else cast(Tensor, results[k]).clone()
        for k, causes in enumerate(self.causes) if unused else ():
            if all(cotangents[i] is None for i in causes):
                results[k] = None
        return [*map(results.__getitem__, self.gradients)]


class _Region(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: tuple[Bound, list[int]], *tensors: Tensor) -> tuple[Tensor, ...]:
        bound, sizes = own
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
        return None, *bound.backward(saved, cotangents, call)


_apply = super(torch.autograd.Function, _Region).apply  # type: ignore[misc]
"""`_Region.apply`, without its Python loop over the arguments, which only functorch needs."""
