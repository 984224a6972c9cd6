"""The verifier's test of locality, applied to a GEMM's epilogue."""

from __future__ import annotations

from collections.abc import Iterable

from coda_algebra import ir, proofs
from coda_algebra.ir import Node
from coda_algebra.proofs.footprints import MAX_GROUP
from coda_algebra.rules.matching import width


def why_nonlocal(accumulator: Node, outputs: Iterable[Node], given: Iterable[Node]) -> str:
    """What keeps the outputs from being an epilogue of the accumulator, if anything does."""
    if width(accumulator) <= MAX_GROUP:
        return ""
    found = proofs.classify(accumulator, [x for node in outputs for x in pieces(node)], given)
    return found.reason if found.kind == "nonlocal" else ""


def inherits_locality(accumulator: Node, outputs: Iterable[Node], given: Iterable[Node]) -> bool:
    """The paper's theorem for one epilogue: its derived backward is local or partial too."""
    if width(accumulator) <= MAX_GROUP:
        return True
    parts = [x for node in outputs for x in pieces(node) if x.dtype.is_floating_point]
    # Cut the epilogue out, so that the cost does not grow with all that comes before it.
    holes = {x: ir.input(f"given {i}", x.shape, x.dtype) for i, x in enumerate(given)}
    accumulator, *parts = ir.substitute([accumulator, *parts], holes)
    return proofs.inherits_locality(accumulator, parts)


def is_join(node: Node) -> bool:
    """Whether the node puts ranges of columns side by side."""
    return node.op == "cat" and node.attrs == (1,)


def pieces(node: Node) -> tuple[Node, ...]:
    """The parts that a kernel stores one by one, side by side."""
    return node.inputs if is_join(node) else (node,)
