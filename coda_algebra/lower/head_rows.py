"""Values with a row for each head, where they had one for each token.

A head may then be as wide as a row, a value per head is a value per row, and a head's slices are
plain ranges of columns.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from coda_algebra import ir
from coda_algebra.ir import Node, Shape, Size
from coda_algebra.ir.build import make
from coda_algebra.lower.flat import Refused
from coda_algebra.lower.flattening import count

_NARROWEST = 32  # columns; with fewer, most threads of a row kernel would have nothing to do


def layouts(nodes: Sequence[Node]) -> list[tuple[Size, int]]:
    """The counts of tokens and of heads that the nodes have, from the fewest heads on."""
    found = dict.fromkeys((x.shape[0], x.shape[1]) for x in nodes if x.rank > 2)
    return sorted((x for x in found if isinstance(x[1], int) and 1 not in x), key=lambda x: x[1])


class HeadRows:
    """Rewrites values that are computed from the `given` ones. `inputs` are what the new ones read.

    A value's columns are cut into `parts`: one for each head, or fewer if neighbours share them.
    """

    def __init__(self, given: Container[Node], tokens: Size, heads: int) -> None:
        self.given, self.tokens, self.heads = given, tokens, heads
        self.inputs: set[Node] = set()
        self._done: dict[tuple[Node, int], Node] = {}

    def __call__(self, output: Node) -> tuple[Node, Node]:
        """What a kernel stores, and the output as a view or a small sum of that."""
        spans_heads = output.op == "sum" and output.attrs[0][0] < 2
        source, axes = (output.inputs[0], output.attrs[0]) if spans_heads else (output, ())
        if source.shape[:1] != (self.tokens,) or (axes and source.shape[1] % self.heads):
            raise Refused("it has no value for each head of each token")
        rows = self._rows(source, self.heads)
        self._require_to_pay(rows)
        if axes[:2] == (0, 1):
            return ir.sum(rows, axes), ir.sum(rows, axes)
        stored = ir.sum(rows, [axis for axis in axes if axis])
        if stored in self.inputs:
            raise Refused("there is nothing to compute")
        by_token = self.tokens, self.heads * stored.shape[1], *stored.shape[2:]
        return stored, ir.sum(_reshaped(stored, by_token if axes else output.shape), axes)

    def _require_to_pay(self, rows: Node) -> None:
        read = (x for x in ir.topological([rows], stop=self.inputs) if x in self.inputs)
        if max(count(x.shape[1:]) for x in (rows, *read)) < _NARROWEST:
            raise Refused("its heads are too narrow to be rows")

    def _rows(self, node: Node, parts: int) -> Node:
        if (node, parts) not in self._done:
            self._done[node, parts] = self._rewritten(node, parts)
        return self._done[node, parts]

    def _rewritten(self, node: Node, parts: int) -> Node:
        if parts == 1 and node.shape[:1] in ((), (1,)):
            self.inputs.update(x for x in ir.topological([node], self.given) if x in self.given)
            return node
        cuts = self._cuts(node, parts)
        shape = self.tokens * self.heads, *map(int.__floordiv__, node.shape[1:], cuts)
        if node in self.given:
            return self._input(node, parts, shape)
        if node.op == "reshape" and node.inputs[0].shape[:1] == node.shape[:1]:
            return _reshaped(self._rows(node.inputs[0], parts), shape)
        if node.op in ("slice", "cat", "sum"):
            first = node.attrs[0][0] if node.op == "sum" else node.attrs[0]
            if not first or math.prod(cuts[first - 1 :]) > 1:
                raise Refused("it mixes heads")
        elif node.op != "expand" and not ir.is_elementwise(node.op):
            raise Refused(f"its `{node.op}` is not laid out by head")
        operands = [self._rows(x, _own_parts(x, cuts)) for x in node.inputs]
        return ir.like(node, operands, shape)

    def _cuts(self, node: Node, parts: int) -> list[int]:
        """Into how many parts each axis of columns is cut, from the outermost on."""
        cuts = []
        for size in (count([size]) for size in node.shape[1:]):
            if parts % size and size % parts:
                break
            cuts.append(min(size, parts))
            parts //= cuts[-1]
        if parts > 1 or node.shape[0] not in (1, self.tokens):
            raise Refused("a value is not laid out by head")
        return cuts

    def _input(self, node: Node, parts: int, shape: Shape) -> Node:
        in_parts = _reshaped(node, (node.shape[0], parts, 1, count(shape[1:])))
        repeated = ir.expand(in_parts, (self.tokens, parts, self.heads // parts, in_parts.shape[3]))
        view = _reshaped(repeated, shape)
        self.inputs.add(view)
        return view


def _reshaped(node: Node, shape: Shape) -> Node:
    """`ir.reshape` would pass over a reshape that is stored."""
    return make("reshape", [node], shape=ir.sizes.as_shape(shape))


def _own_parts(operand: Node, cuts: Sequence[int]) -> int:
    """An operand is not cut along the axes that it is broadcast along. Those must come last."""
    own = [cut if size != 1 else 1 for size, cut in zip(operand.shape[1:], cuts, strict=False)]
    shared = next((axis for axis, cut in enumerate(own) if cut != cuts[axis]), len(own))
    if math.prod(own[shared:]) > 1:
        raise Refused("heads that lie apart share a value")
    return math.prod(own)
