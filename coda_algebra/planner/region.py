"""What the planner takes, a region, and what it gives back, a schedule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coda_algebra.ir import Graph, Node
from coda_algebra.planner.steps import Pass


@dataclass(frozen=True)
class Region:
    """A graph without opaque ops, as traced. Equal regions share one schedule."""

    graph: Graph
    requires_grad: tuple[bool, ...]
    sizes: Mapping[Any, int] = field(default_factory=dict, hash=False)
    """An example value for each size symbol. Only costs depend on it."""
    differentiable_outputs: tuple[bool, ...] | None = None
    """Which outputs may get a cotangent. By default, all of them."""


class IndexCheck(NamedTuple):
    """Indices, computed from the inputs alone, that must lie in `range(size)`."""

    index: Node
    size: int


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
    seeded: tuple[int, ...] = ()
    receivers: tuple[int, ...] = ()
    checks: tuple[IndexCheck, ...] = ()
