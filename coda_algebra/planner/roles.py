"""What each node of a program in row form is to a kernel, and what it must wait for."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import (
    VIEWS,
    is_column_statistic,
    is_row_statistic,
    rearranged,
    running_max,
    viewed,
)
from coda_algebra.planner import estimates
from coda_algebra.planner.dependence import has_many_tokens
from coda_algebra.planner.derivation import Derivation, widest
from coda_algebra.planner.locality import is_join, why_nonlocal
from coda_algebra.proofs.footprints import MAX_GROUP
from coda_algebra.proofs.infinities import COMPARISONS
from coda_algebra.rules.matching import is_row_vector, width
from coda_algebra.rules.row_form import is_constant


class Role(enum.Enum):
    INPUT = enum.auto()
    LOCAL = enum.auto()  # a tile of it needs only the same tile of its operands
    ACCUMULATOR = enum.auto()  # a product, or a sum of products
    TERM = enum.auto()  # part of such a sum, or of a guard
    ROW_STATISTIC = enum.auto()
    COLUMN_STATISTIC = enum.auto()
    GUARD = enum.auto()  # an estimated maximum, which the GEMM that checks it can already use
    VIEW = enum.auto()  # free, but only of a value in memory
    JOIN = enum.auto()  # wide pieces side by side, which exist together only in memory
    FOREIGN = enum.auto()  # left to PyTorch


STATISTICS = (Role.ROW_STATISTIC, Role.COLUMN_STATISTIC)


class Needs(NamedTuple):
    """Where a value's chain of local ops ends."""

    near: frozenset[Node] = frozenset()  # accumulators, tile for tile
    far: frozenset[Node] = frozenset()  # what must come from an earlier step


def in_rows(node: Node) -> bool:
    """Whether the node has rows and a fixed, nonzero number of columns."""
    return node.rank >= 2 and all(isinstance(size, int) and size for size in node.shape[1:])


def _group(node: Node, axis: int) -> int:
    """How many adjacent columns an op along this axis mixes."""
    return math.prod(node.shape[axis:])


def role_of(node: Node) -> Role:
    """How far one op reaches."""
    if node.op == "input":
        return Role.INPUT
    if is_constant(node):
        return Role.LOCAL
    shaped = in_rows(node) and all(in_rows(x) or not x.rank for x in node.inputs)
    if node.op in VIEWS:
        return Role.LOCAL if _moves_locally(node, shaped) else Role.VIEW
    if node.op == "matmul":
        fits = node.rank == 2 and in_rows(node) and node.dtype.is_floating_point
        return Role.ACCUMULATOR if fits and node.inputs[0].shape[1] != 0 else Role.FOREIGN
    if not shaped:
        return Role.FOREIGN
    if node.op == "cat" and node.attrs[0]:
        if _group(node, node.attrs[0]) <= MAX_GROUP:
            return Role.LOCAL
        return Role.JOIN if node.attrs[0] == 1 else Role.FOREIGN
    if is_row_statistic(node):
        return Role.ROW_STATISTIC
    if is_column_statistic(node):
        leading = math.prod(node.shape[: max(node.attrs[0])]) == 1
        return Role.COLUMN_STATISTIC if leading else Role.FOREIGN
    if node.op in ("sum", "max") and (first := min(node.attrs[0])):
        return Role.LOCAL if _group(node.inputs[0], first) <= MAX_GROUP else Role.FOREIGN
    return Role.LOCAL if ir.is_elementwise(node.op) else Role.FOREIGN


def _moves_locally(node: Node, shaped: bool) -> bool:
    (x,) = node.inputs
    if x.op == "iota" or not x.rank:
        return in_rows(node) and (is_constant(x) or (x.op == "iota" and node.shape[0] == 1))
    if not shaped or node.op == "permute":
        return False
    if node.op != "slice":
        return node.op == "expand" or node.shape[0] == x.shape[0]
    axis, _, _, step = node.attrs
    if axis == 0:
        return False
    periodic = step > 1 and node.shape[axis] * step == x.shape[axis]
    group = step * _group(x, axis + 1) if periodic else _group(x, axis)
    return group <= MAX_GROUP


