"""A kernel's source: its functions, and the declaration that says what they read and write."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Size
from coda_algebra.ir.steps import GUARD_MARGIN, Finish, summed_by_sequence
from coda_algebra.lower import tiling as tilings
from coda_algebra.lower.device import operands as op
from coda_algebra.lower.expressions import VOCABULARY, function_source, varies
from coda_algebra.lower.flat import Refused, is_tile, make, tall, width
from coda_algebra.lower.flattening import Block, Matrix, storage
from coda_algebra.lower.naming import Namespace
from coda_algebra.lower.segments import Body, Group, Partials, Sink, Target

_SCRATCH = "scratch"
ORDER = Matrix(ir.input("order", (1, 1), torch.int64), 1, 1)
"""Which row a loop takes when."""


def _unwritten(*operands: Any) -> None:
    """Stands in for a segment's function, which exists only once the source is imported."""


def _length(total: Node) -> Size:
    """The rows of each sequence that a sum is over, or 1 if it is over all rows."""
    return total.inputs[0].shape[1] if summed_by_sequence(total) else 1


class InLoop(NamedTuple):
    """What a kernel inside a loop must know."""

    rows: int
    sums: Container[Node]  # outputs that are added up over the chunks
    live: Matrix | None  # the count of live rows, if the loop has put them first
    scattered: Container[Node] = ()  # chunks that are read where they lie, through `ORDER`


