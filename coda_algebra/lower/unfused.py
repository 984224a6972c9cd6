"""Host code for the steps that PyTorch runs."""

from __future__ import annotations

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Step, viewed
from coda_algebra.lower import spelling
from coda_algebra.lower.scope import Scope
from coda_algebra.lower.widening import widened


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


def write_ops(scope: Scope, step: Step, in_float32: bool) -> None:
    """With `in_float32`, it rounds only at the end, as its kernel would."""
    results = widened(step, scope.turn.sums) if in_float32 else step.outputs
    given, texts = set(step.inputs), dict[Node, str]()

    def operand(node: Node) -> str:
        if node not in texts:
            moved = scope.to_device(node) if node in given else ""
            texts[node] = scope.assign(node, scope.value(node) + moved)
        return texts[node]

    for node in ir.topological(results, stop=given):
        if node in given or node.op == "const":
            continue
        operands = [
            spelling.number(x, scope.size) if spelling.takes_number(node, i) else operand(x)
            for i, x in enumerate(node.inputs)
        ]
        text = spelling.expression(node, operands, str(node.dtype), scope.size)
        texts[node] = scope.assign(node, text)
    for node, result in zip(step.outputs, results, strict=True):
        name = operand(result)
        if in_float32 and viewed(result, given) in given:  # an output has memory of its own
            name = scope.assign(node, f"{name}.clone(memory_format=torch.contiguous_format)")
        scope.values[node] = name
