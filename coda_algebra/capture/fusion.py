"""The pipeline from Dynamo's graph to one that calls fused regions."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx

from coda_algebra.capture.attention import is_attention, speed_up_attention
from coda_algebra.capture.boundary import Cut, boundary
from coda_algebra.capture.deferred import defer
from coda_algebra.capture.dropout import split_dropout
from coda_algebra.capture.fragments import Translator
from coda_algebra.capture.partition import Group, partition
from coda_algebra.capture.program import Program, read
from coda_algebra.capture.regions import Regions, Traced
from coda_algebra.capture.unfused import describe
from coda_algebra.capture.values import example, hint, op_name, shape_of, storages, tensors
from coda_algebra.planner import Region, Unfused, plan_region
from coda_algebra.runtime.function import Bound, bind
from coda_algebra.runtime.gpu import is_hopper

_CHECKPOINT = "tag_activation_checkpoint"


@dataclass(frozen=True)
class Options:
    defer: bool = True
    arguments: Sequence[str] = ()  # the names of the positional arguments, for printing
    translate: Translator = field(default_factory=Translator)


@dataclass(frozen=True)
class Fused:
    graph: fx.Graph
    parts: list[Region | Unfused]  # in the order in which they run
    placed: set[tuple[Region, torch.device]]

    def prepare(self) -> None:
        """Plan every region and start compiling its kernels, so that all compile side by side."""
        for region, device in self.placed:
            if not is_hopper(device):
                _say_not_faster()
            bind(plan_region(region)).executors(device)


@functools.cache
def _say_not_faster() -> None:
    logging.getLogger("coda_algebra").warning(
        "coda_algebra: without a Hopper GPU, plans run step by step in PyTorch. "
        "The results are the same, but it is not faster."
    )


def fuse(module: fx.GraphModule, options: Options) -> Fused:
    """Return a copy of the module's graph, with regions in place of the calls that they cover."""
    graph = copy.deepcopy(module.graph)
    parts: dict[fx.Node, Sequence[Region | Unfused]] = {}
    placed: set[tuple[Region, torch.device]] = set()

    def enter_checkpoint(node: fx.Node) -> None:
        if op_name(node) == _CHECKPOINT:
            body: Any = module.get_submodule(node.all_input_nodes[0].target)  # type: ignore[arg-type]
            if "_checkpoint_context_fn" not in body.meta:
                inner = fuse(body, Options(False, (), options.translate))
                parts[node] = inner.parts
                placed.update(inner.placed)
                node.target = _checkpointed(fx.GraphModule(body, inner.graph))
                node.args, node.kwargs = node.args[1:], {}

    program = read(graph, options.translate, enter_checkpoint)
    speed_up_attention(program)
    split_dropout(program)
    cuts = partition(program)
    parts = describe(program, cuts.reasons) | parts
    rewriter = _Rewriter(program, Regions(program, options.arguments))
    # Later groups first: each group's inputs are still the traced nodes when it is replaced.
    for group in reversed(cuts.groups):
        device = tensors(group.members[0])[0].device
        for call, region in rewriter.replace(group, options.defer).items():
            parts[call] = [region]
            placed.add((region, device))
    for node in cuts.reasons:
        _tolerate_any_strides(node, program)
    for node in graph.nodes:
        node.meta = {}  # it would keep fake tensors and example inputs alive
    return Fused(graph, [part for node in graph.nodes for part in parts.get(node, ())], placed)


