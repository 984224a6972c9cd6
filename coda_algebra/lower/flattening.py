"""From a step's IR nodes to flat nodes, whose leaves say where in memory their values lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Size
from coda_algebra.ir.steps import Step, guarded
from coda_algebra.lower import flat
from coda_algebra.lower.device.operands import ITEM_BYTES
from coda_algebra.lower.expressions import has_spelling, varies
from coda_algebra.lower.flat import Refused

_EXACT = 2**24  # float32 holds every integer up to this


@dataclass(frozen=True)
class Matrix:
    """A value in memory, seen as `rows` rows of `columns` elements."""

    node: Node
    rows: Size
    columns: int
    cyclic: bool = False  # its rows repeat down the kernel's
    each: Size = 1  # so many adjacent rows of the kernel then share one


class Block(NamedTuple):
    """A GEMM operand: part of a matrix, before it is transposed."""

    matrix: Matrix
    rows: Size
    columns: int
    row: int = 0
    column: int = 0
    transposed: bool = False


def count(sizes: Sequence[Size]) -> int:
    """The number of columns that some axes make."""
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise Refused("a width is empty or changes from call to call")
    return math.prod(sizes)


def storage(dtype: torch.dtype) -> str:
    """The kernels' name for a dtype in memory."""
    if ir.dtype_name(dtype) not in ITEM_BYTES:
        raise Refused(f"the kernels do not read or write {ir.dtype_name(dtype)}")
    return ir.dtype_name(dtype)


def _held_as(dtype: torch.dtype) -> torch.dtype:
    storage(dtype)
    return (
        torch.float32 if dtype.is_floating_point else dtype if dtype == torch.bool else torch.int64
    )


def block(node: Node, stored: Container[Node]) -> Block:
    """Read transposes and slices off a GEMM operand, which TMA applies for free."""
    inner = node.inputs[0] if node.inputs and node not in stored else None
    if inner is not None and node.op == "permute":
        whole = block(inner, stored)
        return whole._replace(transposed=not whole.transposed)
    if inner is not None and node.op == "slice" and all(type(n) is int for n in node.attrs):
        whole, (axis, start, stop, step) = block(inner, stored), node.attrs
        if step == 1 and axis == whole.transposed:
            return whole._replace(row=whole.row + start, rows=stop - start)
        if step == 1 and start % 8 == 0:
            return whole._replace(column=whole.column + start, columns=stop - start)
    rows, columns = node.shape[0], count(node.shape[1:])
    return Block(Matrix(node, rows, columns), rows, columns)


