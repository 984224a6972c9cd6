"""How PyTorch source spells an IR node: for views, and for the steps that have no kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from coda_algebra.ir import Node, Size
from coda_algebra.lower.expressions import literal, varies

_FUNCTIONS = {"and": "logical_and", "or": "logical_or", "not": "logical_not"}
_OPERATORS = {"add": "+", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "matmul": "@"}


def takes_number(node: Node, position: int) -> bool:
    """Whether the operand is a constant that can stay a Python number, and so unrounded."""
    constants = [x.op == "const" for x in node.inputs]
    return position == 1 and node.op in _OPERATORS and constants == [False, True]


def number(node: Node, size: Callable[[Size], str]) -> str:
    """A constant as a Python expression."""
    return f"({size(node.attrs[0])})" if varies(node) else f"({literal(node.attrs[0], node.dtype)})"


def shape_text(shape: Sequence[Size], size: Callable[[Size], str]) -> str:
    """A shape as a Python tuple."""
    return f"({', '.join(map(size, shape))}{',' * (len(shape) == 1)})"


def expression(node: Node, operands: Sequence[str], dtype: str, size: Callable[[Size], str]) -> str:
    """`node`, of type `dtype`, from its operands' names. `device` must be in scope."""
    shape = shape_text(node.shape, size)
    x = operands[0] if operands else ""
    match node.op:
        case "const":
            return f"torch.full((), {number(node, size)}, dtype={dtype}, device=device)"
        case "iota":
            return f"torch.arange({size(node.shape[0])}, device=device)"
        case "cast":
            return f"{x}.to({dtype})"
        case "matmul" if node.dtype != node.inputs[0].dtype:
            return f"product({x}, {operands[1]})"
        case "detach":
            return x
        case "pow":
            power = node.attrs[0]
            return f"{x} ** {int(power) if power.denominator == 1 else float(power)}"
        case "sum" | "max":
            return f"{x}.{'sum' if node.op == 'sum' else 'amax'}({node.attrs[0]}, keepdim=True)"
        case "reshape" | "expand":
            return f"{x}.{node.op}({shape})"
        case "permute":
            return f"{x}.T" if node.attrs[0] == (1, 0) else f"{x}.permute({node.attrs[0]})"
        case "slice":
            axis, start, stop, step = node.attrs
            steps = f":{size(step)}" if step != 1 else ""
            return f"{x}[{':, ' * axis}{size(start)}:{size(stop)}{steps}]"
        case "cat":
            return f"concatenated([{', '.join(operands)}], {node.attrs[0]})"
        case "gather":
            axis = node.attrs[0]
            whole = ", ".join("-1" if i == axis else size(n) for i, n in enumerate(node.shape))
            return f"{x}.expand({whole}).gather({axis}, {operands[1]}.long().expand({shape}))"
    if node.op in _OPERATORS:
        return f"{x} {_OPERATORS[node.op]} {operands[1]}"
    return f"torch.{_FUNCTIONS.get(node.op, node.op)}({', '.join(operands)})"
