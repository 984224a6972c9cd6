"""What Dynamo knows about the value of each node in its graph: type, sizes, storage, source."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import FloorDiv

from coda_algebra import ir
from coda_algebra.ir.aten import Unsupported

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?:    (.*))?')
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))


def example(node: fx.Node) -> Any:
    """Return the node's fake value, or None if it has none."""
    return node.meta.get("example_value")


def tensors(node: fx.Node) -> list[Tensor]:
    """Return the fake tensors in the node's value."""
    value = example(node)
    leaves = [value] if isinstance(value, Tensor) else pytree.tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def operands(node: fx.Node) -> list[fx.Node]:
    """Return the distinct arguments of a node that hold tensors."""
    return [argument for argument in node.all_input_nodes if tensors(argument)]


def storages(node: fx.Node) -> set[int]:
    """Identify the memory of a node's tensors. Two values alias if they have some in common."""
    found = set()
    for tensor in tensors(node):
        try:
            found.add(tensor.untyped_storage()._cdata)
        except (RuntimeError, NotImplementedError):  # sparse and batched tensors have none
            found.add(id(tensor))
    return found


def is_parameter(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value, torch.nn.Parameter) or getattr(value, "_is_param", False)


def is_pick(node: fx.Node) -> bool:
    """Whether a node takes one tensor out of another's tuple."""
    return node.target is operator.getitem and isinstance(example(node.args[0]), tuple | list)  # type: ignore[arg-type]


def size_of(size: int | SymInt) -> ir.Size:
    """Return one of Dynamo's sizes as a size of the IR."""
    if isinstance(size, int):
        return size
    if size.node.hint is None:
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
    return size if isinstance(size, int) else size.node.hint or 1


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


def user_line(trace: str | None) -> str:
    """Return `file:line: code` for the innermost frame of a stack trace that is the user's."""
    frames = [frame for frame in _FRAME.findall(trace or "") if not frame[0].startswith(_LIBRARIES)]
    if not frames:
        return ""
    path, line, code = frames[-1]
    return f"{os.path.basename(path)}:{line}: {code.strip()}".removesuffix(": ")


def origin(node: fx.Node) -> str:
    return user_line(node.meta.get("stack_trace"))


def op_name(node: fx.Node) -> str:
    """Return the name of the function or method that a node calls."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "call")


def user_name(node: fx.Node, arguments: Sequence[str] = ()) -> str | None:
    """Return what the user calls a value: its variable, argument, or module and parameter."""
    if node.op != "placeholder":
        name = re.sub(r"_\d+$", "", node.name)
        return None if name.strip("_") == op_name(node).strip("_") else name
    name = re.sub(
        r"^[lg]_(kwargs_|function_(self_+)?(?=parameters_|buffers_))?", "", node.name
    ).strip("_")
    positional = re.match(r"args_(\d+)", name)
    if positional and int(positional[1]) < len(arguments):
        name = arguments[int(positional[1])] + name[positional.end() :]
    name = re.sub(r"(^|_+)(parameters|buffers)_+", "_", name.rpartition("modules_")[2]).lstrip("_")
    return name if name.isidentifier() else f"layer_{name}"
