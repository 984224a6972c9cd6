"""Concrete inputs that fit a signature, from the simplest to the most extreme, and their use."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Graph, Node
from coda_algebra.ir.sizes import symbols_in
from coda_algebra.proofs import signs
from coda_algebra.proofs.specs import IGNORE_INDEX, Domain, Signature

MAX_ELEMENTS = 100_000
"""The largest tensor that is ever made in the search for a counterexample."""

_MAX_CROPS = 8

Draw = Callable[[Sequence[int]], Tensor]


class Sample(NamedTuple):
    """Values for the size symbols, and for the inputs by name."""

    sizes: dict[Any, int]
    values: dict[str, Tensor]

    def with_value(self, name: str, value: Tensor) -> Sample:
        return Sample(self.sizes, self.values | {name: value})


def largest_tensor(nodes: Collection[Node], sizes: ir.Sizes) -> int:
    """The number of elements in the largest of the nodes."""
    shapes = {node.shape for node in nodes}
    return max((math.prod(ir.size_value(n, sizes) for n in s) for s in shapes), default=0)


def multiplications(nodes: Sequence[Node], sizes: ir.Sizes) -> int:
    """The work of all the matmuls."""
    shapes = ((*node.shape, node.inputs[0].shape[-1]) for node in nodes if node.op == "matmul")
    return sum(math.prod(ir.size_value(n, sizes) for n in shape) for shape in shapes)


def can_evaluate(nodes: Collection[Node]) -> bool:
    """Whether every node has a meaning, and is small when the symbolic sizes are."""
    if any(node.op == "opaque" for node in nodes):
        return False
    try:
        return (
            largest_tensor(nodes, Sampler(Signature.of(nodes, {})).distinct_sizes()) <= MAX_ELEMENTS
        )
    except ir.ShapeError:  # a size that no input has
        return False


def run_graph(graph: Graph, sample: Sample) -> Sequence[Tensor]:
    """A graph's outputs on a sample, in float64."""
    return ir.evaluate(graph.outputs, sample.values, sample.sizes, dtype=torch.float64)


def all_values(roots: Sequence[Node], sample: Sample) -> dict[Node, Tensor]:
    """Every node's value in float64."""
    order = tuple(ir.topological(roots))
    return dict(zip(order, run_graph(Graph((), order), sample), strict=True))


def into_domain(value: Tensor, domain: Domain) -> Tensor:
    """Reflect real values into their domain."""
    if domain.sign == signs.POSITIVE:
        return value.abs().masked_fill(value == 0, 1.0)
    return value.abs() if domain.sign == signs.NONNEGATIVE else value


