"""The floor of a benchmark: a plan's matrix products and its attention, with nothing between."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import guarded
from coda_algebra.planner import Schedule
from coda_algebra.report import Plan
from coda_algebra.runtime.timing import Work


def floor(plan: Plan, forward: Work, device: str) -> Work:
    """`forward` runs the target in eager PyTorch. It is called once, to see the attention."""

    @functools.cache  # products of one shape share their operands, to save memory
    def operand(side: int, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool) -> Tensor:
        if transposed:
            return operand(side, (*shape[:-2], shape[-1], shape[-2]), dtype, False).mT
        return torch.randn(shape, dtype=dtype, device=device)

    calls: list[Work] = []
    for schedule in (part for part in plan.parts if isinstance(part, Schedule)):
        sizes = schedule.region.example_sizes
        for product in _needed_products(schedule):
            operands = []
            for side, x in enumerate(product.inputs):
                shape = tuple(ir.size_value(size, sizes) for size in x.shape)
                operands.append(operand(side, shape, x.dtype, _is_transposed(x)))
            calls.append(functools.partial(torch.matmul, *operands))
    with _Attention() as attention:
        forward()
    calls += attention.calls

    def run() -> None:
        for call in calls:
            call()

    return run


def _needed_products(schedule: Schedule) -> list[Node]:
    """All but the sample for an estimated shift, which other plans do without."""
    guards = (guarded(node) for step in schedule.steps for node in step.guards)
    samples = {product for guard in guards if guard for product in guard.sample}
    return [product for product in schedule.products if product not in samples]


def _is_transposed(node: Node) -> bool:
    while node.op in ("cast", "slice"):
        node = node.inputs[0]
    return node.op == "permute" and node.attrs[0] == (1, 0)


class _Attention(TorchFunctionMode):
    """Records each attention as a call that repeats it, with its backward if it has one."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Work] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            self.calls.append(_repeated((args, kwargs or {}), torch.randn_like(result)))
        return result


def _repeated(arguments: Any, cotangent: Tensor) -> Work:
    def leaf(x: Tensor) -> Tensor:
        return x.detach().requires_grad_(x.requires_grad and torch.is_grad_enabled())

    args, kwargs = arguments = pytree.tree_map_only(Tensor, leaf, arguments)
    leaves = [x for x in pytree.tree_leaves(arguments) if getattr(x, "requires_grad", False)]

    def call() -> object:
        result = F.scaled_dot_product_attention(*args, **kwargs)
        return torch.autograd.grad(result, leaves, cotangent) if leaves else result

    return call
