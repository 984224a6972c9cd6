"""A pass as a Python function: its steps, each as a kernel or in PyTorch, and its loops."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import torch

from coda_algebra.ir import Node
from coda_algebra.ir.steps import Loop, Pass, Step, unrolled, viewed
from coda_algebra.lower.chunking import ROWS, on_a_chunk
from coda_algebra.lower.declarations import Declaration, InLoop
from coda_algebra.lower.flat import Refused
from coda_algebra.lower.flattening import Matrix, count
from coda_algebra.lower.launches import write_launch
from coda_algebra.lower.live_rows import LIVE, LiveFirst
from coda_algebra.lower.scope import Scope, Turn, empty, low_bits
from coda_algebra.lower.segments import Partials, Stored, Target, analyse
from coda_algebra.lower.tiling import beats_cublas
from coda_algebra.lower.unfused import bare_product, write_ops, write_product

Lowered = Declaration | Refused | None
"""A step's kernel, or why it cannot have one, or None if PyTorch is meant to run it."""

_NONE: Mapping[Node, Matrix] = MappingProxyType({})


def lowered(
    step: Step,
    stored: Stored,
    wish: Callable[[Node], str | None] = lambda node: None,
    loop: InLoop | None = None,
    rank: int = 0,
    in_order: bool = False,
    lows: Mapping[Node, Matrix] = _NONE,
) -> Lowered:
    """`rank` counts down the cost model's list of tilings. `lows` are those of split totals."""
    if step.kind == "torch":
        return None
    bases = (viewed(node, stored) for node in step.inputs)
    read = {node: stored[node] for node in bases if node in stored}
    try:
        body = analyse(step, read, loop.rows if loop else None, lows)
        needed = (loop and loop.live) or step.outputs[0] in lows
        if bare_product(step) and not needed and not beats_cublas(body):
            return None
        value = step.finish and step.finish.value
        in_place = value is not None and (value in lows or value.dtype == step.outputs[0].dtype)
        return Declaration(body, wish, loop, rank, in_order, in_place)
    except Refused as reason:
        return None if bare_product(step) else reason