def _compared_with_maxima(nodes: Iterable[Node]) -> list[tuple[Node, Node]]:
    """Each `x` and `max(x)` that are compared, as they are in the gradient of the maximum."""
    tests = (node.inputs for node in nodes if node.op in COMPARISONS)
    pairs = ((x, viewed(top)) for pair in tests for x, top in (pair, pair[::-1]))
    maxima = ((x, top) for x, top in pairs if top.op == "max")
    return [(x, top) for x, top in maxima if rearranged(top.inputs[0]) is rearranged(x)]


def wide_sums(nodes: Iterable[Node]) -> list[Node]:
    """The sums of groups of columns that no tile holds, but that could each be a row."""
    sums = (x for x in nodes if x.op == "sum" and x.attrs[0] == (2,) and in_rows(x.inputs[0]))
    return [x for x in sums if role_of(x) is Role.FOREIGN]


def _unsigned(node: Node) -> Node:
    while node.op in ("abs", "neg", "reshape"):
        node = node.inputs[0]
    return node


class Roles:
    """The roles and needs of a program's nodes. `kept` values are only ever read from memory.

    Row kernels compute the `wide` sums.
    """

    def __init__(
        self, program: Derivation, working: torch.dtype, kept: set[Node], wide: Collection[Node]
    ) -> None:
        self.notes, self.working = program.notes, working
        self.tall = has_many_tokens(program.nodes)
        self.slow = self._slow_products(program.nodes)
        self.guards = estimates.guards(program)
        self.patched, self.rescaled = estimates.patched(program), estimates.rescaled(program)
        self.kept = kept | {guard.estimate for guard in self.guards.values()}
        self.exact: set[Node] = set()  # recomputing it could change its last bit, which matters
        self._hold_compared_values(program.nodes)
        for _, element, exponentials in (node.inputs for node in self.patched):
            self.kept.add(element)
            self.exact.add(exponentials)

        self.role: dict[Node, Role] = {}
        self.needs: dict[Node, Needs] = {}
        self.precision: dict[Node, torch.dtype] = {}  # the dtype to store it in
        self.generated: set[Node] = set()  # made from no input, and by no GEMM or statistic
        self._per_group: set[Node] = set()  # one value for each group of columns
        self._regrouped: set[Node] = set()  # its chain of local ops moves columns
        self._by_head: set[Node] = set()  # its chain has a sum that no tile holds
        self._verdicts: dict[tuple[Node, Node], bool] = {}
        known = dict.fromkeys(self.slow, Role.FOREIGN) | dict.fromkeys(self.guards, Role.GUARD)
        known |= dict.fromkeys(wide, Role.LOCAL)
        known |= {part: Role.TERM for guard in self.guards.values() for part in guard.parts}
        for node in program.nodes:
            self.role[node] = known.get(node) or role_of(node)
            if self._adds_products(node, program):
                self.role |= {node: Role.ACCUMULATOR} | dict.fromkeys(node.inputs, Role.TERM)
            is_free = self.role[node] not in (Role.INPUT, Role.ACCUMULATOR, *STATISTICS)
            if is_free and self.generated.issuperset(node.inputs):
                self.generated.add(node)
            if self._is_per_group(node):
                self._per_group.add(node)
            if node in self.exact and (is_join(node) or node in self._per_group):
                self.kept.add(node)  # the step that takes its maximum may be unable to store it
            if self._is_regrouped(node):
                self._regrouped.add(node)
            maps = (x for x in node.inputs if self.role[x] not in STATISTICS)
            if node in wide or (self._is_chained(node) and not self._by_head.isdisjoint(maps)):
                self._by_head.add(node)
            self.needs[node] = self._needs(node)
            self.precision[node] = self._precision(node)

    def products(self, accumulator: Node) -> list[Node]:
        """The matmuls that an accumulator adds up."""
        if accumulator.op == "matmul":
            return [accumulator]
        return [product for x in accumulator.inputs for product in self.products(x)]

    def operand_dtype(self, accumulator: Node) -> torch.dtype:
        return self.notes[self.products(accumulator)[0]].dtype or self.working

    def base(self, node: Node, dtype: torch.dtype | None = None) -> Node:
        """The value that must be in memory for `node` to be, in `dtype` if that is given."""
        chain = [node]
        while self._is_view(chain[-1]):
            chain.append(chain[-1].inputs[0])
        if chain[-1].op == "input" and dtype not in (None, self.precision[chain[-1]]):
            return next((x for x in reversed(chain) if x.rank == 2), node)  # to be cast
        return chain[-1]

    def is_read(self, node: Node) -> bool:
        """Whether the node's users read it from memory rather than compute it."""
        return self.role[node] in (Role.VIEW, Role.JOIN, Role.FOREIGN) or node in self.kept

    def operands(self, node: Node) -> tuple[Node, ...]:
        """The operands that a kernel computing the node needs values of."""
        if node in self.guards:
            return self.guards[node]
        counts_columns = node.op == "reshape" and node.inputs[0].op == "iota"
        return () if counts_columns and self.role[node] is Role.LOCAL else node.inputs

    def is_local(self, node: Node, accumulator: Node) -> bool:
        """Whether each tile of the node needs only one tile of the accumulator.

        Roles settle that for one op. Where columns move, the groups of several ops may combine
        into one that is too wide, so the verifier's test decides.
        """
        if node in self._by_head:
            return False
        near, far = self.needs[node]
        if node not in self._regrouped or accumulator not in near:
            return True
        if (node, accumulator) not in self._verdicts:
            given = (near | far) - {accumulator}
            self._verdicts[node, accumulator] = not why_nonlocal(accumulator, [node], given)
        return self._verdicts[node, accumulator]

    def storable(self, node: Node) -> bool:
        """Whether a kernel can write the node out as a tile."""
        if self.role[node] is Role.ACCUMULATOR:
            return True
        tile = self.role[node] is Role.LOCAL and in_rows(node) and not is_row_vector(node)
        return tile and node.dtype.is_floating_point and node not in self._per_group

    def is_constant_row(self, node: Node) -> bool:
        """Whether the node is one row of a constant, which a kernel can fill."""
        one_row = in_rows(node) and node.shape[0] == 1
        return one_row and node.op == "expand" and is_constant(node.inputs[0])

    def _slow_products(self, nodes: Iterable[Node]) -> set[Node]:
        """Beside 16-bit GEMMs, wider ones must not attract epilogues: no kernel could run them."""
        sizes = {x: self.operand_dtype(x).itemsize for x in nodes if x.op == "matmul"}
        return {x for x, size in sizes.items() if size > 2 and 2 in sizes.values()}

    def _hold_compared_values(self, nodes: Iterable[Node]) -> None:
        """A value that is compared with its maximum is computed once, or none might equal it."""
        for x, top in _compared_with_maxima(nodes):
            role, source = role_of(top), viewed(x)
            if role is Role.ROW_STATISTIC:
                self.exact.add(_unsigned(x))
            elif role is Role.FOREIGN and role_of(source) is Role.LOCAL and source.inputs:
                self.kept.add(source)

    def _is_view(self, node: Node) -> bool:
        if node.op not in VIEWS or node in self.kept or self.is_constant_row(node):
            return False
        local_slice = node.op == "slice" and self.role[node] is Role.LOCAL
        return not local_slice or not viewed(node).inputs

    def _adds_products(self, node: Node, program: Derivation) -> bool:
        def fits(x: Node) -> bool:
            alone = len(program.users[x]) == 1 and x not in self.kept
            return self.role[x] is Role.ACCUMULATOR and alone and x.shape == node.shape

        if node.op != "add" or not all(map(fits, node.inputs)):
            return False
        return len(set(map(self.operand_dtype, node.inputs))) == 1

    def _is_per_group(self, node: Node) -> bool:
        if self.role[node] is not Role.LOCAL:
            return False
        inherited = (x in self._per_group and width(x) == width(node) for x in node.inputs)
        return node.op in ("sum", "max") or any(inherited)

    def _is_regrouped(self, node: Node) -> bool:
        if self.role[node] is Role.LOCAL and node.op in ("slice", "cat", "sum", "max"):
            return True
        return self._is_chained(node) and not self._regrouped.isdisjoint(node.inputs)

    def _is_chained(self, node: Node) -> bool:
        return self.role[node] in (Role.LOCAL, Role.JOIN, *STATISTICS)

    def _needs(self, node: Node) -> Needs:
        if self.role[node] is Role.ACCUMULATOR:
            return Needs(near=frozenset([node]))
        if self.role[node] is Role.VIEW:
            return Needs(far=frozenset([node] if self.base(node).op != "input" else []))
        if self.role[node] is Role.ROW_STATISTIC and (top := running_max(node)):
            return self.needs[top]
        near: set[Node] = set()
        far: set[Node] = set()
        foreign = self.role[node] is Role.FOREIGN
        for x in self.operands(node):
            if self.role[x] is Role.INPUT:
                continue
            if self.role[x] is Role.VIEW or (x in self.generated and not self.is_read(x)):
                far.update(self.needs[x].far)
            elif self.is_read(x) or self.role[x] in (*STATISTICS, Role.GUARD) or foreign:
                far.add(x)
            elif self._spreads(x, node):
                far.update(self.needs[x].near, self.needs[x].far)
            else:
                near.update(self.needs[x].near)
                far.update(self.needs[x].far)
        if not is_row_vector(node):  # a tile starts from the estimate
            far = {self.guards[x].estimate if x in self.guards else x for x in far}
        return Needs(frozenset(near), frozenset(far))

    def _spreads(self, x: Node, node: Node) -> bool:
        """Whether the node repeats its operand into tiles other than the operand's own."""
        repeats = node.op == "expand" or (ir.is_elementwise(node.op) and node not in self.guards)
        if not repeats or x.shape == node.shape:
            return False
        first = next(axis for axis, size in enumerate(x.shape) if size != node.shape[axis])
        return not (first and x in self._per_group and _group(node, first) <= MAX_GROUP)

    def _precision(self, node: Node) -> torch.dtype:
        """As the user's program holds it; failing that, as the tiles that it is made of."""
        role, noted = self.role[node], self.notes[node].dtype
        if not node.dtype.is_floating_point:
            return node.dtype
        if role is Role.INPUT or node.op == "detach":
            return noted or self.working
        selects = node.op in VIEWS or (node.op == "max" and role is Role.FOREIGN)
        if selects and not is_constant(node.inputs[0]):
            return self.precision[node.inputs[0]]
        small = is_row_vector(node) or (self.tall and node.shape[:1] == (1,))
        if role in STATISTICS or (small and role is not Role.FOREIGN):
            return self.working
        if role is Role.ACCUMULATOR and node.op != "matmul":
            return noted or self.operand_dtype(node)
        tiles = [x for x in node.inputs if x.rank and x.dtype.is_floating_point]
        tiles = [x for x in tiles if x not in self.generated]
        if role is Role.LOCAL and ir.is_elementwise(node.op):
            tiles = [x for x in tiles if x.shape == node.shape]
        if noted or not tiles:
            return noted or self.working
        dtype = widest(self.precision[x] for x in tiles)
        return self.working if dtype == torch.float16 else dtype  # nothing says that it fits
