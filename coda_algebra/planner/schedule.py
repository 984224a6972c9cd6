"""What the planner gives back: a schedule for each region, and the ops that are in none."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from coda_algebra.ir import Node
from coda_algebra.ir.steps import Pass, Step, unrolled
from coda_algebra.planner.derivation import Stage
from coda_algebra.planner.differentiation import Request
from coda_algebra.planner.options import Options
from coda_algebra.planner.region import Region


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
    """A distinct name for each stored value, and the user's for any other that has one."""
    origins: Mapping[Node, str] = field(default_factory=dict)
    seeded: tuple[int, ...] = ()
    receivers: tuple[int, ...] = ()
    checks: tuple[IndexCheck, ...] = ()
    options: Options = field(default_factory=Options)
    history: History | None = None
    """None if the region was left to PyTorch as it is."""
    recomputes: bool = False
    """Whether the backward repeats a product, which must not exceed the forward's maximum."""

    @property
    def passes(self) -> list[Pass]:
        return [self.forward, self.backward] if self.backward else [self.forward]

    @property
    def steps(self) -> list[Step]:
        """The forward's steps, and then the backward's."""
        return [step for work in self.passes for step in unrolled(work.steps)]

    @property
    def products(self) -> list[Node]:
        return [node for step in self.steps for node in step.body if node.op == "matmul"]

    @property
    def results(self) -> tuple[Node, ...]:
        """The region's outputs, as the forward gives them."""
        return self.forward.outputs[: len(self.region.graph.outputs)]

    @property
    def cotangents(self) -> tuple[Node, ...]:
        return self.backward.inputs[len(self.saved) :] if self.backward else ()

    @property
    def gradients(self) -> tuple[Node, ...]:
        return self.backward.outputs if self.backward else ()

    @property
    def stored(self) -> list[Node]:
        """Every value that is given in memory, or that a step puts there."""
        made = (node for step in self.steps for node in step.outputs)
        return list(dict.fromkeys([*self.forward.inputs, *self.cotangents, *made]))


@dataclass(frozen=True)
class Unfused:
    """An op outside every region, which PyTorch runs."""

    name: str
    reason: str
    origin: str = ""
    bytes: int = 0
    flops: int = 0
    has_backward: bool = True
