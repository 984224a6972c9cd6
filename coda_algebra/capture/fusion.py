"""The pipeline from Dynamo's graph to one that calls fused regions."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from coda_algebra.capture.attention import speed_up_attention
from coda_algebra.capture.dropout import split_dropout
from coda_algebra.capture.partition import partition
from coda_algebra.capture.program import read
from coda_algebra.capture.regions import Regions, Traced
from coda_algebra.capture.rewriting import Rewriter, tolerate_any_strides
from coda_algebra.capture.translation import Translator
from coda_algebra.capture.unfused import describe
from coda_algebra.capture.values import op_name, tensors
from coda_algebra.planner import Region, Unfused, plan_region
from coda_algebra.runtime.function import bind
from coda_algebra.runtime.gpu import is_hopper


@dataclass(frozen=True)
class Options:
    defer: bool = True
    arguments: Sequence[str] = ()  # the names of the positional arguments, for printing


@dataclass(frozen=True)
class _Known:
    """What a graph shares with the bodies of its checkpoints, so that equal layers cost one."""

    translate: Translator = field(default_factory=Translator)
    regions: dict[Hashable, Traced] = field(default_factory=dict)


@dataclass(frozen=True)
class Fused:
    graph: fx.Graph
    parts: list[Region | Unfused]  # in the order in which they run
    placed: list[tuple[Region, torch.device]]

    def prepare(self) -> None:
        """Plan every region and start compiling its kernels, so that all compile side by side."""
        for region, device in dict.fromkeys(self.placed):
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
    return _fuse(module, options, _Known())


def _fuse(module: fx.GraphModule, options: Options, known: _Known) -> Fused:
    graph = copy.deepcopy(module.graph)
    parts: dict[fx.Node, Sequence[Region | Unfused]] = {}
    placed: list[tuple[Region, torch.device]] = []

    def enter_checkpoint(node: fx.Node) -> None:
        if (body := _checkpoint_body(node, module)) is not None:
            inner = _fuse(body, Options(defer=False), known)
            parts[node] = inner.parts
            placed.extend(inner.placed)
            node.target = _checkpointed(fx.GraphModule(body, inner.graph))
            node.args, node.kwargs = node.args[1:], {}

    program = read(graph, known.translate, enter_checkpoint)
    speed_up_attention(program)
    split_dropout(program)
    cuts = partition(program)
    parts = describe(program, cuts.reasons) | parts
    rewriter = Rewriter(program, Regions(program, options.arguments, known.regions))
    # Later groups first: each group's inputs are still the traced nodes when it is replaced.
    for group in reversed(cuts.groups):
        device = tensors(group.members[0])[0].device
        for call, region in rewriter.replace(group, options.defer).items():
            parts[call] = [region]
            placed.append((region, device))
    for node in cuts.reasons:
        tolerate_any_strides(node, program)
    for node in graph.nodes:
        node.meta = {}  # it would keep fake tensors and example inputs alive
    return Fused(graph, [part for node in graph.nodes for part in parts.get(node, ())], placed)


def _checkpoint_body(node: fx.Node, module: fx.GraphModule) -> fx.GraphModule | None:
    """Return what a checkpoint runs. A selective one has none, as its policy names eager's ops."""
    if op_name(node) != "tag_activation_checkpoint":
        return None
    body: Any = module.get_submodule(str(node.all_input_nodes[0].target))
    return None if "_checkpoint_context_fn" in body.meta else body


def _checkpointed(body: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo only tags a checkpoint, for a compiler that splits forward from backward later."""
    untraced = torch.compiler.disable(body.forward)  # the backward may run in compiled code too

    def checkpoint(*args: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(untraced, *args, use_reentrant=False)

    return checkpoint
