"""A pass as a Python function: its steps, each as a kernel or in PyTorch, and its loops."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Loop, Pass, Step, unrolled, viewed
from coda_algebra.lower.choosing import Lowered, forms, lowered
from coda_algebra.lower.chunking import ROWS
from coda_algebra.lower.declarations import Declaration, InLoop
from coda_algebra.lower.dividing import Division, divided
from coda_algebra.lower.flat import Refused
from coda_algebra.lower.flattening import Matrix
from coda_algebra.lower.launches import write_launch
from coda_algebra.lower.looping import Looping
from coda_algebra.lower.scope import Scope
from coda_algebra.lower.segments import Stored
from coda_algebra.lower.unfused import bare_product, write_ops, write_product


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
        results += [scope.value(x.node) for x in scope.lows_of(work.outputs[first:]).values()]
        scope.code.add(f"return [{', '.join(results)}]")
        sizes = [x.name for symbol, x in scope.symbols.items() if symbol != ROWS]
        return f"def {name}({', '.join([*parameters, *sizes])}):\n{scope.code.text()}"

    def _lower(self, step: Step, stored: Stored, loop: InLoop | None = None) -> Lowered:
        scope, rank = self.scope, self.ranks.get(step, 0)
        return lowered(step, stored, scope.lows, scope.wish, loop, rank, self.in_order)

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
                loop = Looping(scope, step, self._lower)
                with loop.turns():
                    self._steps(loop.steps, loop.kept, loop.kernels, loop.copies)
                continue
            self._cut_chunks(step, copies)
            kernel = kernels[step] if kernels else self._lower(step, scope.stored)
            refused = isinstance(kernel, Refused) and not kernels
            if division := refused and divided(step, lambda part: self._lower(part, scope.stored)):
                scope.code.add(f"# In parts, since {' '.join(str(kernel).split())}.")
                self._parts(step, division)
            else:
                self._step(step, kernel)

    def _parts(self, step: Step, division: Division) -> None:
        scope, (parts, results, _) = self.scope, division
        made = {x for part in parts for x in part.outputs}
        self._steps(parts, ir.topological([results.get(x, x) for x in step.outputs], stop=made))
        for output, result in results.items():  # autograd would forbid writing to a view
            scope.values[output] = scope.assign(output, f"{scope.value(result)}.detach()")
            scope.stored[output] = None

    def _step(self, step: Step, kernel: Lowered) -> None:
        scope = self.scope
        if isinstance(kernel, Declaration):
            if kernel.finish:
                scope.turn.places[step.outputs[0]] = f"spare({scope.value(kernel.finish.value)})"
            write_launch(scope, kernel, self.declare(kernel, step))
        elif product := bare_product(step):
            write_product(scope, step.outputs[0], product)
        else:
            if kernel:
                scope.code.add(f"# Unfused, since {' '.join(str(kernel).split())}.")
            write_ops(scope, step, in_float32=bool(kernel))
        scope.stored |= forms(step, kernel)

    def _cut_chunks(self, step: Step, copies: Sequence[Node]) -> None:
        """Give a variable to each of the turn's chunks that this step is the first to read."""
        scope = self.scope
        for node in (viewed(x, scope.stored) for x in step.inputs):
            if chunk := scope.turn.chunks.pop(node, ""):
                scope.values[node] = scope.assign(node, chunk)
                if node in copies:
                    scope.matrices[node] = scope.values[node], (ROWS, node.shape[1])