def _checkpointed(body: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo only tags a checkpoint, for a compiler that splits forward from backward later."""

    untraced = torch.compiler.disable(body.forward)  # the backward may run in compiled code too

    def checkpoint(*args: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(untraced, *args, use_reentrant=False)

    return checkpoint


def _tolerate_any_strides(node: fx.Node, program: Program) -> None:
    """Attention's result takes its layout from operands whose layout the regions chose."""
    if node.op == "call_method" and node.target in ("view", "view_as"):
        keeps_dtype = example(node).dtype == example(node.args[0]).dtype  # type: ignore[arg-type]
        if keeps_dtype and not program.changed & storages(node) and "size" not in node.kwargs:
            node.target = node.target.replace("view", "reshape")


def _runner(traced: Traced) -> Callable[..., tuple[Tensor, ...]]:
    """Return a function of the hidden sizes and the inputs."""
    symbols = tuple(traced.sizes)

    @functools.cache
    def bound(requires_grad: tuple[bool, ...]) -> Bound:
        return bind(plan_region(dataclasses.replace(traced.region, requires_grad=requires_grad)))

    def fused_region(sizes: Sequence[int], *inputs: Tensor) -> tuple[Tensor, ...]:
        # The tensors themselves say what needs a gradient, not the trace's forecast of them.
        recording = torch.is_grad_enabled()
        run = bound(tuple([recording and x.requires_grad for x in inputs]))
        return run(*inputs, sizes=dict(zip(symbols, sizes, strict=True)) if sizes else None)

    return fused_region


def laid_out(x: Tensor, order: list[int]) -> Tensor:
    """Return `x` with its axes dense in memory, from the slowest in `order` to the fastest."""
    if x.permute(order).is_contiguous():
        return x
    return x.permute(order).contiguous().permute(sorted(range(x.ndim), key=order.__getitem__))


class _Rewriter:
    def __init__(self, program: Program, regions: Regions) -> None:
        self.program, self.graph, self.regions = program, program.graph, regions
        self.runner = functools.cache(_runner)

    def replace(self, group: Group, may_defer: bool) -> dict[fx.Node, Region]:
        """Put a group's region in place of its members. Return the call, with its region."""
        edge = boundary(group, self.program, may_defer)
        new: dict[fx.Node, fx.Node] = {}
        calls = {}
        with self.graph.inserting_before(group.before):
            if edge.region.outputs:
                call = self.call(edge.region, new)
                calls[call] = self.regions(edge.region).region
            for view in edge.views:
                _tolerate_any_strides(view, self.program)
                new[view] = self.graph.node_copy(view, lambda x: new.get(x, x))
            for cut in edge.deferred:
                new[cut.outputs[0]] = self.call_later(cut)
        inside = set(group.members)
        for old, node in new.items():
            node.meta = old.meta
            old.replace_all_uses_with(node, lambda user: user not in inside)
        for node in reversed(group.members):
            self.graph.erase_node(node)
        return calls

    def sizes(self, traced: Traced) -> tuple[Any, ...]:
        return tuple(map(self.program.symbols.argument, traced.sizes.values()))

    def call(self, cut: Cut, new: dict[fx.Node, fx.Node]) -> fx.Node:
        traced = self.regions(cut)
        saves = any(traced.region.requires_grad)
        inputs = [self.unshared(x, x) if saves else x for x in cut.inputs]
        call = self.graph.call_function(self.runner(traced), (self.sizes(traced), *inputs))
        for i, (old, position) in enumerate(zip(cut.outputs, traced.positions, strict=True)):
            node = self.graph.call_method("__getitem__", (call, position))
            repeated = position in traced.positions[:i]
            node = (
                self.graph.call_method("clone", (node,)) if repeated else self.unshared(node, old)
            )
            new[old] = self.with_eager_layout(node, old, cut)
        return call

    def unshared(self, node: fx.Node, traced: fx.Node) -> fx.Node:
        """Copy a value that is written in place, since a region may save what eager does not."""
        is_written = self.program.changed & storages(traced)
        return self.graph.call_method("clone", (node,)) if is_written else node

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
        given = set().union(*map(storages, self.graph.find_nodes(op="placeholder")))
        given.update(*map(storages, self.graph.output_node().all_input_nodes))
        watched = [i for i, x in enumerate(cut.inputs) if given & storages(x)]

        def deferred_region(shape: list[int], sizes: Sequence[int], *inputs: Tensor) -> Tensor:
            return defer(lambda *xs: run(sizes, *xs)[0], inputs, watched, shape, dtype)

        shape = [self.program.symbols.argument(size) for size in shape_of(result)]
        return self.graph.call_function(deferred_region, (shape, self.sizes(traced), *cut.inputs))
