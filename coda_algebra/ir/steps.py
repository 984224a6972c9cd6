"""What the planner hands to the executors: IR nodes, grouped into steps."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from coda_algebra.ir import Node, build, product, topological

Kind = Literal["gemm", "merge", "rows", "torch"]
VIEWS = ("reshape", "permute", "slice", "expand")
GUARD_MARGIN = 50
"""How far a row's maximum may exceed its estimate. exp(50) is about the root of float32's range."""


class Finish(NamedTuple):
    """A step that overwrites `value` with its product with a number."""

    value: Node
    scale: Node | None  # the number, if it is an input. At 1, the step then has nothing to do


@dataclass(frozen=True)
class Step:
    """One launch. It computes `outputs` from `inputs`, and keeps nothing in between.

    Each input is a stored value (an input of the pass, or an earlier step's output) or a view of
    one: a chain of reshape, permute, slice and expand. Each output is stored in its node's dtype.

    Outside `torch` steps, values are in row form: axis 0 counts rows (or is 1, for a value that
    all rows share), and the other axes have fixed sizes and count columns. An output of a kernel
    that sums or maximises over every column, or sums all rows or each sequence's, is stored as
    per-tile partials. Any kernel merges a row's partials as it reads them; partials over rows need
    a `merge` step. A merged value is stored as a `cast` of the reduction, even to its own dtype, so
    that each node has one form in memory.
    """

    kind: Kind
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    reason: str = ""  # why a `rows` or `torch` step is not part of a GEMM
    rules: tuple[str, ...] = ()
    rounded: tuple[Node, ...] = ()  # outputs that the step itself goes on to use as stored
    finish: Finish | None = None

    @property
    def body(self) -> list[Node]:
        """The nodes that the step computes, operands first."""
        given = set(self.inputs)
        return [node for node in topological(self.outputs, stop=given) if node not in given]

    @property
    def guards(self) -> list[Node]:
        """The outputs that a GEMM's epilogue uses before it has seen the whole row.

        It tries their estimates, and runs again if any turns out to be too low.
        """
        if self.kind != "gemm":
            return []
        return [x for x in self.outputs if (guard := guarded(x)) and guard.estimate in self.inputs]

    @property
    def patches(self) -> dict[Node, Node]:
        """The outputs that replace one element in each row of a temporary, each with that."""
        found = {}
        for output in self.outputs if self.kind == "rows" else ():
            selection = self._uncast(output)
            if selection.op != "where" or not is_position_test(selection.inputs[0]):
                continue
            _, element, whole = map(self._uncast, selection.inputs)
            alike = (whole.shape, whole.dtype) == (output.shape, output.dtype)
            is_temporary = whole in self.inputs and viewed(whole).op != "input"
            if alike and is_temporary and element.shape[1:] == (1,):
                found[output] = whole
        return found

    @property
    def partials(self) -> list[Node]:
        """The outputs that are stored as per-tile partials."""
        if self.kind == "torch":
            return []
        return [x for x in self.outputs if is_row_statistic(x) or is_sum_of_rows(x, self.inputs)]

    def _uncast(self, node: Node) -> Node:
        while node.op == "cast" and node not in self.inputs:
            node = node.inputs[0]
        return node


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
    live: Node | None = None  # a row where this is False adds exactly 0 to every output
    split: tuple[Node, ...] = ()  # of `summed`: held as bfloat16, with 8 more bits on the side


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


def is_row_statistic(node: Node) -> bool:
    """Whether the node sums or maximises over every column of each row."""
    if node.op not in ("sum", "max") or 0 in node.attrs[0]:
        return False
    return all(size == 1 for size in node.shape[1:])


def is_column_statistic(node: Node) -> bool:
    """Whether the node sums over the rows, and perhaps over the leading column axes too."""
    return node.op == "sum" and 0 in node.attrs[0]


def summed_by_sequence(node: Node, given: Container[Node] = ()) -> Node | None:
    """The rows whose sum the node is, if it has one sum for every so many adjacent rows.

    A step that is `given` each sequence as one row only sums some of that row's columns.
    """
    if node.op != "sum" or node.attrs[0] != (1,) or is_row_statistic(node):
        return None
    (grouped,) = node.inputs
    while grouped.op == "cast" and grouped not in given:
        (grouped,) = grouped.inputs
    if grouped.op != "reshape" or grouped in given or not grouped.dtype.is_floating_point:
        return None
    rows = product(grouped.shape[:2])
    return grouped.inputs[0] if grouped.inputs[0].shape[:1] == (rows,) != node.shape[:1] else None


def is_sum_of_rows(node: Node, given: Container[Node] = ()) -> bool:
    """Whether the node sums over all rows, or over those of each sequence."""
    return is_column_statistic(node) or summed_by_sequence(node, given) is not None


def is_over_rows(node: Node) -> bool:
    """Whether the node is a product that sums over the rows, as a weight's gradient is."""
    return node.op == "matmul" and node.inputs[0].op == "permute"


def is_position_test(node: Node) -> bool:
    """Whether the node compares each column's number with something, such as a label."""
    return node.op == "eq" and viewed(node.inputs[0]).op == "iota"


def running_max(node: Node) -> Node | None:
    """For a row's `sum(exp(x - m))` with `m = max(x)`, return `m`. The two merge as a pair."""
    if node.op != "sum" or not is_row_statistic(node) or node.inputs[0].op != "exp":
        return None
    shifted = node.inputs[0].inputs[0]
    if shifted.op != "add" or shifted.inputs[1].op != "neg":
        return None
    top = shifted.inputs[1].inputs[0]
    top = top.inputs[0] if top.op == "detach" else top
    paired = top.op == "max" and top.inputs[0] is shifted.inputs[0] and is_row_statistic(top)
    return top if paired else None


class Guard(NamedTuple):
    """An estimate of each row's maximum, which gives way to the maximum if it is far too low."""

    values: Node
    estimate: Node

    @property
    def node(self) -> Node:
        top = build.max(self.values, 1)
        return build.where(build.lt(GUARD_MARGIN, top - self.estimate), top, self.estimate)

    @property
    def sample(self) -> list[Node]:
        """The products that are computed for the estimate alone."""
        wanted = set(topological([self.values]))
        return [x for x in topological([self.estimate]) if x.op == "matmul" and x not in wanted]

    @property
    def parts(self) -> list[Node]:
        """The nodes between its operands and its result."""
        return [x for x in topological(self.node.inputs, stop=self) if x not in self and x.inputs]


def guarded(node: Node) -> Guard | None:
    """The guard that the node is, if it is one."""
    if node.op != "where" or node.rank != 2 or node.inputs[1].op != "max":
        return None
    _, top, estimate = node.inputs
    guard = Guard(top.inputs[0], estimate)
    return guard if estimate.shape == top.shape and guard.node is node else None


def viewed(node: Node, stored: Container[Node] = ()) -> Node:
    """Return the value that `node` is a view of: the first that is `stored`, or is no view."""
    while node not in stored and node.op in VIEWS:
        node = node.inputs[0]
    return node


def rearranged(node: Node) -> Node:
    """The value whose elements, all of them, the node only rearranges."""
    while node.op in ("reshape", "permute"):
        node = node.inputs[0]
    return node
