"""Dynamo's symbolic sizes, as sizes of the IR and as arguments in the graph."""

from __future__ import annotations

from collections.abc import Sequence

import sympy
from torch import SymInt, Tensor, fx
from torch.utils._sympy.functions import FloorDiv

from coda_algebra import ir
from coda_algebra.capture.values import example
from coda_algebra.ir.aten import Unsupported


def size_of(size: int | SymInt) -> ir.Size:
    """Return one of Dynamo's sizes as a size of the IR."""
    if isinstance(size, int):
        return size
    if size.node.hint is None or size.node.shape_env is None:
        raise Unsupported("a size depends on the data")
    ranges = size.node.shape_env.var_to_range
    if any(ranges[symbol].lower < 1 for symbol in size.node.expr.free_symbols):
        raise Unsupported("it reads a number that changes between calls")
    expression = size.node.expr.replace(FloorDiv, lambda a, b: sympy.floor(a / b))
    if any(not isinstance(call, sympy.floor) for call in expression.atoms(sympy.Function)):
        raise Unsupported(f"the size {expression} is not a polynomial")
    return ir.as_size(expression.xreplace({s: ir.symbol(s.name) for s in expression.free_symbols}))


def shape_of(tensor: Tensor) -> ir.Shape:
    return tuple(map(size_of, tensor.shape))


def hint(size: int | SymInt) -> int:
    """Return the size in the traced call, without guarding on it. 1 if it depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def elements(tensor: Tensor) -> int:
    return hint(tensor.numel())


class Symbols:
    """The graph's size symbols, and nodes that compute sizes from them without reading a tensor."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.nodes: dict[sympy.Symbol, fx.Node] = {}
        for node in graph.find_nodes(op="placeholder"):
            size = example(node)
            if isinstance(size, SymInt) and size.node.expr.is_Symbol and size.node.hint is not None:
                self.nodes.setdefault(ir.symbol(size.node.expr.name), node)

    def traced_value(self, factors: Sequence[ir.Size]) -> int:
        """Return what a product of sizes comes to in the traced call."""
        hints = {symbol: hint(example(node)) for symbol, node in self.nodes.items()}
        return ir.size_value(ir.product(factors), hints)

    def know(self, sizes: Sequence[ir.Size]) -> bool:
        return all(isinstance(s, int) or s.free_symbols <= self.nodes.keys() for s in sizes)

    def argument(self, size: ir.Size) -> int | fx.Node:
        """Return `size` as an argument. Any computation goes in at the insertion point."""
        if isinstance(size, int):
            return size
        if size.is_Symbol:
            return self.nodes[size]
        symbols = sorted(size.free_symbols, key=str)
        formula = sympy.lambdify(symbols, size, "math")

        def computed_size(*values: int) -> int:
            return int(formula(*values))

        return self.graph.call_function(computed_size, tuple(self.nodes[s] for s in symbols))
