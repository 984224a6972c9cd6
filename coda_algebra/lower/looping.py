"""Host code around a loop's steps: its chunks, and the memory for its results."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

import torch

from coda_algebra.ir import Node
from coda_algebra.ir.steps import Loop, Step, viewed
from coda_algebra.lower.choosing import Lowered, forms
from coda_algebra.lower.chunking import ROWS, on_a_chunk
from coda_algebra.lower.declarations import Declaration, InLoop
from coda_algebra.lower.device.operands import LOW_COLUMNS, STRIP
from coda_algebra.lower.flattening import Matrix, count
from coda_algebra.lower.live_rows import LIVE, LiveFirst
from coda_algebra.lower.scope import Scope, Turn, empty
from coda_algebra.lower.segments import Stored, Target

Lower = Callable[[Step, Stored, InLoop], Lowered]


def _low_bits(total: Node) -> Matrix:
    """The buffer for a split total's low bits. It has a row for each strip."""
    rows, columns = total.shape
    shape = -(-rows // STRIP), STRIP * (columns + -columns % LOW_COLUMNS)
    return Matrix(Node("input", (), ("low_bits", total), shape, torch.uint8), *shape)


class Looping:
    """`kernels` has the steps as they run on one chunk, and `kept` their outputs that leave."""

    def __init__(self, scope: Scope, loop: Loop, lower: Lower) -> None:
        self.steps, moved = on_a_chunk(loop)
        self.scope, self.loop, self.moved = scope, loop, moved
        self.kept = [moved[x] for x in (*loop.stacked, *loop.summed)]
        scope.wishes |= {new: wish for old, new in moved.items() if (wish := scope.wish(old))}
        scope.stored |= dict.fromkeys(moved[x] for x in loop.sliced)
        scope.lows |= {x: _low_bits(total) for total in loop.split for x in (total, moved[total])}
        # Only generated kernels can skip dead rows, which PyTorch would read, or split a total.
        self.kernels = self._lowered(lower, LIVE) if loop.live else {}
        self.skips = bool(self.kernels) and not self._unfused()
        self.scattered = {moved[x] for x in loop.sliced if self.skips and self._can_stay(x)}
        """The chunks that are never put together, as kernels can find their rows."""
        if self.scattered or not self.skips:
            self.kernels = self._lowered(lower, LIVE if self.skips else None, self.scattered)
        for total in (x for x in loop.split if moved[x] in self._unfused()):
            del scope.lows[total], scope.lows[moved[total]]
        matrices = (moved[x] for x in loop.sliced if x.rank == 2)
        self.copies = [x for x in matrices if self.skips and x not in self.scattered]
        """The chunks that the steps may overwrite."""

    def _lowered(
        self, lower: Lower, live: Matrix | None, scattered: Container[Node] = ()
    ) -> dict[Step, Lowered]:
        stored, kernels = dict(self.scope.stored), {}
        inside = InLoop(self.loop.rows, {self.moved[x] for x in self.loop.summed}, live, scattered)
        for step in self.steps:
            kernels[step] = lower(step, stored, inside)
            stored |= forms(step, kernels[step])
        return kernels

    def _unfused(self) -> list[Node]:
        steps = (step for step, x in self.kernels.items() if not isinstance(x, Declaration))
        return [node for step in steps for node in step.outputs]

    def _can_stay(self, node: Node) -> bool:
        """Whether kernels can find its rows. A spent matrix is swapped, and makes room then."""
        chunk, is_wide = self.moved[node], count(node.shape[1:]) > 1
        kernels = (x for x in self.kernels.values() if isinstance(x, Declaration))
        return not (is_wide and node in self.scope.spent) and all(
            x.node is chunk and kernel.reads_by_row(x)
            for kernel in kernels
            for x in kernel.buffers
            if isinstance(x, Matrix) and viewed(x.node) is chunk
        )

    @contextmanager
    def turns(self) -> Iterator[None]:
        """Write the loop. The caller writes its steps."""
        scope, loop, code = self.scope, self.loop, self.scope.code
        total, rows = scope.size(loop.sliced[0].shape[0]), scope.size(ROWS)
        turn = scope.turn = Turn(scope.names.fresh("start"), self.skips)
        part = f"[{turn.first_row} : {turn.first_row} + {rows}]"
        moving = LiveFirst(scope, loop) if self.skips else None
        for x in loop.sliced:
            if moving and self.moved[x] in self.scattered:
                scope.matrices[self.moved[x]] = moving.whole(x), (ROWS, count(x.shape[1:]))
                continue
            chunk = moving.chunk(x, part) if moving else scope.assign(x, scope.value(x)) + part
            turn.chunks[self.moved[x]] = chunk
        for node in loop.stacked:
            turn.places[self.moved[node]] = self._stack(node, moving) + part
        for node in loop.summed:
            self._start_total(node)
        numbers = self._numbers()
        scope.values |= {x: scope.assign(x, f"{name}.to(device)") for x, name in numbers.items()}

        with code.loop(f"for {turn.first_row} in range(0, {total}, {loop.rows}):"):
            code.add(f"{rows} = min({loop.rows}, {total} - {turn.first_row})")
            yield
            self._end_turn()

        scope.values |= numbers
        if moving:
            moving.restore()
        for node in (x for x in loop.summed if x not in scope.lows):
            name = scope.values[node]
            code.add(f"{name} = {name}.reshape({scope.shape(node.shape)}).to({node.dtype})")
        scope.stored |= dict.fromkeys((*loop.stacked, *loop.summed))

    def _numbers(self) -> dict[Node, str]:
        """The inputs that may be on the CPU. Each copy of one would wait for the GPU."""
        read = (viewed(x) for step in self.loop.steps for x in step.inputs)
        return {x: self.scope.value(x) for x in read if x.op == "input" and not x.rank}

    def _stack(self, node: Node, moving: LiveFirst | None) -> str:
        """The variable of a matrix that each turn fills a part of. It may be a spent operand."""
        scope, columns = self.scope, count(node.shape[1:])
        text = empty(scope.size(node.shape[0]), columns, node.dtype, boxed=True)
        for x in moving.swapped if moving else ():
            if self.moved[x] in self.copies and self._replaces(self.moved[node], self.moved[x]):
                self.copies.remove(self.moved[x])
                text = scope.matrices[x][0]
                break
        name = scope.assign(node, text)
        scope.matrices[node] = name, (node.shape[0], columns)
        return name

    def _replaces(self, result: Node, chunk: Node) -> bool:
        """Whether the result can be written over the chunk, by its last reader or after that."""
        *_, last = (step for step in self.steps if chunk in map(viewed, step.inputs))
        if (chunk.shape, chunk.dtype) != (result.shape, result.dtype):
            return False
        if any(result in step.outputs for step in self.steps[self.steps.index(last) + 1 :]):
            return True
        kernel = self.kernels[last]
        assert isinstance(kernel, Declaration)
        reads = [x for x in kernel.buffers if isinstance(x, Matrix) and viewed(x.node) is chunk]
        writes = [x for x in kernel.buffers if isinstance(x, Target) and x.node is result]
        return len(reads) == len(writes) == 1 and kernel.overwrites(writes[0], reads[0])

    def _start_total(self, node: Node) -> None:
        scope = self.scope
        if node not in scope.lows:
            scope.turn.sums[self.moved[node]] = scope.values[node] = scope.assign(node, "None")
            return
        for x, dtype in (node, torch.bfloat16), (scope.lows[node].node, torch.uint8):
            scope.values[x] = scope.assign(x, empty(scope.size(x.shape[0]), x.shape[1], dtype))
        scope.values[self.moved[node]] = scope.values[node]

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
