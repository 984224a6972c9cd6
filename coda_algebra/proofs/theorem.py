"""The theorem that a local or partial epilogue has a local or partial backward.

It is checked at symbolic sizes: once for each primitive, in every role that its operands can have
in an epilogue, and for each composition of two. Longer epilogues follow by induction, since the
chain rule only feeds one primitive's gradient into the next and adds the results.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import torch

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.shape_rules import with_size
from coda_algebra.proofs.locality import classify, classify_backward

Stage = Callable[[Node], Node]

_BINARY = ("add", "mul", "maximum", "minimum", "lt", "le", "eq", "ne")
_LOGICAL = {"and": ir.logical_and, "or": ir.logical_or, "not": lambda a, _: ir.logical_not(a)}
_HEAD = 4


def inherits_locality(
    accumulator: Node, outputs: Sequence[Node], wrt: Sequence[Node] | None = None
) -> bool:
    """Whether the theorem holds for one epilogue, whose backward is derived and classified."""
    if classify(accumulator, outputs).kind == "nonlocal":
        return True
    return classify_backward(accumulator, outputs, wrt).kind != "nonlocal"


def _heads(x: Node) -> Node:
    return ir.reshape(x, (x.shape[0], -1, _HEAD))


def _within_heads(stage: Stage) -> Stage:
    return lambda x: ir.reshape(ir.expand(stage(_heads(x)), _heads(x).shape), x.shape)


def _second_operands(x: Node) -> dict[str, Node]:
    rows, columns = x.shape
    shapes = {"tile": x.shape, "row": (rows, 1), "column": (1, columns), "scalar": ()}
    return {role: ir.input(role, shape) for role, shape in shapes.items()} | {"itself": ir.exp(x)}


def _binary(op: str, role: str, x: Node) -> Node:
    y: Node = getattr(ir, op)(x, _second_operands(x)[role])
    return ir.where(y, x, 0) if y.dtype == torch.bool else y


def _logical(op: str, x: Node) -> Node:
    return ir.where(_LOGICAL[op](ir.lt(x, 1), ir.lt(0, x)), x, 0)


def _local_stages(accumulator: Node) -> Iterator[tuple[str, Stage]]:
    """Uses of each primitive that map a tile to a tile of the same shape."""
    for op, primitive in ir.PRIMITIVES.items():
        if op in _BINARY:
            for role in _second_operands(accumulator):
                yield f"{op} with {role}", functools.partial(_binary, op, role)
        elif op in _LOGICAL:
            yield op, functools.partial(_logical, op)
        elif primitive.kind == "elementwise" and op not in ("pow", "where", "cast"):
            yield op, getattr(ir.build, op)
        elif primitive.kind == "reduction":
            yield f"{op} in a head", _within_heads(functools.partial(getattr(ir, op), axes=2))
    label = ir.input("label", (accumulator.shape[0], 1, 1), torch.int64)
    yield "pow", lambda x: x ** Fraction(-1, 2)
    yield "where", lambda x: ir.where(ir.lt(x, 0), _second_operands(x)["column"], x)
    yield "cast", lambda x: ir.cast(ir.cast(x, torch.float16), x.dtype)
    yield "reshape", lambda x: ir.reshape(ir.exp(_heads(x)), x.shape)
    yield "permute", lambda x: ir.transpose(ir.exp(ir.transpose(x)))
    yield "expand", lambda x: x * ir.expand(_second_operands(x)["column"], x.shape)
    yield (
        "slice in pairs",
        lambda x: ir.interleave([ir.slice(x, 1, i, x.shape[1], 2) for i in (1, 0)], 1),
    )
    yield (
        "cat in a head",
        _within_heads(lambda x: ir.cat([ir.slice(x, 2, 1, _HEAD), ir.slice(x, 2, 0, 1)], 2)),
    )
    yield "gather in a head", _within_heads(lambda x: ir.gather(x, label, 2))
    yield "matmul in a head", _within_heads(lambda x: x @ ir.input("mixer", (1, _HEAD, _HEAD)))


def _partial_stages(accumulator: Node) -> Iterator[tuple[str, Stage]]:
    """Uses of each primitive that reduce across tiles."""
    for op, axes in itertools.product(("sum", "max"), ([0], [1], [0, 1])):
        yield f"{op} over {axes}", functools.partial(getattr(ir, op), axes=axes)
    label = ir.input("labels", with_size(accumulator.shape, 1, 1), torch.int64)
    yield "gather by label", lambda x: ir.gather(x, label, 1)
    yield "matmul with a vector", lambda x: x @ ir.input("vector", (x.shape[1], 1))


def theorem_cases(composed: bool = False) -> Iterator[tuple[str, Node, Node]]:
    """Yield `(name, accumulator, output)` for each primitive, or for each composition of two."""
    accumulator = ir.input("acc", ("M", _HEAD * ir.symbol("H")))
    local, partial = dict(_local_stages(accumulator)), dict(_partial_stages(accumulator))
    if not composed:
        yield from ((name, accumulator, f(accumulator)) for name, f in (local | partial).items())
        return
    # Elementwise primitives share one footprint, so one of each kind stands for the rest.
    kinds = ("mul with", "exp", "expand", "permute")
    kept = {name: f for name, f in local.items() if " in " in name or name.startswith(kinds)}
    for (first, f), (second, g) in itertools.product(kept.items(), (kept | partial).items()):
        yield f"{first}, then {second}", accumulator, g(f(accumulator))
    for name, f in partial.items():
        yield f"{name}, then exp", accumulator, ir.exp(f(accumulator))


def check_theorem() -> list[str]:
    """Return the cases that are not local or partial in both directions: none, if it holds."""
    cases = itertools.chain(theorem_cases(), theorem_cases(composed=True))
    return [
        name
        for name, accumulator, output in cases
        if any(f(accumulator, [output]).kind == "nonlocal" for f in (classify, classify_backward))
    ]
