"""Candidate counterexamples that random inputs would miss: across thresholds, and from z3."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
import z3
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.proofs import signs
from coda_algebra.proofs.algebra.solver import bounded_solver
from coda_algebra.proofs.definedness import infer_signs, unproven
from coda_algebra.proofs.sampling import Sample, Sampler, into_domain, largest_tensor
from coda_algebra.proofs.scalars import Numbers, evaluate_scalars
from coda_algebra.proofs.specs import Domain, Signature

_THRESHOLDS = ("lt", "le", "eq", "ne", "maximum", "minimum")
_NEWTON_STEPS = 80
_MAX_UNROLLED = 32
_MAX_NODES = 200
_MAX_DEGREE = 8
_SOLVER_SECONDS = 0.4


def constants_in(nodes: Sequence[Node]) -> list[float]:
    """The finite numbers that the programs mention, also in expressions of sizes."""
    values = [node.attrs[0] for node in nodes if node.op == "const"]
    in_sizes = (q for v in values if isinstance(v, sympy.Expr) for q in v.atoms(sympy.Rational))
    values += sorted(Fraction(q.p, q.q) for q in in_sizes)
    numbers = (v for v in values if isinstance(v, Fraction) and abs(v) < 1e300)
    return [float(number) for number in dict.fromkeys(numbers)]


def thresholds(nodes: Sequence[Node]) -> list[Node]:
    """The values whose sign decides a comparison."""
    tests = [node for node in nodes if node.op in _THRESHOLDS]
    return [n.inputs[0] - n.inputs[1] for n in tests if n.inputs[0].dtype.is_floating_point]


def domain_edges(nodes: Sequence[Node], domains: Mapping[str, Domain]) -> list[Node]:
    """The values whose sign decides whether a division, root or log is defined."""
    return [node.inputs[0] for node in unproven(nodes, infer_signs(nodes, domains))]


def across(margins: Sequence[Node], sampler: Sampler, deadline: float) -> Iterator[Sample]:
    """For each margin, move the inputs by Newton's method until it is zero, and then past that."""
    for size, margin in itertools.product((1, 2), dict.fromkeys(margins)):
        start = sampler.sample(sampler.uniform_sizes(size), share=0)
        for overshoot in (1.0, 1.5):
            if time.monotonic() > deadline:
                return
            with contextlib.suppress(RuntimeError, IndexError):
                yield from _newton(margin, start, overshoot, sampler, deadline)


def _newton(
    margin: Node, sample: Sample, overshoot: float, sampler: Sampler, deadline: float
) -> Iterator[Sample]:
    names = [name for name, value in sample.values.items() if value.is_floating_point()]
    first_distance = 0.0
    for _ in range(_NEWTON_STEPS):
        leaves = {name: sample.values[name].clone().requires_grad_() for name in names}
        with torch.enable_grad():
            (gaps,) = ir.evaluate(
                [margin], sample.values | leaves, sample.sizes, dtype=torch.float64
            )
            if not gaps.requires_grad or not gaps.numel():
                return
            gap = gaps.flatten()[0]
            slopes = torch.autograd.grad(gap, [*leaves.values()], materialize_grads=True)
        distance, norm = gap.item(), sum(slope.square().sum().item() for slope in slopes)
        first_distance = first_distance or distance
        if not (0 < norm < math.inf and math.isfinite(distance)) or time.monotonic() > deadline:
            break
        along = dict(zip(names, slopes, strict=True))
        arrived = overshoot == 1 and abs(distance) < 1e-13 * abs(first_distance)
        if arrived or distance * first_distance <= 0:
            unit = math.copysign(norm**-0.5, -first_distance)
            for further in (0, 1, 10, 1e-3, 1e-6, 1e-9):
                yield _moved(sample, along, unit * further, sampler.signature)
            return
        sample = _moved(sample, along, -overshoot * distance / norm, sampler.signature)
    yield sample


def _moved(
    sample: Sample, along: Mapping[str, Tensor], step: float, signature: Signature
) -> Sample:
    for name, slope in along.items():
        value = into_domain(sample.values[name] + step * slope, signature.domain(name))
        sample = sample.with_value(name, value)
    return sample


