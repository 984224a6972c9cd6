"""Eager gives zeros to an input that a formula forgets, as `sign(w)` does. Optimizers skip None."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from coda_algebra import ir
from coda_algebra.capture.boundary import Cut
from coda_algebra.capture.program import Program
from coda_algebra.capture.values import is_pick, is_trained, op_name, operands

Run = Callable[..., tuple[Tensor, ...]]


def eager_links(cut: Cut, program: Program) -> list[frozenset[int]]:
    """For each output, the inputs that eager's backward reaches from it."""
    reached = {node: frozenset([i]) for i, node in enumerate(cut.inputs)}
    for node in cut.members:
        is_tracked = node not in program.untracked and is_trained(node)
        sources = _read(node, program) if is_tracked else []
        reached[node] = frozenset().union(*(reached[x] for x in sources))
    return [reached[node] for node in cut.outputs]


def _read(node: fx.Node, program: Program) -> Sequence[fx.Node]:
    """The operands that lend a call more than a shape or a dtype."""
    if is_pick(node):
        (call,), index = operands(node), cast(int, node.args[1])
        fragment = program.fragments[call]
        used = ir.topological([fragment.results[index]])
        return [x for x, own in zip(operands(call), fragment.inputs, strict=True) if own in used]
    name = op_name(node)
    if name.endswith("_like") or name.startswith("new_") or program.fragments[node].uses("detach"):
        return []
    return operands(node)[:1] if name.endswith("_as") or name == "to" else operands(node)


def with_zero_gradients(run: Run, forgotten: Sequence[Sequence[int]]) -> Run:
    """Make each of a region's outputs give zeros to its forgotten inputs."""

    def linked(*inputs: Tensor, **options: Any) -> tuple[Tensor, ...]:
        pairs = zip(run(*inputs, **options), forgotten, strict=True)
        return tuple(_Link.apply(x, *(inputs[i] for i in own)) if own else x for x, own in pairs)

    return linked if any(forgotten) else run


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.forms = [(x.shape, x.dtype, x.device) for x in inputs]
        return output.detach()  # autograd forbids writing in place to a view made here

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
        zeros = (torch.zeros(shape, dtype=dtype, device=place) for shape, dtype, place in ctx.forms)
        return cotangent, *zeros
