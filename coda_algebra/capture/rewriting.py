"""Replace groups of calls by their regions, keeping eager's aliases and layouts."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from coda_algebra.capture.attention import is_attention
from coda_algebra.capture.boundary import Cut, boundary
from coda_algebra.capture.deferred import defer
from coda_algebra.capture.partition import Group
from coda_algebra.capture.program import Program
from coda_algebra.capture.regions import Regions, Traced
from coda_algebra.capture.symbols import hint, shape_of
from coda_algebra.capture.values import example, op_name, operands, storages
from coda_algebra.capture.zero_gradients import Run, with_zero_gradients
from coda_algebra.lower.device.copying import copied_into
from coda_algebra.planner import Region, plan_region
from coda_algebra.runtime.function import bind

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def tolerate_any_strides(node: fx.Node, program: Program) -> None:
    """Attention's result takes its layout from operands whose layout the regions chose."""
    if node.op == "call_method" and node.target in ("view", "view_as"):
        keeps_dtype = example(node).dtype == example(operands(node)[0]).dtype
        if keeps_dtype and not program.is_changed(node) and "size" not in node.kwargs:
            node.target = node.target.replace("view", "reshape")


def _runner(traced: Traced) -> Run:
    """Return a function of the hidden sizes and the inputs."""
    symbols, frozen = tuple(traced.sizes), (False,) * len(traced.region.requires_grad)

    @functools.cache
    def bound(requires_grad: tuple[bool, ...]) -> Run:
        schedule = plan_region(dataclasses.replace(traced.region, requires_grad=requires_grad))
        forgotten = {i for i, needs in enumerate(requires_grad) if needs} - set(schedule.receivers)
        return with_zero_gradients(bind(schedule), [sorted(x & forgotten) for x in traced.links])

    def fused_region(sizes: Sequence[int], *inputs: Tensor) -> tuple[Tensor, ...]:
        # The tensors themselves say what needs a gradient, not the trace's forecast of them.
        run = bound(tuple(map(_REQUIRES_GRAD, inputs)) if torch.is_grad_enabled() else frozen)
        return run(*inputs, sizes=dict(zip(symbols, sizes, strict=True)) if sizes else None)

    return fused_region


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return copied_into(x.new_empty(x.shape), x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def contiguous(x: Tensor) -> Tensor:
    """`x.contiguous()`, with a faster copy."""
    return x if x.is_contiguous() else _Copy.apply(x)


def laid_out(x: Tensor, order: list[int]) -> Tensor:
    """Return `x` with its axes dense in memory, from the slowest in `order` to the fastest."""
    if x.permute(order).is_contiguous():
        return x
    inverse = [order.index(axis) for axis in range(x.ndim)]
    return x.permute(order).contiguous().permute(inverse)


class Rewriter:
    def __init__(self, program: Program, regions: Regions) -> None:
        self.program, self.graph, self.regions = program, program.graph, regions
        self.runner = functools.cache(_runner)

    def replace(self, group: Group, may_defer: bool) -> dict[fx.Node, Region]:
        """Put a group's region in place of its members. Return any call, with its region."""
        edge = boundary(group, self.program, may_defer)
        new: dict[fx.Node, fx.Node] = {}
        calls = {}
        with self.graph.inserting_before(group.before):
            if edge.region.outputs:
                call = self.call(edge.region, new)
                calls[call] = self.regions(edge.region).region
            for view in edge.views:
                tolerate_any_strides(view, self.program)
                new[view] = self.graph.node_copy(view, lambda x: new.get(x, x))
            for cut in edge.deferred:
                new[cut.outputs[0]] = self.call_later(cut)
        inside = set(group.members)
        for old, node in new.items():
            node.meta = old.meta
            old.replace_all_uses_with(node, lambda user: user not in inside)
            self.copy_for_convolutions(node)
        for node in reversed(group.members):
            self.graph.erase_node(node)
        return calls

    def sizes(self, traced: Traced) -> tuple[Any, ...]:
        return tuple(map(self.program.symbols.argument, traced.sizes.values()))

    def call(self, cut: Cut, new: dict[fx.Node, fx.Node]) -> fx.Node:
        traced = self.regions(cut)
        saves = any(traced.region.requires_grad)
        # A region may save what eager does not, so it shares nothing that is written in place.
        inputs = [self.copy(x) if saves and self.program.may_change(x) else x for x in cut.inputs]
        call = self.graph.call_function(self.runner(traced), (self.sizes(traced), *inputs))
        for i, (old, position) in enumerate(zip(cut.outputs, traced.positions, strict=True)):
            node = self.graph.call_function(operator.getitem, (call, position))
            is_repeat = position in traced.positions[:i]
            if is_repeat or self.program.is_changed(old):
                node = self.copy(node)
            new[old] = self.with_eager_layout(node, old, cut)
        return call

    def copy(self, node: fx.Node) -> fx.Node:
        return self.graph.call_method("clone", (node,))

    def copy_for_convolutions(self, node: fx.Node) -> None:
        """`conv1d` would make a transposed input contiguous, slowly, and again in its backward."""
        for user in [x for x in node.users if op_name(x) == "conv1d" and x.args[:1] == (node,)]:
            with self.graph.inserting_before(user):
                user.update_arg(0, self.graph.call_function(contiguous, (node,)))

    def with_eager_layout(self, node: fx.Node, old: fx.Node, cut: Cut) -> fx.Node:
        x = example(old)
        if all(user in cut.members or is_attention(user) for user in old.users):
            return node
        order = sorted(range(x.ndim), key=lambda axis: -hint(x.stride(axis)))
        if order == sorted(order):
            return self.graph.call_method("contiguous", (node,))
        return self.graph.call_function(laid_out, (node, order))

    def call_later(self, cut: Cut) -> fx.Node:
        traced, result = self.regions(cut), example(cut.outputs[0])
        run, dtype = self.runner(traced), result.dtype
        given = storages(*self.graph.find_nodes(op="placeholder")) | self.program.returned()
        watched = [i for i, x in enumerate(cut.inputs) if given & storages(x)]

        def deferred_region(shape: list[int], sizes: Sequence[int], *inputs: Tensor) -> Tensor:
            later = defer(lambda *xs: run(sizes, *xs)[0], inputs, watched, shape, dtype)
            return later.detach() if traced.region.is_detached else later

        shape = [self.program.symbols.argument(size) for size in shape_of(result)]
        return self.graph.call_function(deferred_region, (shape, self.sizes(traced), *cut.inputs))
