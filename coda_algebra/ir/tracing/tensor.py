"""Tensors that hold a node instead of data, with PyTorch's aliasing between views."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from coda_algebra.ir import build
from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.aten.indexing import slice_scatter
from coda_algebra.ir.node import Node
from coda_algebra.ir.sizes import product
from coda_algebra.ir.tracing.symbolic import to_torch
from coda_algebra.ir.transposes import of_permute

View = Callable[[Node], Node]


@dataclass
class Storage:
    """The current value of a tensor and all its views."""

    node: Node
    may_be_copied: bool = False
    """Whether a view was made by `reshape` or the like, which copies at some strides."""


class Traced(torch.Tensor):
    """A tensor whose value is its `views` applied in turn to its storage."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    shared: Storage
    views: tuple[View, ...]
    last_read: tuple[Node, Node]

    @staticmethod
    def __new__(cls: type, node: Node, parent: Traced | None = None, view: Any = None) -> Any:
        strides = [product(node.shape[axis + 1 :]) for axis in range(node.rank)]
        return torch.Tensor._make_wrapper_subclass(
            cls, [*map(to_torch, node.shape)], [*map(to_torch, strides)], 0, dtype=node.dtype
        )

    def __init__(self, node: Node, parent: Traced | None = None, view: Any = None) -> None:
        self.shared = Storage(node) if parent is None else parent.shared
        self.views = () if parent is None else (*parent.views, view)
        self.last_read = (self.shared.node, node)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unsupported("a traced tensor is used outside the call that made it")

    def _viewed(self, node: Node) -> Node:
        for view in self.views:
            node = view(node)
        return node

    def read(self) -> Node:
        """The value now, after any writes through other views."""
        if self.last_read[0] is not self.shared.node:
            self.last_read = (self.shared.node, self._viewed(self.shared.node))
        return self.last_read[1]

    def write(self, value: Node) -> None:
        """Overwrite the elements of the storage that this tensor shows."""
        whole = self.shared.node
        hole = build.input("storage", whole.shape, whole.dtype)
        self.shared.node = _written(self._viewed(hole), value, whole)


def _written(window: Node, value: Node, whole: Node) -> Node:
    """Carry `value` back through the chain of layout ops that leads to `window`."""
    chain = []
    while window.inputs:
        chain.append(window)
        window = window.inputs[0]
    sources = []
    for step in reversed(chain):
        sources.append(whole)
        whole = Node(step.op, (whole,), step.attrs, step.shape, step.dtype)
    for step, source in zip(chain, reversed(sources), strict=True):
        if step.op == "slice":
            value = slice_scatter(source, value, *step.attrs)
        elif step.op == "permute":
            value = of_permute(step, value, 0)
        elif step.op in ("reshape", "detach"):
            value = build.reshape(value, source.shape)
        else:
            raise Unsupported(f"an in-place write through a view made by {step.op}")
    return value
