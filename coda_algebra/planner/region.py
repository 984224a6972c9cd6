"""What the planner takes: a region of the traced program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from coda_algebra import ir
from coda_algebra.ir import Graph, Node, Sizes
from coda_algebra.ir.sizes import symbols_in
from coda_algebra.planner.differentiation import varying

_EXAMPLE_SIZE = 1024


@dataclass(frozen=True)
class Region:
    """A graph without opaque ops, as traced. Equal regions share one schedule."""

    graph: Graph
    requires_grad: tuple[bool, ...]
    sizes: Mapping[Any, int] = field(default_factory=dict, hash=False)
    """An example value for each size symbol. They decide costs and loops, never a kernel."""
    differentiable_outputs: tuple[bool, ...] | None = None
    """Which outputs may get a cotangent. By default, all of them."""

    @cached_property
    def nodes(self) -> list[Node]:
        return ir.topological(self.graph.inputs + self.graph.outputs)

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        return {node.dtype for node in self.nodes}

    @property
    def trained(self) -> list[int]:
        """The positions of the inputs that require a gradient."""
        return [i for i, flag in enumerate(self.requires_grad) if flag]

    @property
    def differentiable(self) -> list[int]:
        """The positions of the outputs that may get a cotangent."""
        flags = self.differentiable_outputs or [True] * len(self.graph.outputs)
        return [i for i, flag in enumerate(flags) if flag]

    @cached_property
    def example_sizes(self) -> Sizes:
        """`sizes`, with a value for every symbol that it leaves out."""
        symbols = symbols_in({size for node in self.nodes for size in node.shape})
        return {s: self.sizes.get(s, self.sizes.get(s.name, _EXAMPLE_SIZE)) for s in symbols}

    @cached_property
    def is_detached(self) -> bool:
        """Whether no output has a gradient, whichever inputs require one."""
        return varying(self.nodes, self.graph.inputs).isdisjoint(self.graph.outputs)
