"""A loop's body as it runs on one chunk of rows."""

from __future__ import annotations

from dataclasses import replace

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Loop, Step

ROWS = ir.symbol("rows of a chunk")


def on_a_chunk(loop: Loop) -> tuple[list[Step], dict[Node, Node]]:
    """Return the steps with `ROWS` rows, and what each of the loop's nodes has become."""
    whole = loop.sliced[0].shape[0]
    new = {
        x: ir.input(f"chunk {i}", (ROWS, *x.shape[1:]), x.dtype) for i, x in enumerate(loop.sliced)
    }
    made = {x for step in loop.steps for x in step.outputs}

    def comes_from_inside(node: Node) -> bool:
        while node not in new and node not in made and ir.PRIMITIVES[node.op].kind == "layout":
            node = node.inputs[0]
        return node in new or node in made

    for step in loop.steps:
        new.update({x: x for x in step.inputs if not comes_from_inside(x)})
    for node in ir.topological([x for step in loop.steps for x in step.outputs], stop=new):
        if node in new:
            continue
        operands, shape = [new[x] for x in node.inputs], node.shape
        cut = node.op == "expand" or (node.op == "reshape" and ROWS in operands[0].shape)
        if cut and shape[:1] == (whole,):
            shape = ROWS, *shape[1:]
        new[node] = ir.like(node, operands, shape=shape)

    def moved(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(new.get(x, x) for x in nodes)

    return [
        replace(s, inputs=moved(s.inputs), outputs=moved(s.outputs), rounded=moved(s.rounded))
        for s in loop.steps
    ], new
