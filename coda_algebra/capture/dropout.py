"""Split dropout into drawing a mask, which PyTorch does, and applying it, which fuses."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from coda_algebra import ir
from coda_algebra.capture.fragments import Fragment
from coda_algebra.capture.program import Program
from coda_algebra.capture.symbols import shape_of
from coda_algebra.capture.values import by_name, example, operands

_DRAW = Fragment(reason="random numbers are drawn by PyTorch, as they are in eager", random=True)


def dropout_mask(shape: list[int], dtype: torch.dtype, device: torch.device, p: float) -> Tensor:
    """Draw the mask that `dropout` would draw for a contiguous tensor of this type."""
    return torch.native_dropout(torch.empty(shape, dtype=dtype, device=device), p, True)[1]


def apply_dropout[Value: (Tensor, ir.Node)](x: Value, keep: Value, p: float) -> Value:
    return x * keep * (1 / (1 - p))


def split_dropout(program: Program) -> None:
    """Split each dropout that follows a GEMM. Any other is best left as one op."""
    after_gemm: set[fx.Node] = set()
    for node, fragment in list(program.fragments.items()):
        if node.target is F.dropout and fragment.random and after_gemm.intersection(operands(node)):
            _split(node, program)
            fragment = program.fragments[node]
        fuses = fragment.result is not None and fragment.has_only_weight_products
        if fuses and (fragment.products or after_gemm.intersection(operands(node))):
            after_gemm.add(node)


def _split(node: fx.Node, program: Program) -> None:
    given = by_name(("input", "p"), node.args, node.kwargs)
    source, p = given["input"], given.get("p", 0.5)
    x = example(source)
    in_place = bool(program.fragments[node].writes)
    if not isinstance(p, float) or p == 1 or in_place or not x.is_contiguous():
        return
    shape = shape_of(x)
    with program.graph.inserting_before(node), x.fake_mode:
        sizes = [program.symbols.argument(size) for size in shape]
        arguments = sizes, x.dtype, x.device, p
        # A node that is named after its function counts as a temporary, which plans only number.
        mask = program.graph.create_node("call_function", dropout_mask, arguments, name="keep_mask")
        program.add(mask, node, torch.empty_like(x, dtype=torch.bool), _DRAW)
    value, keep = ir.input("#0", shape, x.dtype), ir.input("#1", shape, torch.bool)
    node.target, node.args, node.kwargs = apply_dropout, (source, mask, p), {}
    program.fragments[node] = Fragment((value, keep), apply_dropout(value, keep, p))
