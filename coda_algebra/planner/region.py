"""What the planner takes, a region, and what it gives back, a schedule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import sympy

from coda_algebra import ir
from coda_algebra.ir import Graph, Node, Sizes
from coda_algebra.ir.steps import Pass
from coda_algebra.planner.backward import Request, varying
from coda_algebra.planner.derivation import Stage
from coda_algebra.planner.options import Options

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
    def example_sizes(self) -> Sizes:
        """`sizes`, with a value for every symbol that it leaves out."""
        nodes = ir.topological(self.graph.inputs + self.graph.outputs)
        sizes = {size for node in nodes for size in node.shape if isinstance(size, sympy.Expr)}
        symbols = sorted({symbol for size in sizes for symbol in size.free_symbols}, key=str)
        return {s: self.sizes.get(s, self.sizes.get(s.name, _EXAMPLE_SIZE)) for s in symbols}

    @cached_property
    def is_detached(self) -> bool:
        """Whether no output has a gradient, whichever inputs require one."""
        outputs = self.graph.outputs
        return varying(ir.topological(outputs), self.graph.inputs).isdisjoint(outputs)


class IndexCheck(NamedTuple):
    """Indices, computed from the inputs alone, that must lie in `range(size)`."""

    indices: Node
    size: int


class History(NamedTuple):
    """How a schedule was derived. It guides `Plan.verify`, which takes none of it on trust."""

    forward: tuple[Stage, ...]
    request: Request
    joint: tuple[Stage, ...]


@dataclass(frozen=True, eq=False)
class Schedule:
    """How a region runs.

    `forward` takes the region's inputs, and gives its outputs followed by `saved`. `backward`
    takes `saved` followed by a cotangent for each output listed in `seeded`, and gives a gradient
    for each input listed in `receivers`.
    """

    region: Region
    forward: Pass
    backward: Pass | None
    saved: tuple[Node, ...]
    names: Mapping[Node, str]
    origins: Mapping[Node, str] = field(default_factory=dict)
    seeded: tuple[int, ...] = ()
    receivers: tuple[int, ...] = ()
    checks: tuple[IndexCheck, ...] = ()
    options: Options = field(default_factory=Options)
    history: History | None = None
    """None if the region was left to PyTorch as it is."""


@dataclass(frozen=True)
class Unfused:
    """An op outside every region, which PyTorch runs."""

    name: str
    reason: str
    origin: str = ""
    bytes: int = 0
    flops: int = 0
    has_backward: bool = True
