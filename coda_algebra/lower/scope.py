"""What a generated host function has in hand: its statements, and a name for each stored value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from coda_algebra.ir import Node, Shape, Size
from coda_algebra.ir.steps import VIEWS, viewed
from coda_algebra.lower import spelling
from coda_algebra.lower.chunking import ROWS
from coda_algebra.lower.flattening import Matrix
from coda_algebra.lower.naming import Namespace
from coda_algebra.lower.segments import Partials
from coda_algebra.lower.statements import Statements

_MAY_COPY = "reshaped"


def _needs_padding(columns: int, dtype: torch.dtype) -> bool:
    """Whether dense rows of this width would not start on multiples of 16 bytes."""
    return columns > 1 and columns * dtype.itemsize % 16 != 0


def empty(rows: str, columns: int, dtype: torch.dtype, boxed: bool = False) -> str:
    """An expression for a new matrix. A `boxed` one can be moved by TMA."""
    ragged = boxed and _needs_padding(columns, dtype)
    return f"{'padded' if ragged else 'dense'}({rows}, {columns}, {dtype}, device)"


@dataclass
class Turn:
    """One turn of a loop. The step that uses a chunk, a place or a sum takes it off the list."""

    first_row: str = ""
    skips_rows: bool = False
    chunks: dict[Node, str] = field(default_factory=dict)  # cut out when a step first reads them
    places: dict[Node, str] = field(default_factory=dict)  # the rows that this chunk fills
    sums: dict[Node, str] = field(default_factory=dict)  # the running totals


class Scope:
    def __init__(
        self, names: Namespace, wishes: Mapping[Node, str], symbols: Sequence[sympy.Symbol]
    ) -> None:
        self.names, self.wishes, self.code = names, dict(wishes), Statements()
        self.symbols = {x: sympy.Symbol(names.fresh(x.name)) for x in (*symbols, ROWS)}
        self.stored: dict[Node, Partials | None] = {}
        self.values: dict[Node, str] = {}  # in the node's shape
        self.matrices: dict[Node, tuple[str, tuple[Size, int]]] = {}  # as a kernel left them
        self.copies: dict[str, str] = {}  # by expression, so that a second reader copies nothing
        self.partials: dict[Node, str] = {}
        self.lows: dict[Node, Matrix] = {}  # of the totals that are split
        self.spent: set[Node] = set()  # temporaries that no later step reads
        self.turn = Turn()

    def wish(self, node: Node) -> str | None:
        """The user's name for a value."""
        named = viewed(node, self.wishes)
        return self.wishes.get(named) or (named.attrs[0] if named.op == "input" else None)

    def name(self, node: Node) -> str:
        return self.names.fresh(self.wish(node))

    def assign(self, node: Node, expression: str) -> str:
        """Give an expression a new variable, named after the node."""
        return self.code.assign(self.name(node), expression)

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return str(sympy.pycode(size.xreplace(self.symbols), fully_qualified_modules=True))

    def shape(self, shape: Shape) -> str:
        return spelling.shape_text(shape, self.size)

    def lows_of(self, saved: Iterable[Node]) -> dict[Node, Matrix]:
        """The low bits that go with saved values, in the order in which a backward takes them."""
        return {x: self.lows[x] for x in saved if x in self.lows}

    def value(self, node: Node) -> str:
        """An expression for a stored value or a view of one, with any partials merged."""
        if node in self.values:
            return self.values[node]
        if held := self.stored.get(node):
            rows = self.partials[node] + f"[:{held.parts}]" * (held.how == "max")
            how = "sum" if held.how == "columns" else held.how
            return f'merged({rows}, "{how}").view({self.shape(node.shape)}).to({node.dtype})'
        if node in self.matrices or node.op == "reshape":
            return self._reshaped(node, node.shape)
        assert node.op in (*VIEWS, "const", "cat", "sum"), f"{node} is read but was not stored"
        operands = [self.value(x) for x in node.inputs]
        return spelling.expression(node, operands, str(node.dtype), self.size)

    def result(self, node: Node) -> str:
        """Like `value`, but with no padding between rows, which users would not expect."""
        source = viewed(node, self.stored)
        if source in self.matrices and _needs_padding(self.matrices[source][1][1], source.dtype):
            self.values[source] = self.assign(source, f"{self.value(source)}.contiguous()")
            del self.matrices[source]
        return self.value(node)

    def matrix(self, matrix: Matrix) -> str:
        """An expression for what a kernel reads."""
        node = matrix.node
        if self.stored.get(node):
            return self.partials[node]
        text = self._reshaped(node, (matrix.rows, matrix.columns)) + self.to_device(node)
        if text.startswith(f"{_MAY_COPY}(") and not self.turn.first_row:
            self.copies[text] = self.copies.get(text) or self.assign(node, text)
            return self.copies[text]
        return text

    def to_device(self, node: Node) -> str:
        """What follows the expression of a number, which may have come on the CPU."""
        return ".to(device)" * (viewed(node, self.stored).rank == 0)

    def _reshaped(self, node: Node, shape: Shape) -> str:
        """One reshape at most: each costs as much as a third of a launch."""
        while node.op == "reshape" and node not in self.stored:
            node = node.inputs[0]
        text, has = self.matrices.get(node) or (self.value(node), node.shape)
        if has == shape:
            return text
        sizes = ", ".join(map(self.size, shape)) or "()"
        may_copy = node.rank > 2 and node not in self.matrices and shape
        return f"{_MAY_COPY}({text}, {sizes})" if may_copy else f"{text}.reshape({sizes})"
