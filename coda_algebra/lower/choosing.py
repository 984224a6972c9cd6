"""Whether a step gets a generated kernel, cuBLAS or PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from coda_algebra.ir import Node
from coda_algebra.ir.steps import Step, viewed
from coda_algebra.lower.declarations import Declaration, InLoop
from coda_algebra.lower.flat import Refused
from coda_algebra.lower.flattening import Matrix
from coda_algebra.lower.joining import Joint, stacked
from coda_algebra.lower.segments import Partials, Stored, analyse
from coda_algebra.lower.tiling import cublas_time, generated_time
from coda_algebra.lower.unfused import bare_product

Lowered = Declaration | Refused | None
"""A step's kernel, or why it cannot have one, or None if PyTorch is meant to run it."""


def lowered(
    step: Step,
    stored: Stored,
    lows: Mapping[Node, Matrix],
    wish: Callable[[Node], str | None] = lambda node: None,
    loop: InLoop | None = None,
    rank: int = 0,
    in_order: bool = False,
) -> Lowered:
    """`lows` are the low bits of split totals. `rank` counts down the cost model's tilings."""
    if step.kind == "torch":
        return None
    bases = (viewed(node, stored) for node in step.inputs)
    read = {node: stored[node] for node in bases if node in stored}
    try:
        chunk = loop.rows if loop else None
        body = stacked(step, read) if isinstance(step, Joint) else analyse(step, read, chunk, lows)
        finish = step.finish
        fits = finish and (finish.value in lows or finish.value.dtype == step.outputs[0].dtype)
        kernel = Declaration(body, wish, loop, rank, in_order, finish if fits else None)
    except Refused as reason:
        return None if bare_product(step) else reason
    needed = (loop and loop.live) or step.outputs[0] in lows or not bare_product(step)
    return kernel if needed or generated_time(body, kernel.choices[0]) < cublas_time(body) else None


def forms(step: Step, kernel: Lowered) -> dict[Node, Partials | None]:
    """How each of a step's outputs lies in memory."""
    partials = kernel.partials if isinstance(kernel, Declaration) else {}
    return {node: partials.get(node) for node in step.outputs}