class Sampler:
    """A seeded source of samples. It leaves PyTorch's global random state alone."""

    def __init__(self, signature: Signature, seed: int = 0) -> None:
        self.signature = signature
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        limits = [domain.limit for domain in signature.domains.values()]
        self.symbols = symbols_in([*(n for x in signature.nodes for n in x.shape), *limits])

    def uniform_sizes(self, size: int) -> dict[Any, int]:
        return dict.fromkeys(self.symbols, size)

    def distinct_sizes(self) -> dict[Any, int]:
        """Unequal sizes, as far as that keeps them small."""
        return {symbol: 2 + i % 4 for i, symbol in enumerate(self.symbols)}

    def random_sizes(self, largest: int) -> dict[Any, int]:
        return {symbol: self.random.randint(1, largest) for symbol in self.symbols}

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def above_one(self, shape: Sequence[int]) -> Tensor:
        return self.normal(shape).abs() + 1

    def either(self, first: Draw, second: Draw, odds: float) -> Draw:
        """Each tensor comes from `first` with these odds."""
        return lambda shape: (first if self.random.random() < odds else second)(shape)

    def choice(self, values: Sequence[float]) -> Draw:
        options = torch.tensor(values, dtype=torch.float64)
        return lambda shape: options[torch.randint(len(values), shape, generator=self.generator)]

    def scaled(self, scale: float, shift: float = 0.0) -> Draw:
        return lambda shape: self.normal(shape) * scale + shift

    def sample(
        self,
        sizes: dict[Any, int],
        draw: Draw | None = None,
        share: float = 0.3,
        last_label: bool = False,
    ) -> Sample:
        """Reals come from `draw`. About `share` of the labels are ignored, and of the flags set."""
        values = {}
        for node in self.signature.nodes:
            name, shape = node.attrs[0], [ir.size_value(size, sizes) for size in node.shape]
            domain = self.signature.domain(name)
            if node.dtype.is_floating_point:
                values[name] = into_domain((draw or self.normal)(shape), domain)
                continue
            flags = torch.rand(shape, generator=self.generator) < share
            limit = 2 if domain.limit is None else ir.size_value(domain.limit, sizes)
            lowest = limit - 1 if last_label else 0
            labels = torch.randint(lowest, limit, shape, generator=self.generator)
            labels = labels.masked_fill(flags & domain.ignorable, IGNORE_INDEX)
            values[name] = flags if node.dtype == torch.bool else labels.to(node.dtype)
        return Sample(sizes, values)

    def cropped(self, sample: Sample, symbol: Any) -> Iterator[Sample]:
        """The sample with one position only along the axes of this size, for each position."""
        nodes, limits = self.signature.nodes, [d.limit for d in self.signature.domains.values()]
        compound = [size for node in nodes for size in node.shape if size != symbol]
        if symbol in symbols_in([*compound, *limits]) or sample.sizes[symbol] == 1:
            return
        for position in range(min(sample.sizes[symbol], _MAX_CROPS)):
            values = {}
            for node in nodes:
                window = (
                    slice(position, position + 1) if n == symbol else slice(None)
                    for n in node.shape
                )
                values[node.attrs[0]] = sample.values[node.attrs[0]][tuple(window)].clone()
            yield Sample(sample.sizes | {symbol: 1}, values)

    def ordinary(self) -> Iterator[Sample]:
        """Random normal inputs: at unequal sizes, at size 1, and with each size 1 by itself."""
        yield self.sample(self.distinct_sizes())
        yield self.sample(self.uniform_sizes(1), share=0)
        yield self.sample(self.uniform_sizes(3), self.above_one, share=0.6)
        for symbol in self.symbols if len(self.symbols) > 1 else ():
            yield self.sample(self.uniform_sizes(2) | {symbol: 1})

    def simple(self) -> Iterator[Sample]:
        """Small whole numbers at the smallest sizes: easy to check by hand, and full of ties."""
        one, two = self.uniform_sizes(1), self.uniform_sizes(2)
        schedule = [one, *(one | {s: 2} for s in self.symbols), two, self.distinct_sizes()]
        for sizes in schedule:
            for values, share in (([1, 2], 0), ([-1, 0, 1, 2], 0.5), ([-2, -1], 1), ([0], 0.5)):
                yield self.sample(sizes, self.choice(values), share)

    def extreme(self, constants: Sequence[float]) -> Iterator[Sample]:
        """Without end: each input at its own scale, or among the program's own constants."""
        magnitudes = [1e-10, 1e-6, 1e-3, 0.1, 10, 40, 300, 1e3, 1e6]
        magnitudes += [abs(c) ** p for c in constants if c for p in (1, -1, 0.5, -0.5)]
        magnitudes = [m for m in magnitudes if 1e-150 < m < 1e150]
        near = [c * f for c in constants if abs(c) < 1e150 for f in (1, -1, 2, -2, 0.5, 1.001)]
        while True:
            scale = self.random.choice(magnitudes)
            wild = self.random.choice(
                [
                    self.scaled(scale),
                    self.scaled(3 * scale),
                    self.scaled(1, scale * self.random.choice([-2, 2])),
                    self.choice([0, 1, -1, scale, -scale]),
                    self.choice([0, 1, *self.random.sample(near, min(3, len(near)))]),
                ]
            )
            tame = self.random.choice([self.normal, self.choice([1]), self.choice([-1, 0, 1, 2])])
            odds = self.random.choice([0.4, 0.7, 1])
            yield self.sample(
                self.random_sizes(self.random.choice([1, 2, 3, 3, 7])),
                self.either(wild, tame, odds),
                self.random.choice([0, 0.3, 0.7, 1]),
            )