class Flattener:
    """Flattens the nodes of one step, and finds how many rows it has."""

    def __init__(self, step: Step, stored: Container[Node]) -> None:
        self.inputs, self.stored, self.rounded = set(step.inputs), stored, step.rounded
        self.speculated = step.guards  # the kernel tries each with its estimate first
        self.rows: Size = 1
        self.origins: dict[Node, Node] = {}  # flat node -> the IR node that it first stood for
        self._done: dict[tuple[Node, int], Node] = {}

    def __call__(self, node: Node, lead: int = 1) -> Node:
        """Flatten `node`, whose first `lead` axes (one or none) count rows."""
        key = node, min(lead, node.rank)
        if key not in self._done:
            result = self._flatten(*key)
            if node in self.rounded and node.dtype.itemsize == 2:
                result = flat.elementwise("rounded", [result], (storage(node.dtype),), result.dtype)
            self._done[key] = result
            self.origins.setdefault(result, node)
        return self._done[key]

    def count_rows(self, rows: Size) -> bool:
        if rows != 1 and self.rows not in (1, rows):
            raise Refused("its values have different numbers of rows")
        self.rows = self.rows if rows == 1 else rows
        return bool(rows != 1)

    def _flatten(self, node: Node, lead: int) -> Node:
        if node in self.stored or (node in self.inputs and not self._is_column_view(node, lead)):
            return self._load(node, lead)
        if node in self.inputs:
            self.inputs.add(node.inputs[0])
        if (guard := guarded(node)) and node in self.speculated:
            return self(guard.estimate)
        dtype, columns = _held_as(node.dtype), node.shape[lead:]
        match node.op:
            case "const":
                return flat.make("const", [], node.attrs, 1, dtype)
            case "iota" if not lead:
                return flat.leaf("index", None, False, count(columns), dtype)
            case "matmul" if node.rank == 2:
                return self._product(node)
            case "reshape" if self._is_column_view(node, lead):
                keeps_rows = lead and node.inputs[0].shape[:1] == node.shape[:1]
                return self(node.inputs[0], int(keeps_rows))
            case "expand":
                self.count_rows(node.shape[0] if lead else 1)
                return self._broadcast(node.inputs[0], columns, lead)
            case "slice" if node.attrs[0] >= lead:
                return self._slice(node, lead)
            case "cat" if node.attrs[0] >= lead:
                groups = count(node.shape[lead : node.attrs[0]])
                return flat.join([self(x, lead) for x in node.inputs], groups)
            case "sum" | "max" if min(node.attrs[0]) >= lead:
                return self._reduce(node, lead)
            case "permute" if self._is_column_view(node, lead):
                return self(node.inputs[0], lead)
        if not ir.is_elementwise(node.op):
            raise Refused(f"the kernels have no `{node.op}` of this kind")
        if not has_spelling(node.op):
            raise Refused(f"`{node.op}` has no CuTeDSL spelling")
        operands = [self._broadcast(x, columns, lead) for x in node.inputs]
        if node.op == "detach" or (node.op == "cast" and operands[0].dtype == dtype):
            return operands[0]
        chained = _chain(*operands) if node.op == "add" else None
        return chained or flat.elementwise(node.op, operands, node.attrs, dtype)

    @staticmethod
    def _is_column_view(node: Node, lead: int) -> bool:
        """Whether the node only rearranges its operand's columns, in a way that kernels can."""
        if not all(type(n) is int for x in (node, *node.inputs) for n in x.shape[lead:]):
            return False
        match node.op:
            case "reshape":
                return not lead or node.shape[0] == 1 or node.inputs[0].shape[:1] == node.shape[:1]
            case "slice":
                return bool(node.attrs[0] >= lead and node.attrs[3] <= 2)
            case "permute":
                moved = [axis for axis in node.attrs[0] if node.inputs[0].shape[axis] != 1]
                return moved == sorted(moved) and (not lead or node.attrs[0][0] == 0)
        return node.op == "expand"

    def _load(self, node: Node, lead: int) -> Node:
        rows = node.shape[0] if lead else 1
        matrix = Matrix(node, rows, count(node.shape[lead:]))
        if node not in self.stored and node.op == "reshape" and node.inputs[0].op == "expand":
            matrix = _repeated(node.inputs[0], matrix.columns) or matrix
        return flat.leaf(
            "load", matrix, self.count_rows(rows), matrix.columns, _held_as(node.dtype)
        )

    def _product(self, node: Node) -> Node:
        if not all(x in self.inputs or x in self.stored for x in node.inputs):
            raise Refused("a GEMM's operand is not in memory")
        if node.inputs[0].dtype not in (torch.bfloat16, torch.float16):
            raise Refused("the kernels multiply bfloat16 and float16 only")
        self.count_rows(node.shape[0])
        pair = tuple(block(x, self.stored) for x in node.inputs)
        return flat.leaf("product", (pair,), True, count(node.shape[1:]), torch.float32)

    def _broadcast(self, node: Node, columns: Sequence[Size], lead: int) -> Node:
        x = self(node, lead)
        sizes = list(node.shape[lead:]) if node.rank else [1] * len(columns)
        if flat.width(x) == 1:
            return flat.widen(x, count(columns))
        for axis in reversed(range(len(columns))):
            times = count([columns[axis]]) // count([sizes[axis]])
            outer, inner = count(sizes[:axis]), count(sizes[axis + 1 :])
            if times > 1 and inner == 1:
                x = flat.spread(x, times)
            elif times > 1:
                x = flat.repeat(x, times) if outer == 1 else flat.join([x] * times, outer)
            sizes[axis] = columns[axis]
        return x

    def _slice(self, node: Node, lead: int) -> Node:
        axis, start, _, step = node.attrs
        source, kept = node.inputs[0], count([node.shape[axis]])
        inner, size = count(source.shape[axis + 1 :]), count([source.shape[axis]])
        first = start if step == 1 else start - start % step
        if first + kept * step > size:
            raise Refused("a strided slice ends inside a group of columns")
        x = flat.pick(
            self(source, lead), first * inner, (first + kept * step) * inner, size * inner
        )
        return (
            flat.pick(x, (start - first) * inner, (start - first + 1) * inner, step * inner)
            if step > 1
            else x
        )

    def _reduce(self, node: Node, lead: int) -> Node:
        source, first = node.inputs[0], min(node.attrs[0])
        x = self(source, lead)
        size, inner = count(source.shape[first:]), count(node.shape[first:])
        if (node.op, inner, x.dtype) == ("max", 1, torch.int64) and _is_position(x):
            top = flat.fold("max", flat.elementwise("cast", [x], (), torch.float32), size)
            return flat.elementwise("cast", [top], (), x.dtype)
        if x.dtype != torch.float32:
            raise Refused("it reduces integers along a row")
        if inner == 1:
            return flat.fold(node.op, x, size)
        if size > 8 * inner or count(node.shape[first : max(node.attrs[0])]) != 1:
            raise Refused("it reduces across groups of columns")
        parts = [flat.pick(x, start, start + inner, size) for start in range(0, size, inner)]
        for part in parts[1:]:
            op = "add" if node.op == "sum" else "maximum"
            parts[0] = flat.elementwise(op, [parts[0], part], (), x.dtype)
        return parts[0]


