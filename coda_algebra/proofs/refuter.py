"""Refuting a claim by evaluation.

A counterexample counts only if the user's own functions differ on it in float64, and the traced
programs differ by about as much in high precision. So rounding error refutes nothing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Graph, Node
from coda_algebra.proofs import witnesses
from coda_algebra.proofs.infinities import has_infinity
from coda_algebra.proofs.parting import where_they_part
from coda_algebra.proofs.sampling import (
    MAX_ELEMENTS,
    Sample,
    Sampler,
    into_domain,
    largest_tensor,
    multiplications,
)
from coda_algebra.proofs.scalars import Precise, evaluate_scalars
from coda_algebra.proofs.specs import IGNORE_INDEX, Signature
from coda_algebra.proofs.verdict import Verdict

Run = Callable[[Sample], Sequence[Tensor]]

CLEAR_GAP = 1e-7
"""A difference, relative to 1 + |value|, that ends the search."""
_FAINT_GAP = 1e-12
_UNCONFIRMED_GAP = 1e-2
"""With no traced program to confirm it, a difference must be far above any rounding."""
_LARGE_GAP = 1e-5
_DIGITS = 120
_MAX_PRECISE = 30_000
_MAX_FULL_ELEMENTS = 2**24
_MAX_FULL_PRODUCTS = 2**30
_MAX_EDGES = 8
_EXTREME_SAMPLES = 400
_SIMPLIFIED_ELEMENTS = 40
_MAX_PRINTED = 64


class Difference(NamedTuple):
    """The element at which two sides differ most on a sample."""

    sample: Sample
    gap: float
    output: int = 0
    element: int = 0
    left: float = 0.0
    right: float = 0.0


@dataclass
class Refuter:
    """Searches for an input on which two programs differ."""

    signature: Signature
    runs: tuple[Run, Run]
    graphs: tuple[Graph, Graph] | None
    deadline: float

    def __post_init__(self) -> None:
        self.sampler = Sampler(self.signature)
        roots = [node for graph in self.graphs or () for node in graph.outputs]
        self.nodes = ir.topological([*self.signature.nodes, *roots])
        self.faint: Difference | None = None
        self.ever_defined = False
        """Whether some element was seen to be finite on both sides."""

    def fits(self, sizes: ir.Sizes) -> bool:
        """Whether these sizes are small enough to evaluate."""
        return largest_tensor(self.nodes, sizes) <= MAX_ELEMENTS

    @functools.cached_property
    def is_small(self) -> bool:
        """Whether the programs are small enough to search, when their symbolic sizes are."""
        return self.fits(self.sampler.distinct_sizes())

    def quickly(self) -> Verdict | None:
        """Try a few random inputs."""
        if not self.is_small:
            return None
        return self.among(itertools.islice(self.sampler.ordinary(), 3))

    def at_edges(self) -> Verdict | None:
        """Try zeros, ties, negative numbers and full masks, where conditions tend to fail."""
        if not self.is_small:
            return None
        if self.graphs is None:
            return self.among(self.sampler.ordinary())
        edges = witnesses.domain_edges(self.nodes, self.signature.domains)[:_MAX_EDGES]
        if has_infinity(self.nodes):  # past a threshold, a mask may hide a whole row
            edges += witnesses.thresholds(self.nodes)[:_MAX_EDGES]
        crossings = witnesses.across(edges, self.sampler, self.deadline)
        return self.among(
            itertools.chain(self.sampler.simple(), crossings, self._at_mentioned_sizes())
        )

    def at_full_size(self) -> Verdict | None:
        """Where fixed sizes are too large to search, try one random input."""
        if self.fits(self.sampler.uniform_sizes(2)):
            return None
        found = self._first(self.full_size_samples())
        return None if found is None else self._verdict(found)

    def full_size_samples(self) -> list[Sample]:
        """One random input, or none if even that would take too long to run."""
        sizes = self.sampler.uniform_sizes(2)
        too_large = largest_tensor(self.nodes, sizes) > _MAX_FULL_ELEMENTS
        if too_large or multiplications(self.nodes, sizes) > _MAX_FULL_PRODUCTS:
            return []
        return [self.sampler.sample(sizes)]

    def thoroughly(self) -> Verdict | None:
        """Try extreme scales, the programs' own constants and thresholds, and z3."""
        if self.graphs is None or not self.is_small:
            return None
        lefts, rights = (graph.outputs for graph in self.graphs)
        extreme = self.sampler.extreme(witnesses.constants_in(self.nodes))
        found = self.among(
            itertools.chain(
                itertools.islice(extreme, _EXTREME_SAMPLES // 8),
                witnesses.across(witnesses.thresholds(self.nodes), self.sampler, self.deadline),
                itertools.islice(extreme, _EXTREME_SAMPLES),
                witnesses.from_solver(lefts, rights, self.sampler, self.deadline),
            )
        )
        return self._verdict(self.faint) if found is None and self.faint else found

    def _at_mentioned_sizes(self) -> Iterator[Sample]:
        """A constant may be compared with a position or a count, so make each size pass it."""
        constants = witnesses.constants_in(self.nodes)
        ignorable = any(domain.ignorable for domain in self.signature.domains.values())
        if ignorable:  # as an index, an ignored label counts from the end of a long enough axis
            constants.append(IGNORE_INDEX)
        numbers = (abs(c) ** power for c in constants if abs(c) > 1e-9 for power in (1, -1))
        sizes = {round(n) + extra for n in numbers if 2 < n < MAX_ELEMENTS for extra in (1, 2)}
        for size, symbol in itertools.product(sorted({9, *sizes}), self.sampler.symbols):
            if self.fits(chosen := self.sampler.uniform_sizes(1) | {symbol: size}):
                yield self.sampler.sample(chosen, share=0, last_label=True)
                if ignorable:
                    yield self.sampler.sample(chosen, share=1)

    def among(self, samples: Iterable[Sample]) -> Verdict | None:
        found = self._first(samples)
        return None if found is None else self._verdict(self._simplified(found))

    def _first(self, samples: Iterable[Sample]) -> Difference | None:
        for sample in samples:
            if time.monotonic() > self.deadline:
                break
            found = self.compare(sample)
            best = self.faint.gap if self.faint else 0
            if found and found.gap > min(10 * best, CLEAR_GAP) and self._is_real(found):
                if found.gap > CLEAR_GAP:
                    return found
                self.faint = found
        return None

    def compare(self, sample: Sample) -> Difference | None:
        """The worst difference. None if there is none, or only one side is defined somewhere."""
        try:
            sides = [run(sample) for run in self.runs]
        except Exception:  # the sample lies outside what the functions accept
            return None
        worst = None
        for output, pair in enumerate(zip(*sides, strict=True)):
            if pair[0].shape != pair[1].shape:
                return None
            a, b = (x.detach().flatten().double() for x in pair)
            finite = a.isfinite() & b.isfinite()
            self.ever_defined |= bool(finite.any()) or not a.numel()
            if not (finite | (a == b) | (a.isnan() & b.isnan())).all():
                return None
            apart = finite & ((a - b).abs() > _FAINT_GAP * torch.maximum(a.abs(), b.abs()))
            if apart.any():
                gap, i = torch.where(apart, (a - b).abs() / (1 + a.abs()), 0).max(0)
                if worst is None or gap > worst.gap:
                    worst = Difference(sample, gap.item(), output, int(i), a[i].item(), b[i].item())
        return worst

    def _gap(self, sample: Sample) -> float:
        found = self.compare(sample)
        return 0.0 if found is None else found.gap

    def _is_real(self, found: Difference) -> bool:
        if self.graphs is None:
            again = self.compare(found.sample)
            return found.gap > _UNCONFIRMED_GAP and again is not None and again[1:] == found[1:]
        roots = [graph.outputs[found.output] for graph in self.graphs]
        seen = found.left - found.right
        sizes = found.sample.sizes
        if multiplications(self.nodes, sizes) + largest_tensor(self.nodes, sizes) > _MAX_PRECISE:
            return found.gap > _LARGE_GAP and self._is_steady(roots, found)
        # A tiny difference may be what is left when large terms cancel, so it needs more digits.
        digits = _DIGITS * (1 + max(0, int(-math.log10(abs(seen)) / (_DIGITS / 2))))
        for numbers in (Precise(40, jitter=1e-14), Precise(digits)):
            values = found.sample.values.items()
            inputs = {name: [*map(numbers.number, x.flatten().tolist())] for name, x in values}
            try:
                left, right = evaluate_scalars(
                    roots, inputs, found.sample.sizes, numbers, self.deadline
                )
            except (ArithmeticError, RuntimeError, ValueError, TimeoutError):
                return False
            if not abs(left[found.element] - right[found.element] - seen) < abs(seen) / 4:
                return False
        return True

    def _is_steady(self, roots: Sequence[Node], found: Difference) -> bool:
        """Too large for high precision: rounding error would not survive a nudge of the inputs."""
        for nudge in (1e-9, -3e-9):
            values = {
                name: x * (1 + nudge) if x.is_floating_point() else x
                for name, x in found.sample.values.items()
            }
            both = ir.evaluate(roots, values, found.sample.sizes, dtype=torch.float64)
            left, right = (float(x.flatten()[found.element]) for x in both)
            if not math.isclose(left - right, found.left - found.right, rel_tol=1e-2):
                return False
        return True

    def _simplified(self, found: Difference) -> Difference:
        """Look for smaller sizes and rounder numbers on which the difference stays clear."""
        if self.graphs is None:
            return found

        def size(sample: Sample) -> int:
            return sum(value.numel() for value in sample.values.values())

        smaller = (s for s in self.sampler.simple() if size(s) <= size(found.sample))
        least = min(found.gap / 10, 1e-3)
        best = self._first(s for s in smaller if self._gap(s) > least) or found
        for symbol in self.sampler.symbols:
            crops = self.sampler.cropped(best.sample, symbol)
            best = self._first(s for s in crops if self._gap(s) > least) or best
        trial = best
        for name, value in best.sample.values.items():
            domain = self.signature.domain(name)
            for change in _roundings(value) if value.is_floating_point() else ():
                if time.monotonic() > self.deadline:
                    break
                current = trial.sample.values[name]
                if not torch.equal(new := into_domain(change(current), domain), current):
                    other = self.compare(trial.sample.with_value(name, new))
                    trial = other if other and other.gap > max(least, CLEAR_GAP) else trial
        return trial if trial is not best and self._is_real(trial) else best

    def _verdict(self, found: Difference) -> Verdict:
        sample = found.sample
        shape = self.runs[0](sample)[found.output].shape
        index = [int(i) for i in torch.unravel_index(torch.tensor(found.element), shape or (1,))]
        place = f"output {found.output}" + (f" at {index}" if shape else "")
        digits = max(6, 3 - int(math.log10(abs(found.left - found.right) / (abs(found.left) or 1))))
        lines = [
            f"{place} is {found.left:.{digits}g} before and {found.right:.{digits}g} after, for"
        ]
        given = {name: x for name, x in sample.values.items() if name in self.signature.domains}
        lines += [f"  {name} = {_as_source(value)}" for name, value in given.items()]
        if self.graphs is not None and self.fits(sample.sizes):
            usual = self.sampler.sample(self.sampler.distinct_sizes())
            with contextlib.suppress(RuntimeError, IndexError):
                lines.append(where_they_part(*self.graphs, found.output, sample, usual))
        return Verdict("refuted", "\n".join(lines), counterexample=given)


def first_found(*searches: Callable[[], Verdict | None]) -> Verdict | None:
    """Run the searches in turn until one refutes the claim."""
    for search in searches:
        if (found := search()) is not None:
            return found
    return None


def _to_digits(x: Tensor, digits: int) -> Tensor:
    rounded = [float(f"{number:.{digits}g}") for number in x.flatten().tolist()]
    return x.new_tensor(rounded).reshape(x.shape)


def _with_element(x: Tensor, position: int, number: float) -> Tensor:
    return x.flatten().index_fill(0, torch.tensor(position), number).reshape(x.shape)


def _roundings(value: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """Ways to make a tensor easier to read, the boldest last. Small whole numbers need none."""
    if torch.equal(value, value.round()) and value.abs().sum() <= 2 * value.numel():
        return
    for digits in (4, 2, 1):
        yield functools.partial(_to_digits, digits=digits)
    for i, number in itertools.product(range(min(value.numel(), _SIMPLIFIED_ELEMENTS)), (1, 0)):
        yield functools.partial(_with_element, position=i, number=number)


def _as_source(value: Tensor) -> str:
    if value.numel() > _MAX_PRINTED:
        return f"<a tensor of shape {list(value.shape)}: see verdict.counterexample>"
    dtype = ", dtype=torch.float64" if value.is_floating_point() else ""
    return f"torch.tensor({value.tolist()}{dtype})"