class _Reals(Numbers):
    """z3's reals. A transcendental function is any function with the right range."""

    def __init__(self, solver: z3.Solver) -> None:
        self.solver = solver
        self.terms: list[Any] = []

    def kept(self, term: Any) -> int:
        """A term's identity, which lasts as long as the term is referred to."""
        self.terms.append(term)
        return int(term.get_id())

    def constant(self, value: Any) -> Any:
        if isinstance(value, sympy.Expr) and not value.is_Rational:
            value = Fraction(float(value))
        return z3.RealVal(str(Fraction(str(value))))

    def index(self, x: Any) -> int:
        return int(z3.simplify(x).as_fraction())

    def choose(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return z3.If(condition, then, otherwise)

    def power(self, x: Any, exponent: Fraction) -> Any:
        if exponent.denominator > 1:
            root = self.function(f"root{exponent.denominator}", x)
            self.solver.add(root >= 0, z3.Product(*[root] * exponent.denominator) == x)
            x = root
        result = z3.Product(self.constant(1), *[x] * abs(exponent.numerator))
        if exponent < 0:
            self.solver.add(x != 0)
        return 1 / result if exponent < 0 else result

    def function(self, name: str, x: Any) -> Any:
        if name == "trunc":
            return self.choose(x < 0, -z3.ToInt(-x), z3.ToInt(x)) + self.constant(0)
        # Equal arguments share one unknown.
        result = z3.Real(f"{name}({self.kept(z3.simplify(x))})")
        if name in ("exp", "sigmoid"):
            self.solver.add(result > 0)
        return result


def from_solver(
    lefts: Sequence[Node], rights: Sequence[Node], sampler: Sampler, deadline: float
) -> Iterator[Sample]:
    """Unroll both sides at tiny sizes, and ask z3 for inputs on which they differ."""
    if time.monotonic() > deadline:
        return

    nodes = ir.topological([*lefts, *rights])
    exponents = [node.attrs[0] for node in nodes if node.op == "pow"]
    if any(max(abs(e.numerator), e.denominator) > _MAX_DEGREE for e in exponents):
        return
    for size in (1, 2):
        sample = sampler.sample(sampler.uniform_sizes(size), share=0)
        if largest_tensor(nodes, sample.sizes) > _MAX_UNROLLED or len(nodes) > _MAX_NODES:
            return
        solver = bounded_solver(min(_SOLVER_SECONDS, deadline - time.monotonic()))
        reals, unknowns = _Reals(solver), {}
        for name, value in sample.values.items():
            if not value.is_floating_point():
                unknowns[name] = [reals.constant(int(i)) for i in value.flatten().tolist()]
                continue
            unknowns[name] = [z3.Real(f"{name}[{i}]") for i in range(value.numel())]
            sign = sampler.signature.domain(name).sign
            if sign <= signs.NONNEGATIVE:
                solver.add(*(x >= 0 if 0 in sign else x > 0 for x in unknowns[name]))
        try:
            values = evaluate_scalars([*lefts, *rights], unknowns, sample.sizes, reals, deadline)
        except (ValueError, AttributeError, RuntimeError, TimeoutError):
            return  # an infinite constant, or an index that depends on the reals
        sides = (itertools.chain(*part) for part in (values[: len(lefts)], values[len(lefts) :]))
        gaps = [a - b for a, b in zip(*sides, strict=True)]
        for least in (Fraction(1, 100), 0):
            apart = z3.Or(*(reals.choose(g < 0, -g, g) > reals.constant(least) for g in gaps))
            if time.monotonic() < deadline and solver.check(apart) == z3.sat:
                yield _from_model(solver.model(), unknowns, sample)


def _from_model(model: Any, unknowns: dict[str, list[Any]], sample: Sample) -> Sample:
    for name, value in sample.values.items():
        if value.is_floating_point():
            found = (model.eval(x, model_completion=True) for x in unknowns[name])
            numbers = [float(x.as_decimal(30).rstrip("?")) for x in found]
            sample = sample.with_value(name, value.new_tensor(numbers).reshape(value.shape))
    return sample