@dataclass
class Declaration:
    """A kernel, and what the host must pass to it."""

    body: Body
    wish: Callable[[Node], str | None]
    loop: InLoop | None = None
    rank: int = 0  # of its tiling, in the cost model's list
    in_order: bool = False  # its sums must equal those of another kernel, bit for bit
    finish: Finish | None = None  # if it scales a value where it lies
    buffers: dict[Matrix | Target, str] = field(default_factory=dict)
    numbers: dict[Node, str] = field(default_factory=dict)
    segments: list[op.Segment] = field(default_factory=list)
    parts: dict[Target, int] = field(default_factory=dict)  # of each reduction of rows

    def __post_init__(self) -> None:
        self.names = Namespace([*VOCABULARY, _SCRATCH])
        self.choices = tilings.ranked(self.body, self.in_order)
        self.choice = self.choices[self.rank]
        groups = list(zip(self.body.groups, self.choice.chunks, strict=True))
        self._first: dict[Sink, int] = {}
        for group, chunk in groups:
            bare = op.Segment(
                _unwritten, group.width, chunk, [], [], right=[[]] * len(group.products)
            )
            for sink in (s for s in group.sinks if s.target.how in ("sum", "max", "sumexp")):
                assert not isinstance(self.choice.tiling, op.ColumnTiling)
                self._first[sink] = self.parts.get(sink.target, 0)
                self.parts[sink.target] = self._first[sink] + self.choice.tiling.parts(bare)
        self._leaves = [self._add_segment(group, chunk) for group, chunk in groups]
        live = self.loop and self.body.domain != "columns" and self.loop.live
        wanted = live or any(map(self.adds, self.buffers))
        order = self.buffers.get(ORDER, "")
        self.chunk = op.Chunk(self._buffer(live) if live else "", order) if wanted else None

    @property
    def partials(self) -> dict[Node, Partials]:
        """The step's outputs that the kernel leaves as partials."""
        over_rows = (x for x in self.buffers if isinstance(x, Target) and x.how == "columns")
        of_rows = {node: self.reduction(total)[1] for node, total in self.body.totals.items()}
        return of_rows | {target.node: Partials("columns") for target in over_rows}

    @property
    def scratch(self) -> tuple[int, int] | None:
        """The shape of a float32 matrix that follows the other buffers, if it needs one."""
        tiling = self.choice.tiling
        return tiling.scratch if isinstance(tiling, op.GemmTiling) and tiling.relay else None

    def adds(self, key: Matrix | Target) -> bool:
        """Whether the kernel itself adds its chunk's share into a loop's total."""
        summed = isinstance(key, Target) and self.loop and key.node in self.loop.sums
        return bool(summed and key.how == "tile" and key.node.dtype == torch.float32)  # type: ignore[union-attr]

    def reads_by_row(self, matrix: Matrix) -> bool:
        """Whether the kernel could take the matrix's rows from anywhere."""
        name, plain = self.buffers[matrix], op.Tile | op.Rows
        uses = (x for s in self.segments for x in s.operands if x.buffer == name)
        copied = any(isinstance(x, Target) and x.source == matrix for x in self.buffers)
        return not copied and all(isinstance(x, plain) and not x.cyclic for x in uses)

    def overwrites(self, target: Target, matrix: Matrix) -> bool:
        """Whether they can share memory: each chunk is read once, just before it is written."""
        both = (self.buffers[matrix], self.buffers[target])
        layouts = {
            (i, x.dtype, x.width, x.chunk, x.column, x.period) if isinstance(x, op.Tile) else None
            for i, s in enumerate(self.segments)
            for x in s.operands
            if x.buffer in both
        }
        runs_twice = any(isinstance(x, op.Guard) for s in self.segments for x in s.writes)
        return len(layouts) == 1 and None not in layouts and not runs_twice

    def reduction(self, total: Node) -> tuple[Target, Partials]:
        """The buffer that holds a flat `total`."""
        hows = (total.attrs[0], "sumexp") if total.attrs[0] == "max" else total.attrs
        target = next(t for t in self.parts if t.value is total.inputs[0] and t.how in hows)
        return target, Partials(total.attrs[0], self.parts[target])

    def _wish(self, node: Node) -> str | None:
        """The user's name for a flat node."""
        outputs = (output for output, total in self.body.totals.items() if total is node)
        origin = next(outputs, self.body.origins.get(node))
        return self.wish(origin) if origin else None

    def _buffer(self, key: Matrix | Target) -> str:
        if key not in self.buffers:
            wish = self._wish(key.node) if key.node.op == "total" else self.wish(key.node)
            wish = "again" if isinstance(key, Target) and key.how == "flag" else wish
            self.buffers[key] = self.names.fresh(wish or ("x" if isinstance(key, Matrix) else "y"))
        return self.buffers[key]

    def _factor(self, block: Block) -> op.Factor:
        if block.column % 8:
            raise Refused("a slice of a GEMM's operand does not start on a multiple of 16 bytes")
        rows = None if block.rows == block.matrix.rows and not block.row else int(block.rows)
        name = self._buffer(block.matrix)
        return op.Factor(name, rows, block.columns, block.row, block.column, block.transposed)

    def _right(self, node: Node) -> list[op.Factor]:
        first, blocks = node.attrs[1], (right for _, right in node.attrs[0])
        return [
            self._factor(
                b._replace(row=b.row + first, rows=width(node))
                if b.transposed
                else b._replace(column=b.column + first, columns=width(node))
            )
            for b in blocks
        ]

    def _add_segment(self, group: Group, chunk: int) -> list[Node]:
        left = [self._factor(block) for block in tilings.chain(group)] if group.products else []
        right = [self._right(node) for node in group.products]
        leaves = [n for n in group.nodes if n.op in ("load", "index", "total") or varies(n)]

        def span(node: Node, column: int) -> dict[str, Any]:
            share = max(1, chunk * width(node) // group.width)
            return {"width": width(node), "chunk": share, "column": column, "run": group.runs[node]}

        reads = [
            self._read(n, span(n, n.attrs[1] if n.op in ("load", "index") else 0)) for n in leaves
        ]
        writes = [self._write(sink, span(sink.value, sink.column)) for sink in group.sinks]
        after = bool(self.segments) and group.level > self.body.groups[len(self.segments) - 1].level
        self.segments.append(
            op.Segment(
                _unwritten, group.width, chunk, reads, writes, left, right, after, group.stack
            )
        )
        return leaves

    def _tile(self, name: str, node: Node, cyclic: bool = False, **span: Any) -> op.Tile:
        dtype = storage(node.dtype)
        if low := self.body.lows.get(node):
            dtype, span["low"] = "bf16", self._buffer(low)
            assert not span["chunk"] % op.LOW_COLUMNS
        size = (span.get("period") or span["chunk"]) * op.ITEM_BYTES[dtype]
        box = min(self.choice.box_bytes, size & -size) // op.ITEM_BYTES[dtype]
        return op.Tile(name, dtype, box=box, cyclic=cyclic, **span)

    def _number(self, node: Node) -> op.Number:
        if node not in self.numbers:
            self.numbers[node] = self.names.fresh("size")
        return op.Number(self.numbers[node], storage(node.dtype))

    def _each(self, rows: Size) -> op.Number | None:
        return self._number(make("const", [], (rows,), 1, torch.int64)) if rows != 1 else None

    def _read(self, node: Node, span: dict[str, Any]) -> op.Read:
        if node.op == "const":
            return self._number(node)
        if node.op == "total":
            target, partials = self.reduction(node)
            return op.RowPartials(self._buffer(target), node.attrs[0], partials.parts)
        matrix, column, period = node.attrs
        if node.op == "index":
            return op.Index("column", "i32", period=period, **span)
        name, dtype, held = (
            self._buffer(matrix),
            storage(matrix.node.dtype),
            self.body.stored.get(matrix.node),
        )
        if held and not dtype.endswith(("16", "32")) and held.how != "columns":
            raise Refused("it reads integer partials")
        if held and held.how == "columns":
            return op.ColumnPartials(name, dtype, each=self._each(_length(matrix.node)), **span)
        if held:
            return op.RowPartials(name, held.how, held.parts)  # type: ignore[arg-type]
        scattered = self.loop is not None and matrix.node in self.loop.scattered
        if scattered:
            self._buffer(ORDER)
        each = self._each(matrix.each)
        if column + period > matrix.columns:
            span["exists"] = matrix.columns - column
        if width(node) == 1:
            return (
                op.Rows(name, dtype, column, matrix.cyclic, scattered, each)
                if tall(node)
                else op.Scalar(name, dtype, column)
            )
        if is_tile(node) and self.body.domain != "columns":
            span |= {"period": period, "scattered": scattered}
            return self._tile(name, matrix.node, matrix.cyclic, **span)
        return op.Columns(name, dtype, period=period, each=each, **span)

    def _write(self, sink: Sink, span: dict[str, Any]) -> op.Write:
        target = sink.target
        name, dtype = self._buffer(target), storage(target.node.dtype)
        match target.how:
            case "tile":
                return self._tile(name, target.node, adds=self.adds(target), **span)
            case "rows":
                return op.Rows(name, dtype)
            case "vector":
                return op.Columns(name, dtype, **span)
            case "columns":
                return op.ColumnPartials(name, "f32", each=self._each(_length(target.node)), **span)
            case "cell":
                return op.Cell(name, dtype, target.source.columns)
        if width(sink.value) == 1:
            raise Refused("it reduces a row that has a piece of one column")
        del span["column"]
        if target.how == "guard":
            estimate = op.Rows(self._buffer(target.source), "f32")
            flag = op.Scalar(self._buffer(target._replace(how="flag")), "i32")
            return op.Guard(name, estimate, GUARD_MARGIN, flag, **span)
        assert target.how != "flag"
        return op.RowPartials(name, target.how, self.parts[target], self._first[sink], **span)

    def source(self, name: str) -> str:
        """The kernel's functions and its declaration, as the global `name`."""
        buffers = [*self.buffers.values(), *[_SCRATCH] * bool(self.scratch)]
        functions, entries = [], [repr(" ".join(buffers)), _show(self.choice.tiling)]
        several = len(self.segments) > 1
        for i, (group, segment) in enumerate(zip(self.body.groups, self.segments, strict=True)):
            title = f"{name}_{'epilogue' if segment.left else 'body'}" + f"_{i}" * several
            names = Namespace(VOCABULARY)
            parameters = {node: names.fresh("acc") for node in group.products}
            parameters |= {
                n: names.fresh(x.buffer)
                for n, x in zip(self._leaves[i], segment.reads, strict=True)
            }
            wishes = {n: wish for n in group.nodes if (wish := self._wish(n))}
            wishes |= {
                s.value: self.buffers[s.target] for s in group.sinks if s.target.how == "tile"
            }

            def chunk(node: Node, segment: op.Segment = segment) -> int:
                return max(4, segment.chunk * width(node) // segment.width)

            results = [sink.value for sink in group.sinks]
            functions.append(
                function_source(title, parameters, group.nodes, results, wishes, chunk)
            )
            entries.append(_show_segment(title, segment))
        entries += [f"chunk={_show(self.chunk)}"] * (self.chunk is not None)
        if self.finish and self.finish.scale:
            (scale,) = (x for x in self.segments[0].reads if isinstance(x, op.Scalar))
            entries.append(f"unless_one={_show(scale)}")
        listed = "".join(f"    {entry},\n" for entry in entries).replace("'", '"')
        return "\n\n\n".join([*functions, f"{name} = Kernel(\n{listed})"])


def _changed(value: Any) -> Mapping[str, Any]:
    """A dataclass's fields, without those that are at their defaults."""
    fields = ((f, getattr(value, f.name)) for f in dataclasses.fields(value))
    return {f.name: x for f, x in fields if x != f.default and x != []}


def _show(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_show, value))}]"
    if not dataclasses.is_dataclass(value):
        return repr(value)
    fields = list(_changed(value).items())
    leading = [_show(x) for _, x in itertools.takewhile(lambda f: isinstance(f[1], str), fields)]
    named = [f"{k}={_show(x)}" for k, x in fields[len(leading) :]]
    return f"{type(value).__name__}({', '.join(leading + named)})"


def _show_segment(function: str, segment: op.Segment) -> str:
    lines = [f"{function}, width={segment.width}, chunk={segment.chunk},"]
    for key in ("left", "right", "reads", "writes"):
        items = getattr(segment, key)
        if len(items) > 1:
            lines += [f"{key}=[", *(f"    {_show(item)}," for item in items), "],"]
        elif items or key in ("reads", "writes"):
            lines.append(f"{key}={_show(items)},")
    lines += ["after=True,"] * segment.after + [f"stack={segment.stack},"] * (segment.stack > 1)
    return "Segment(\n" + "".join(f"        {line}\n" for line in lines) + "    )"
