"""Guessing which intermediate values of two programs are equal, from their values on a sample."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.proofs.sampling import (
    Sampler,
    all_values,
    can_evaluate,
)
from coda_algebra.proofs.specs import Domain, Signature

_TOLERANCE = 1e-10
_MAX_TWINS = 2


def _sampled(roots: Sequence[Node], domains: Mapping[str, Domain]) -> dict[Node, Tensor]:
    """Every node's value on one random input, or nothing if the graph cannot be evaluated."""
    every = ir.topological(roots)
    if can_evaluate(every):
        sampler = Sampler(Signature.of(every, domains))
        with contextlib.suppress(RuntimeError, IndexError):
            return all_values(every, sampler.sample(sampler.distinct_sizes(), sampler.scaled(0.5)))
    return {}


def idle_choices(
    lefts: Sequence[Node], rights: Sequence[Node], domains: Mapping[str, Domain]
) -> dict[Node, int]:
    """Each `where` of one side that may always take the same operand, like a slack clamp."""
    own = set(ir.topological(lefts)).symmetric_difference(ir.topological(rights))
    choices = [n for n in own if n.op == "where" and n.inputs[0].op in ("lt", "le")]
    values = _sampled([*lefts, *rights], domains) if len(choices) > 1 else {}
    tests = {node: values[node.inputs[0]] for node in choices if values}
    return {n: 1 if test.all() else 2 for n, test in tests.items() if test.all() or not test.any()}


def _fingerprint(value: Tensor) -> float:
    """A number that tells tensors apart, and that rounding errors barely move."""
    weights = torch.arange(value.numel(), dtype=torch.float64).sin() + 2
    return float(value.flatten().double() @ weights)


class Twins:
    """For a node of the right side, the nodes of the left side that may equal it."""

    def __init__(
        self,
        lefts: Sequence[Node],
        rights: Sequence[Node],
        domains: Mapping[str, Domain],
        partial: Container[Node],
    ) -> None:
        self.left = dict.fromkeys(ir.topological(lefts))
        self.sorted: defaultdict[object, list[Node]] = defaultdict(list)
        values = _sampled([*lefts, *rights], domains)
        # A twin that may be undefined would bring its conditions to the other side.
        prints = ((n, _fingerprint(x)) for n, x in values.items() if n.inputs and n not in partial)
        self.prints = {node: p for node, p in prints if math.isfinite(p) and p}
        printed = [node for node in self.left if node in self.prints]
        for node in sorted(printed, key=self.prints.__getitem__):
            self.sorted[node.shape, node.dtype].append(node)

    def of(self, node: Node, current: Node) -> list[Node]:
        """`current` is `node` with the twins found so far in place."""
        if current in self.left:
            return []
        if node.op == "opaque":
            return [twin for twin in self.left if _same_call(twin, node)]
        if node not in self.prints:
            return []
        value, candidates = self.prints[node], self.sorted[node.shape, node.dtype]
        low, high = (
            bisect.bisect(candidates, value + side * abs(value), key=self.prints.__getitem__)
            for side in (-_TOLERANCE, _TOLERANCE)
        )
        return candidates[low:high][:_MAX_TWINS]


def _same_call(a: Node, b: Node) -> bool:
    first, second = ((x.op, x.attrs, x.shape, [y.shape for y in x.inputs]) for x in (a, b))
    return first == second
