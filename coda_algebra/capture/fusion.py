"""The pipeline from Dynamo's graph to one that calls fused regions."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from coda_algebra.capture.attention import speed_up_attention
from coda_algebra.capture.dropout import split_dropout
from coda_algebra.capture.fragments import Translator
from coda_algebra.capture.partition import partition
from coda_algebra.capture.program import read
from coda_algebra.capture.regions import Regions
from coda_algebra.capture.rewriting import Rewriter, tolerate_any_strides
from coda_algebra.capture.unfused import describe
from coda_algebra.capture.values import op_name, tensors
from coda_algebra.planner import Region, Unfused, plan_region
from coda_algebra.runtime.function import bind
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
    rewriter = Rewriter(program, Regions(program, options.arguments))
    # Later groups first: each group's inputs are still the traced nodes when it is replaced.
    for group in reversed(cuts.groups):
        device = tensors(group.members[0])[0].device
        for call, region in rewriter.replace(group, options.defer).items():
            parts[call] = [region]
            placed.add((region, device))
    for node in cuts.reasons:
        tolerate_any_strides(node, program)
    for node in graph.nodes:
        node.meta = {}  # it would keep fake tensors and example inputs alive
    return Fused(graph, [part for node in graph.nodes for part in parts.get(node, ())], placed)


def _checkpointed(body: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo only tags a checkpoint, for a compiler that splits forward from backward later."""
    untraced = torch.compiler.disable(body.forward)  # the backward may run in compiled code too

    def checkpoint(*args: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(untraced, *args, use_reentrant=False)

    return checkpoint
