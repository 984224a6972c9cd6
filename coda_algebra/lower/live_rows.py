"""Host code for a loop that skips dead rows. Each live row behind them swaps places with one."""

from __future__ import annotations

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Loop, viewed
from coda_algebra.lower.declarations import ORDER
from coda_algebra.lower.flattening import Matrix, count
from coda_algebra.lower.scope import Scope, empty

LIVE = Matrix(ir.input("live", (1, 1), torch.int64), 1, 1)
"""How many rows are live."""

MOVERS = {
    name: f'{name} = Kernel("{buffers}", {kind})'
    for name, buffers, kind in [
        ("_pair_rows", "flags partners scratch live", "Pairing()"),
        ("_swap_rows", "matrix partners live", "Swapping()"),
        ("_restore_rows", "matrix partners live", "Swapping(restores=True)"),
    ]
}


class LiveFirst:
    """Creating it writes the code that finds each row's partner."""

    def __init__(self, scope: Scope, loop: Loop) -> None:
        assert loop.live is not None
        self.scope, self.loop, self.rows = scope, loop, loop.sliced[0].shape[0]
        self.total = total = scope.size(self.rows)
        self.partners, self.live = (
            scope.code.assign(scope.names.fresh(name), empty(rows, 1, torch.int64))
            for name, rows in (("partners", total), ("live", "1"))
        )
        flags, scratch = scope.matrix(Matrix(loop.live, self.rows, 1)), empty(total, 2, torch.int32)
        scope.code.add(f"_pair_rows({total}, {flags}, {self.partners}, {scratch}, {self.live})")
        scope.values |= {LIVE.node: self.live, ORDER.node: self.partners}
        self.swapped: list[Node] = []  # in place, as nothing else reads them

    def whole(self, node: Node) -> str:
        """The variable of a matrix whose rows the kernels find by themselves."""
        columns = count(node.shape[1:])
        text = self.scope.matrix(Matrix(node, self.rows, columns))
        return self.scope.assign(node, f"aligned({text})" if columns > 1 else text)

    def chunk(self, node: Node, part: str) -> str:
        """An expression for a turn's rows. All are moved at once if that costs no memory."""
        scope, columns = self.scope, count(node.shape[1:])
        name, shape = scope.matrices.get(node, ("", ()))
        alone = [viewed(x, scope.stored) for x in self.loop.sliced].count(node) == 1
        if node in scope.spent and alone and shape == (self.rows, columns):
            self._move("_swap_rows", name)
            self.swapped.append(node)
            return scope.value(node) + part
        if columns == 1 or node in scope.spent:
            return scope.assign(node, f"{scope.value(node)}[{self.partners}[:, 0]]") + part
        return f"{scope.assign(node, scope.value(node))}[{self.partners}{part}[:, 0]]"

    def restore(self) -> None:
        """Put the rows of the loop's results where they belong."""
        for node in self.loop.stacked:
            self._move("_restore_rows", self.scope.matrices[node][0])

    def _move(self, kernel: str, matrix: str) -> None:
        arguments = f"{self.total}, {matrix}.view(torch.uint8), {self.partners}, {self.live}"
        self.scope.code.add(f"{kernel}({arguments})")