@dataclass
class Host:
    """Writes one pass. `declare` puts a kernel into the module, and returns its global name."""

    scope: Scope
    declare: Callable[[Declaration, Step], str]
    ranks: Mapping[Step, int] = field(default_factory=dict)
    in_order: bool = False  # see `tiling.ranked`

    def forward(self, name: str, work: Pass, saved: int = 0, donated: Container[Node] = ()) -> str:
        """The last `saved` outputs leave as they lie, partials too. Low bits follow them."""
        return self._function(name, self._parameters(work, {}), work, saved, donated)

    def backward(self, name: str, work: Pass, held: Stored, lows: Mapping[Node, Matrix]) -> str:
        """It empties the list of its inputs, so that each is freed after its last use."""
        self.scope.lows |= lows
        saved, cotangents = work.inputs[: len(held)], work.inputs[len(held) :]
        work = replace(work, inputs=(*saved, *(low.node for low in lows.values()), *cotangents))
        given, parameters = self.scope.names.fresh("given"), self._parameters(work, held)
        self.scope.code.unpack(parameters, given)
        return self._function(name, [given], work, 0, ())

    def _parameters(self, work: Pass, held: Stored) -> list[str]:
        scope, names = self.scope, [self.scope.name(node) for node in work.inputs]
        for node, name in zip(work.inputs, names, strict=True):
            scope.stored[node] = held.get(node)
            (scope.partials if held.get(node) else scope.values)[node] = name
        return names

    def _function(
        self, name: str, parameters: Sequence[str], work: Pass, saved: int, donated: Container[Node]
    ) -> str:
        scope, first = self.scope, len(work.outputs) - saved

        def as_it_lies(node: Node) -> str:
            text = scope.partials.get(node) or scope.value(node)
            return f"donated({text})" if node in donated else text

        if work.inputs:  # a number may come as a tensor on the CPU
            scope.code.add(f"device = {as_it_lies(max(work.inputs, key=lambda x: x.rank))}.device")
        self._steps(work.steps, [*work.inputs, *work.outputs])
        results = [*map(scope.result, work.outputs[:first]), *map(as_it_lies, work.outputs[first:])]
        results += [
            scope.value(scope.lows[x].node) for x in work.outputs[first:] if x in scope.lows
        ]
        scope.code.add(f"return [{', '.join(results)}]")
        sizes = [x.name for symbol, x in scope.symbols.items() if symbol != ROWS]
        return f"def {name}({', '.join([*parameters, *sizes])}):\n{scope.code.text()}"

    def _lower(self, step: Step, stored: Stored, loop: InLoop | None = None) -> Lowered:
        scope, rank = self.scope, self.ranks.get(step, 0)
        return lowered(step, stored, scope.wish, loop, rank, self.in_order, scope.lows)

    def _steps(
        self,
        steps: Sequence[Step | Loop],
        kept: Sequence[Node],
        kernels: Mapping[Step, Lowered] | None = None,
        copies: Sequence[Node] = (),
    ) -> None:
        """`copies` are inputs that the steps may overwrite, like their own temporaries."""
        scope, made = self.scope, {*copies, *(x for step in unrolled(steps) for x in step.outputs)}
        needed = [{viewed(x, made) for x in kept}]
        for step in reversed(steps[1:]):
            reads = (viewed(x, made) for inner in unrolled([step]) for x in inner.inputs)
            needed.insert(0, needed[0].union(reads))
        for step, later in zip(steps, needed, strict=False):
            scope.spent = made - later
            if isinstance(step, Loop):
                self._loop(step)
            else:
                self._cut_chunks(step, copies)
                self._step(step, kernels[step] if kernels else self._lower(step, scope.stored))

    def _step(self, step: Step, kernel: Lowered) -> None:
        scope = self.scope
        if isinstance(kernel, Declaration):
            if step.finish and kernel.in_place:
                scope.turn.places[step.outputs[0]] = f"spare({scope.value(step.finish.value)})"
            write_launch(scope, kernel, self.declare(kernel, step))
        elif product := bare_product(step):
            write_product(scope, step.outputs[0], product)
        else:
            if kernel:
                scope.code.add(f"# Unfused, since {' '.join(str(kernel).split())}.")
            write_ops(scope, step, widened=bool(kernel))
        scope.stored |= _forms(step, kernel)

    # ---- Loops ----------------------------------------------------------------------------------

    def _loop(self, loop: Loop) -> None:
        scope, code = self.scope, self.scope.code
        steps, moved = on_a_chunk(loop)
        scope.wishes |= {new: wish for old, new in moved.items() if (wish := scope.wish(old))}
        scope.stored |= dict.fromkeys(moved[x] for x in loop.sliced)
        scope.lows |= {x: low_bits(total) for total in loop.split for x in (total, moved[total])}
        kernels, skips = self._kernels_of(loop, steps, {moved[x] for x in loop.summed})
        unfused = {
            x for s, k in kernels.items() if not isinstance(k, Declaration) for x in s.outputs
        }
        for total in (x for x in loop.split if moved[x] in unfused):
            del scope.lows[total], scope.lows[moved[total]]
        self._bring_numbers(loop)

        total, rows = scope.size(loop.sliced[0].shape[0]), scope.size(ROWS)
        turn = scope.turn = Turn(scope.names.fresh("start"), skips)
        part = f"[{turn.first_row} : {turn.first_row} + {rows}]"
        moving = LiveFirst(scope, loop) if skips else None
        turn.chunks = {
            moved[x]: moving.chunk(x, part) if moving else scope.assign(x, scope.value(x)) + part
            for x in loop.sliced
        }
        copies = [x for x in loop.sliced if skips and x.rank == 2]
        for node in loop.stacked:
            columns = count(node.shape[1:])
            heirs = (x for x in copies if _is_replaced(moved[x], moved[node], kernels))
            given = next((x for x in heirs if moving and x in moving.swapped), None)
            fresh = empty(total, columns, node.dtype, boxed=True)
            name = scope.assign(node, scope.matrices[given][0] if given else fresh)
            copies = [x for x in copies if x is not given]
            scope.matrices[node] = name, (node.shape[0], columns)
            turn.places[moved[node]] = name + part
        added = [node for node in loop.summed if node not in scope.lows]
        scope.values |= {node: scope.assign(node, "None") for node in added}
        turn.sums = {moved[node]: scope.values[node] for node in added}
        for node in (x for x in loop.summed if x in scope.lows):
            for x, dtype in (node, torch.bfloat16), (scope.lows[node].node, torch.uint8):
                scope.values[x] = scope.assign(x, empty(scope.size(x.shape[0]), x.shape[1], dtype))
            scope.values[moved[node]] = scope.values[node]

        with code.loop(f"for {turn.first_row} in range(0, {total}, {loop.rows}):"):
            code.add(f"{rows} = min({loop.rows}, {total} - {turn.first_row})")
            kept = [moved[x] for x in (*loop.stacked, *loop.summed)]
            self._steps(steps, kept, kernels, [moved[x] for x in copies])
            self._end_turn()

        if moving:
            moving.restore()
        for node in added:
            name = scope.values[node]
            code.add(f"{name} = {name}.reshape({scope.shape(node.shape)}).to({node.dtype})")
        scope.stored |= dict.fromkeys((*loop.stacked, *loop.summed))

    def _kernels_of(
        self, loop: Loop, steps: Sequence[Step], sums: set[Node]
    ) -> tuple[dict[Step, Lowered], bool]:
        """Each step's kernel, and whether they skip dead rows. PyTorch would read those."""

        def attempt(live: Matrix | None) -> dict[Step, Lowered]:
            stored, kernels = dict(self.scope.stored), {}
            for step in steps:
                kernels[step] = self._lower(step, stored, InLoop(loop.rows, sums, live))
                stored |= _forms(step, kernels[step])
            return kernels

        if loop.live is not None:
            kernels = attempt(LIVE)
            if all(isinstance(kernel, Declaration) for kernel in kernels.values()):
                return kernels, True
        return attempt(None), False

    def _bring_numbers(self, loop: Loop) -> None:
        """A number may come as a tensor on the CPU, and each copy of it would wait for the GPU."""
        scope = self.scope
        for node in dict.fromkeys(viewed(x) for step in loop.steps for x in step.inputs):
            if node.op == "input" and not node.rank:
                scope.code.add(f"{scope.value(node)} = {scope.value(node)}.to(device)")

    def _cut_chunks(self, step: Step, copies: Sequence[Node]) -> None:
        """Give a variable to each of the turn's chunks that this step is the first to read."""
        scope = self.scope
        for node in (viewed(x, scope.stored) for x in step.inputs):
            if chunk := scope.turn.chunks.pop(node, ""):
                scope.values[node] = scope.assign(node, chunk)
                if node in copies:
                    scope.matrices[node] = scope.values[node], (ROWS, node.shape[1])

    def _end_turn(self) -> None:
        """Store and add up the results that no step has put in their place."""
        scope, turn = self.scope, self.scope.turn
        for node, place in turn.places.items():
            scope.code.add(f"{place} = {scope.value(node)}.reshape({scope.size(ROWS)}, -1)")
        for node, name in turn.sums.items():
            wide = torch.promote_types(node.dtype, torch.float32)
            term = scope.value(node).removesuffix(f".to({node.dtype})") + f".to({wide})"
            scope.code.add(f"{name} = {term} if {name} is None else {name} + {term}")
        scope.turn = Turn()


def _is_replaced(chunk: Node, result: Node, kernels: Mapping[Step, Lowered]) -> bool:
    """Whether the chunk's last reader can write the result over it."""
    last = [step for step in kernels if any(viewed(x) is chunk for x in step.inputs)][-1]
    kernel = kernels[last]
    if not isinstance(kernel, Declaration) or (chunk.shape, chunk.dtype) != (
        result.shape,
        result.dtype,
    ):
        return False
    reads = [x for x in kernel.buffers if isinstance(x, Matrix) and viewed(x.node) is chunk]
    writes = [x for x in kernel.buffers if isinstance(x, Target) and x.node is result]
    return len(reads) == len(writes) == 1 and kernel.overwrites(writes[0], reads[0])


def _forms(step: Step, kernel: Lowered) -> dict[Node, Partials | None]:
    """How each of a step's outputs lies in memory."""
    partials = kernel.partials if isinstance(kernel, Declaration) else {}
    return {node: partials.get(node) for node in step.outputs}
