"""A pass as a Python function that allocates buffers and launches kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import sympy
import torch

from coda_algebra import ir
from coda_algebra.ir import Node, Shape, Size
from coda_algebra.ir.steps import Loop, Pass, Step, unrolled, viewed
from coda_algebra.lower import unfused
from coda_algebra.lower.chunking import ROWS, on_a_chunk
from coda_algebra.lower.declarations import Declaration, InLoop
from coda_algebra.lower.device.operands import STRIP, Tile
from coda_algebra.lower.flat import Refused, width
from coda_algebra.lower.flattening import Matrix, count
from coda_algebra.lower.naming import Namespace
from coda_algebra.lower.segments import Partials, Target, analyse
from coda_algebra.lower.statements import Statements
from coda_algebra.lower.tiling import beats_cublas

_MANY_HEADS = 256  # with more columns than this to a result, one block would sum them too slowly


def bare_product(step: Step) -> Node | None:
    """The step's one matmul, if it computes nothing else, so that cuBLAS can run it."""
    if step.kind != "gemm" or len(step.outputs) != 1:
        return None
    (node,) = step.outputs
    while node.op == "cast" and node.dtype.is_floating_point and node not in step.inputs:
        node = node.inputs[0]
    bare = node.op == "matmul" and node.rank == 2 and set(node.inputs) <= set(step.inputs)
    return node if bare else None


def _needs_padding(columns: int, dtype: torch.dtype) -> bool:
    """Whether dense rows of this width would not start on multiples of 16 bytes."""
    return columns > 1 and columns * dtype.itemsize % 16 != 0


def refusal(step: Step) -> str | None:
    """Why no generated kernel can run a step that should have one."""
    if step.kind == "torch":
        return None
    stored = dict.fromkeys(viewed(node) for node in step.inputs)
    try:
        Declaration(analyse(step, stored), stored, lambda node: None)
    except Refused as reason:
        return str(reason)
    return None


