"""Host code for the steps that PyTorch runs."""

from __future__ import annotations

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Step
from coda_algebra.lower import spelling
from coda_algebra.lower.scope import Scope


def bare_product(step: Step) -> Node | None:
    """The step's one matmul, if it computes nothing else, so that cuBLAS can run it."""
    if step.kind != "gemm" or len(step.outputs) != 1:
        return None
    (node,) = step.outputs
    while node.op == "cast" and node.dtype.is_floating_point and node not in step.inputs:
        node = node.inputs[0]
    bare = node.op == "matmul" and node.rank == 2 and set(node.inputs) <= set(step.inputs)
    return node if bare else None


def write_product(scope: Scope, node: Node, product: Node) -> None:
    """`node` is `product`, perhaps in another dtype."""
    operands, turn = ", ".join(map(scope.value, product.inputs)), scope.turn
    if node in turn.sums:
        total = scope.values[node] = turn.sums.pop(node)
        scope.code.add(f"{total} = product({operands}, {total})")
    elif node.dtype != product.inputs[0].dtype:
        scope.values[node] = scope.assign(node, f"product({operands}).to({node.dtype})")
    else:
        place = f", out={turn.places.pop(node)}" if node in turn.places else ""
        scope.values[node] = scope.assign(node, f"torch.mm({operands}{place})")


def write_ops(scope: Scope, step: Step, widened: bool) -> None:
    """With `widened`, it computes in float32 and rounds at the end, as its kernel would."""
    texts: dict[Node, str] = {}

    def dtype(node: Node) -> torch.dtype:
        wide = widened and node.dtype.is_floating_point
        return torch.promote_types(node.dtype, torch.float32) if wide else node.dtype

    def loaded(node: Node) -> str:
        if node.op == "const":
            return spelling.expression(node, [], str(dtype(node)), scope.size)
        if dtype(node) == node.dtype:
            return scope.value(node)
        return scope.value(node).removesuffix(f".to({node.dtype})") + f".to({dtype(node)})"

    def operand(node: Node) -> str:
        if node not in texts:
            texts[node] = scope.assign(node, loaded(node))
        return texts[node]

    given = set(step.inputs)
    for node in ir.topological(step.outputs, stop=given):
        if node in given or node.op == "const":
            continue
        if widened and node.op == "matmul" and node.rank == 2 and given >= set(node.inputs):
            text = f"product({', '.join(map(scope.value, node.inputs))})"
        else:
            operands = [
                spelling.number(x, scope.size) if spelling.takes_number(node, i) else operand(x)
                for i, x in enumerate(node.inputs)
            ]
            text = spelling.expression(node, operands, str(dtype(node)), scope.size)
        if widened and node in step.rounded:
            text = f"({text}).to({node.dtype}).to({dtype(node)})"
        texts[node] = scope.assign(node, text)
    for node in step.outputs:
        scope.values[node] = name = operand(node)
        if dtype(node) != node.dtype and node not in scope.turn.sums:
            scope.code.add(f"{name} = {name}.to({node.dtype})")
