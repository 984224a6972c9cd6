"""What the planner hands to the executors: IR nodes, grouped into steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from coda_algebra.ir import Node

Kind = Literal["gemm", "merge", "rows", "torch"]


@dataclass(frozen=True)
class Step:
    """One launch. It computes `outputs` from `inputs`, and keeps nothing in between.

    Each input is a stored value (an input of the pass, or an earlier step's output) or a view of
    one: a chain of reshape, permute, slice and expand. Each output is stored in its node's dtype.

    Outside `torch` steps, values are in row form: axis 0 counts rows (or is 1, for a value that
    all rows share), and the other axes have fixed sizes and count columns. An output of a kernel
    that sums or maximises over every column, or over the rows, is stored as per-tile partials.
    Any kernel merges a row's partials as it reads them; partials over rows need a `merge` step.
    """

    kind: Kind
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    reason: str = ""  # why a `rows` or `torch` step is not part of a GEMM
    rules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Loop:
    """Steps that run on `rows` rows at a time, so that their temporaries stay small.

    The steps are written over all rows, as if there were no loop. No partials cross its edge.
    """

    steps: tuple[Step, ...]
    rows: int
    sliced: tuple[Node, ...]  # the steps' inputs from outside that are cut along axis 0
    stacked: tuple[Node, ...]  # outputs that leave the loop, each chunk filling its own rows
    summed: tuple[Node, ...]  # outputs that leave the loop, added up over chunks in float32


@dataclass(frozen=True)
class Pass:
    """A forward or a backward. Its outputs are stored values or views of them."""

    inputs: tuple[Node, ...]
    steps: tuple[Step | Loop, ...]
    outputs: tuple[Node, ...]


def unrolled(steps: Sequence[Step | Loop]) -> Iterator[Step]:
    """Yield every step once, those inside loops included."""
    for step in steps:
        yield from step.steps if isinstance(step, Loop) else (step,)