class Host:
    """Writes one pass. `declare` puts a kernel into the module, and returns its global name."""

    def __init__(
        self,
        names: Namespace,
        wishes: Mapping[Node, str],
        symbols: Sequence[sympy.Symbol],
        declare: Callable[[Declaration, Step], str],
    ) -> None:
        self.names, self.wishes, self.declare = names, dict(wishes), declare
        self.symbols = {x: sympy.Symbol(names.fresh(x.name)) for x in (*symbols, ROWS)}
        self.code = Statements()
        self.stored: dict[Node, Partials | None] = {}
        self.values: dict[Node, str] = {}  # in the node's shape
        self.matrices: dict[Node, tuple[str, tuple[Size, int]]] = {}  # as a kernel left them
        self.partials: dict[Node, str] = {}
        self.places: dict[Node, str] = {}  # a loop's outputs: the rows that this chunk fills
        self.sums: dict[Node, str] = {}  # a loop's outputs: the running totals
        self.in_loop: InLoop | None = None
        self.first_row = ""  # of the loop's chunk
        self.spent: set[Node] = set()  # temporaries that no later step reads

    def function(self, name: str, work: Pass, held: Sequence[Partials | None], saved: int) -> str:
        """The first inputs arrive as `held` says; the last `saved` outputs leave as they lie."""
        parameters = [self._name(node) for node in work.inputs]
        for i, (node, parameter) in enumerate(zip(work.inputs, parameters, strict=True)):
            self.stored[node] = held[i] if i < len(held) else None
            (self.partials if self.stored[node] else self.values)[node] = parameter
        if parameters:  # a number may come as a tensor on the CPU
            placed = max(range(len(parameters)), key=lambda i: work.inputs[i].rank)
            self.code.add(f"device = {parameters[placed]}.device")
        self._steps(work.steps, [*work.inputs, *work.outputs])
        first = len(work.outputs) - saved
        results = [self._result(node) for node in work.outputs[:first]]
        results += [self.partials.get(node) or self.value(node) for node in work.outputs[first:]]
        self.code.add(f"return [{', '.join(results)}]")
        sizes = [x.name for symbol, x in self.symbols.items() if symbol != ROWS]
        return f"def {name}({', '.join([*parameters, *sizes])}):\n{self.code.text()}"

    # ---- Values ---------------------------------------------------------------------------------

    def _wish(self, node: Node) -> str | None:
        named = viewed(node, self.wishes)
        return self.wishes.get(named) or (named.attrs[0] if named.op == "input" else None)

    def _name(self, node: Node) -> str:
        return self.names.fresh(self._wish(node))

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return str(sympy.pycode(size.xreplace(self.symbols), fully_qualified_modules=True))

    def _shape(self, shape: Shape) -> str:
        return unfused.shape_text(shape, self._size)

    @property
    def _skips_rows(self) -> bool:
        return bool(self.in_loop and self.in_loop.live)

    def value(self, node: Node) -> str:
        """An expression for a stored value or a view of one, with any partials merged."""
        if node in self.values:
            return self.values[node]
        if held := self.stored.get(node):
            rows = self.partials[node] + f"[:{held.parts}]" * (held.how == "max")
            how = "sum" if held.how == "columns" else held.how
            return f'merged({rows}, "{how}").view({self._shape(node.shape)}).to({node.dtype})'
        if node in self.matrices or node.op == "reshape":
            return self._reshaped(node, node.shape)
        operands = [self.value(x) for x in node.inputs]
        return unfused.expression(node, operands, str(node.dtype), self._size)

    def _reshaped(self, node: Node, shape: Shape) -> str:
        """One reshape at most: each costs as much as a third of a launch."""
        while node.op == "reshape" and node not in self.stored:
            node = node.inputs[0]
        text, has = self.matrices.get(node) or (self.value(node), node.shape)
        return (
            text if has == shape else f"{text}.reshape({', '.join(map(self._size, shape)) or '()'})"
        )

    def _result(self, node: Node) -> str:
        """Users get no padding between rows."""
        source = viewed(node, self.stored)
        columns = self.matrices[source][1][1] if source in self.matrices else 0
        if _needs_padding(columns, source.dtype):
            self.values[source] = self.code.assign(
                self._name(source), f"{self.value(source)}.contiguous()"
            )
            del self.matrices[source]
        return self.value(node)

    def _matrix(self, matrix: Matrix) -> str:
        node, shape = matrix.node, (matrix.rows, matrix.columns)
        if self.stored.get(node):
            return self.partials[node]
        on_any_device = viewed(node, self.stored).rank == 0
        return self._reshaped(node, shape) + ".to(device)" * on_any_device

    def _empty(self, rows: str, columns: int, dtype: torch.dtype, boxed: bool = False) -> str:
        ragged = boxed and _needs_padding(columns, dtype)
        return f"{'padded' if ragged else 'dense'}({rows}, {columns}, {dtype}, device)"

    # ---- Steps ----------------------------------------------------------------------------------

    def _steps(self, steps: Sequence[Step | Loop], kept: Sequence[Node]) -> None:
        made = {x: None for step in unrolled(steps) for x in step.outputs}
        needed = [{viewed(x, made) for x in kept}]
        for step in reversed(steps[1:]):
            reads = (viewed(x, made) for inner in unrolled([step]) for x in inner.inputs)
            needed.insert(0, needed[0].union(reads))
        for step, later in zip(steps, needed, strict=False):
            self.spent = made.keys() - later
            if isinstance(step, Loop):
                self._loop(step)
                continue
            kernel = self._kernel(step)
            if isinstance(kernel, Declaration):
                self._launch(kernel, step)
            elif product := bare_product(step):
                self._product(step.outputs[0], product)
            else:
                if kernel:
                    self.code.add(f"# Unfused, since {' '.join(kernel.split())}.")
                self._unfused(step, widened=bool(kernel))
            for node in step.outputs:
                self.stored.setdefault(node, None)

    def _kernel(self, step: Step) -> Declaration | str | None:
        """The step's kernel, or why it cannot have one, or None if PyTorch is to run it."""
        if step.kind == "torch":
            return None
        read = (viewed(node, self.stored) for node in step.inputs)
        stored = {node: self.stored[node] for node in read if node in self.stored}
        try:
            kernel = Declaration(analyse(step, stored), stored, self._wish, self.in_loop)
        except Refused as refusal:
            return str(refusal)
        wanted = self._skips_rows or not bare_product(step) or beats_cublas(kernel.body)
        return kernel if wanted else None

    def _product(self, node: Node, product: Node) -> None:
        operands, dtype = ", ".join(map(self.value, product.inputs)), product.inputs[0].dtype
        if node in self.sums:
            total = self.values[node] = self.sums.pop(node)
            self.code.add(f"{total} = product({operands}, {total})")
        elif node.dtype != dtype:
            self.values[node] = self.code.assign(
                self._name(node), f"product({operands}).to({node.dtype})"
            )
        else:
            place = f", out={self.places.pop(node)}" if node in self.places else ""
            self.values[node] = self.code.assign(self._name(node), f"torch.mm({operands}{place})")

    def _unfused(self, step: Step, widened: bool) -> None:
        """With `widened`, it computes in float32 and rounds at the end, as its kernel would."""

        def dtype(node: Node) -> torch.dtype:
            wide = widened and node.dtype.is_floating_point
            return torch.promote_types(node.dtype, torch.float32) if wide else node.dtype

        texts: dict[Node, str] = {}

        def operand(node: Node) -> str:
            if node not in texts:
                text = (
                    self.value(node)
                    if node.op != "const"
                    else unfused.expression(node, [], str(dtype(node)), self._size)
                )
                if node.op != "const" and dtype(node) != node.dtype:
                    text = text.removesuffix(f".to({node.dtype})") + f".to({dtype(node)})"
                texts[node] = self.code.assign(self._name(node), text)
            return texts[node]

        given = set(step.inputs)
        for node in ir.topological(step.outputs, stop=given):
            if node in given or node.op == "const":
                continue
            if widened and node.op == "matmul" and node.rank == 2 and given >= set(node.inputs):
                text = f"product({', '.join(map(self.value, node.inputs))})"
            else:
                operands = [
                    unfused.number(x, self._size) if unfused.takes_number(node, i) else operand(x)
                    for i, x in enumerate(node.inputs)
                ]
                text = unfused.expression(node, operands, str(dtype(node)), self._size)
            if widened and node in step.rounded:
                text = f"({text}).to({node.dtype}).to({dtype(node)})"
            texts[node] = self.code.assign(self._name(node), text)
        for node in step.outputs:
            self.values[node] = name = operand(node)
            if dtype(node) != node.dtype and node not in self.sums:
                self.code.add(f"{name} = {name}.to({node.dtype})")

    def _launch(self, kernel: Declaration, step: Step) -> None:
        rows, arguments = self._size(kernel.body.rows), {}
        for key in kernel.buffers:
            arguments[key] = (
                self._matrix(key) if isinstance(key, Matrix) else self._allocate(kernel, key)
            )
        numbers = [unfused.number(node, self._size) for node in kernel.numbers]
        numbers += [self.first_row] * (kernel.chunk is not None)
        self.code.add(
            f"{self.declare(kernel, step)}({', '.join([rows, *arguments.values(), *numbers])})"
        )
        for node, total in kernel.body.totals.items():
            target, self.stored[node] = kernel.reduction(total)
            self.partials[node] = arguments[target]
        for target, name in ((x, y) for x, y in arguments.items() if isinstance(x, Target)):
            if target.how == "columns":
                node, columns = target.node, count(target.node.shape)
                self.stored[node], self.partials[node] = Partials("columns"), name
                if width(target.value) != columns:
                    shrunk = ".sum(0)" * (width(target.value) > _MANY_HEADS * columns)
                    self.code.add(f"{name} = {name}{shrunk}.view(-1, {columns})")

    def _allocate(self, kernel: Declaration, target: Target) -> str:
        node, rows, columns = target.node, self._size(kernel.body.rows), width(target.value)
        if kernel.adds(target):
            total, first = self.sums.pop(node), self._empty(rows, columns, node.dtype, True)
            self.code.add(f"{total} = {first} if {total} is None else {total}")
            self.matrices[node] = total, (kernel.body.rows, columns)
            return total
        name = self.names.fresh(kernel.buffers[target])
        skips = self._skips_rows  # skipped rows must add nothing
        if target in kernel.parts:
            parts = kernel.parts[target] * (2 if target.how == "sumexp" else 1)
            return self.code.assign(name, f"dense({parts}, {rows}, torch.float32, device)")
        if target.how == "columns":
            return self.code.assign(
                name,
                self._empty(f"({rows} + {STRIP - 1}) // {STRIP}", columns, torch.float32)
                + ".zero_()" * skips,
            )
        fresh = self._empty(rows, columns, node.dtype, boxed=target.how == "tile")
        fresh += ".zero_()" * (skips and kernel.body.rows != ROWS and target.how == "tile")
        self.matrices[node] = name, (kernel.body.rows, columns)
        return self.code.assign(
            name, self.places.pop(node, "") or self._reusable(kernel, target) or fresh
        )

    def _reusable(self, kernel: Declaration, target: Target) -> str | None:
        """A temporary that the target can overwrite: each chunk is read once, just before."""
        if target.how != "tile" or len(kernel.segments) > 1 or kernel.body.domain != "rows":
            return None
        segment = kernel.segments[0]
        for matrix, name in kernel.buffers.items():
            if not (
                isinstance(matrix, Matrix)
                and matrix.node in self.spent
                and matrix.node in self.matrices
            ):
                continue
            spans = [
                x
                for x in (*segment.reads, *segment.writes)
                if x.buffer in (name, kernel.buffers[target])
            ]
            alike = {
                (x.dtype, x.width, x.chunk, x.column, x.period) if isinstance(x, Tile) else None
                for x in spans
            }
            owners = [
                x
                for x in kernel.buffers
                if isinstance(x, Matrix) and viewed(x.node, self.stored) is matrix.node
            ]
            whole = self.matrices[matrix.node][1] == (kernel.body.rows, width(target.value))
            if len(alike) == len(owners) == 1 and whole:
                self.spent.remove(matrix.node)
                return self.matrices[matrix.node][0]
        return None

    def _loop(self, loop: Loop) -> None:
        steps, moved = on_a_chunk(loop)
        self.wishes |= {new: wish for old, new in moved.items() if (wish := self._wish(old))}
        total, rows = loop.sliced[0].shape[0], self._size(ROWS)
        start = self.first_row = self.names.fresh("start")
        part = f"[{start} : {start} + {rows}]"
        cut, live = part, None
        if loop.live is not None and not any(
            step.kind == "torch" or refusal(step) for step in steps
        ):
            live = Matrix(ir.input("live", (1, 1), torch.int64), 1, 1)
            order, inverse, alive = map(self.names.fresh, ("order", "inverse", "live"))
            self.code.add(f"{order}, {inverse}, {alive} = live_first({self.value(loop.live)})")
            self.values[live.node], cut = alive, f".index_select(0, {order}{part})"
        narrow = {x for x in loop.sliced if live and count(x.shape[1:]) == 1}  # reordered at once
        wholes = {
            x: self.code.assign(
                self._name(x), self.value(x) + (f"[{order}]" if x in narrow else "")
            )
            for x in loop.sliced
        }
        for node in loop.stacked:
            columns = count(node.shape[1:])
            fresh = self._empty(self._size(total), columns, node.dtype, True) + ".zero_()" * bool(
                live
            )
            name = self.code.assign(self._name(node), fresh)
            self.matrices[node], self.places[moved[node]] = (name, (total, columns)), name + part
        sums = {node: self.code.assign(self._name(node), "None") for node in loop.summed}
        self.sums = {moved[node]: name for node, name in sums.items()}
        self.in_loop = InLoop(set(self.sums), live)
        with self.code.loop(f"for {start} in range(0, {self._size(total)}, {loop.rows}):"):
            self.code.add(f"{rows} = min({loop.rows}, {self._size(total)} - {start})")
            for node, whole in wholes.items():
                self.stored[moved[node]] = None
                self.values[moved[node]] = self.code.assign(
                    self._name(node), whole + (part if node in narrow else cut)
                )
            self._steps(steps, [moved[x] for x in (*loop.stacked, *loop.summed)])
            for node, place in self.places.items():
                self.code.add(f"{place} = {self.value(node)}.reshape({rows}, -1)")
            for node, name in self.sums.items():
                wide = torch.promote_types(node.dtype, torch.float32)
                term = self.value(node).removesuffix(f".to({node.dtype})") + f".to({wide})"
                self.code.add(f"{name} = {term} if {name} is None else {name} + {term}")
        self.places, self.sums, self.in_loop = {}, {}, None
        for name, _ in (self.matrices[node] for node in loop.stacked if live):
            self.code.add(f"{name} = {name}.index_select(0, {inverse})")
        for node, name in sums.items():
            self.values[node] = name
            self.code.add(f"{name} = {name}.reshape({self._shape(node.shape)}).to({node.dtype})")
        self.stored |= dict.fromkeys((*loop.stacked, *loop.summed))
