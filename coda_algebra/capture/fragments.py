"""The meaning and the effects of one call in Dynamo's graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.shape_rules import with_size


def is_weight_product(node: Node) -> bool:
    """Whether a node multiplies every row by one matrix."""
    return node.op == "matmul" and all(size == 1 for size in node.inputs[1].shape[:-2])


@dataclass(frozen=True)
class Fragment:
    """What one call computes, as IR over its tensor operands, and what else it does."""

    inputs: tuple[Node, ...] = ()
    result: Node | tuple[Node, ...] | None = None
    reason: str = ""  # why there is no result
    writes: frozenset[int] = frozenset()  # the operands that it changes in place
    ordered: bool = False  # whether it may have effects that no other call can be moved across
    random: bool = False
    undecided: bool = False  # it lacks a result since it compares sizes that vary

    @property
    def has_effects(self) -> bool:
        return self.ordered or self.random or bool(self.writes)

    @property
    def results(self) -> tuple[Node, ...]:
        return (self.result,) if isinstance(self.result, Node) else self.result or ()

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for node in ir.topological(self.results) if node.op != "input"]

    @cached_property
    def products(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "matmul"]

    @property
    def has_only_weight_products(self) -> bool:
        return all(map(is_weight_product, self.products))

    @property
    def spread_picks(self) -> list[Node]:
        """The sources of its gathers that take more than one element from a line along the axis."""
        gathers = ((x, x.inputs[0], x.attrs[0]) for x in self.nodes if x.op == "gather")
        return [
            source for x, source, axis in gathers if x.shape != with_size(source.shape, axis, 1)
        ]

    @cached_property
    def only_moves(self) -> bool:
        """Whether it selects, repeats or reorders its first operand's elements, and no more."""
        moves = ("reshape", "permute", "slice", "expand", "detach")
        nodes = ir.topological(self.results)
        return bool(nodes) and all(x.op in moves or x in self.inputs[:1] for x in nodes)

    @property
    def only_reshapes(self) -> bool:
        return self.only_moves and all(node.op == "reshape" for node in self.nodes)

    def uses(self, op: str) -> bool:
        return any(node.op == op for node in self.nodes)

    def apply(self, arguments: Sequence[Node]) -> Any:
        """Return the result in terms of other nodes."""
        results = ir.substitute(self.results, dict(zip(self.inputs, arguments, strict=True)))
        return results[0] if isinstance(self.result, Node) else results


BOOKKEEPING = Fragment(reason="it computes no tensor")