def _repeated(full: Node, columns: int) -> Matrix | None:
    """The table behind an `expand`, if kernels can find each row in it: by position or sequence."""
    table = full.inputs[0]
    shape = ir.with_rank(table, full.rank).shape
    fresh = [axis for axis in range(full.rank) if shape[axis] != full.shape[axis]]
    outer = [axis for axis in fresh if ir.product(shape[:axis]) == 1]
    inner = fresh[len(outer) :]
    rows = ir.sizes.exact_quotient(ir.product(shape), columns)
    if rows is None or (inner and ir.product(shape[inner[0] :]) != columns):
        return None
    if inner and ir.product(full.shape[inner[-1] + 1 :]) != columns:
        return None
    return Matrix(table, rows, columns, True, ir.product(full.shape[axis] for axis in inner))


def _is_position(x: Node) -> bool:
    """Whether an integer is a choice among columns' numbers, which float32 holds exactly."""
    if x.op in ("neg", "where", "widen"):
        return all(map(_is_position, x.inputs[-2:]))
    if x.op == "index":
        return bool(x.attrs[1] + flat.width(x) <= _EXACT)
    return x.op == "const" and not varies(x) and abs(x.attrs[0]) <= _EXACT


def _laid_like(weight: Block, other: Block) -> Block:
    """A mainloop reads all of its weights in one order, so the host copies one that differs."""
    node, rows = weight.matrix.node, weight.matrix.rows
    if weight.transposed == other.transposed or node.rank != 2 or not isinstance(rows, int):
        return weight
    matrix = Matrix(ir.build.make("permute", [node], ((1, 0),)), weight.matrix.columns, rows)
    sizes = weight.columns, int(weight.rows), weight.column, weight.row
    return Block(matrix, *sizes, other.transposed)


@functools.lru_cache(maxsize=4096)
def _chain(a: Node, b: Node) -> Node | None:
    """The sum of two products is one longer product, even with another term between them."""
    if a.op == b.op == "product" and a.attrs[1] == b.attrs[1] and a.shape == b.shape:
        if not set(a.attrs[0]).isdisjoint(b.attrs[0]):  # it would be multiplied twice
            return None
        # The deepest goes first, since a stagger and a relay take their stages from that one.
        pairs = sorted(a.attrs[0] + b.attrs[0], key=lambda x: -x[0].columns * (not x[0].transposed))
        pairs = [(left, _laid_like(right, pairs[0][1])) for left, right in pairs]
        return Node("product", (), (tuple(pairs), *a.attrs[1:]), a.shape, a.dtype)
    for total, term in ((a, b), (b, a)):
        if total.op == "add" and term.op == "product":
            for product, rest in (total.inputs, total.inputs[::-1]):
                if chained := _chain(product, term):
                    return flat.elementwise("add", [rest, chained], (), a.dtype)
    return None
