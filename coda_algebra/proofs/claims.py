"""Deciding a user's claim: trace both sides, refute by evaluation, prove by normal form."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from coda_algebra import ir
from coda_algebra.ir import Graph, Node, ShapeError
from coda_algebra.ir.sizes import UndecidedSize, symbols_in
from coda_algebra.ir.tracing.source import failure_position
from coda_algebra.proofs.algebra.workspace import share_of
from coda_algebra.proofs.derivation import distinct_names
from coda_algebra.proofs.equality import TIME_LIMIT, shape_mismatch
from coda_algebra.proofs.errors import ClaimError, at_users_line, explained
from coda_algebra.proofs.floats import measure_floats
from coda_algebra.proofs.programs import Function, Program
from coda_algebra.proofs.prover import prove
from coda_algebra.proofs.refuter import Refuter, first_found
from coda_algebra.proofs.sampling import MAX_ELEMENTS, Sample, Sampler, largest_tensor
from coda_algebra.proofs.size_cases import Case, for_all_sizes
from coda_algebra.proofs.specs import Signature, parse_inputs
from coda_algebra.proofs.verdict import Verdict

_FIRST_PROOF_SHARE = 0.25
_RESERVE = 0.9
"""The part of the time limit that is planned for. The rest absorbs the last step's overrun."""


def verify(
    before: Callable[..., Any],
    after: Callable[..., Any],
    inputs: Mapping[str, str],
    *,
    floats: bool | Mapping[str, int] = False,
    time_limit: float = TIME_LIMIT,
) -> Verdict:
    """Decide whether two PyTorch functions are equal over the reals, for all sizes >= 1.

    `inputs` maps each argument's name to a spec: its sizes, as in "M 2*H", and optionally
    "; positive", "; nonnegative", "; bool", "; index N" or "; index N or -100".

    The verdict is "proved", with the conditions under which both sides are defined; "refuted",
    with inputs on which the functions differ; or, within `time_limit` seconds, "unknown". With
    `floats`, it also measures both sides in bf16 and fp16, at the sizes given if it is a mapping.
    Raises ClaimError for a bad spec or a function that does not run on inputs that fit it.
    """
    signature = parse_inputs(inputs)
    sides = Function(before, signature.names), Function(after, signature.names)
    verdict = decide(signature, *sides, time_limit)
    if floats:
        sizes = floats if isinstance(floats, Mapping) else {}
        return replace(verdict, floats=measure_floats(signature, *sides, sizes))
    return verdict


def assert_equivalent(
    before: Callable[..., Any], after: Callable[..., Any], inputs: Mapping[str, str], **options: Any
) -> Verdict:
    """Raise AssertionError, with the printed verdict, unless `verify` proves the two equal."""
    __tracebackhide__ = True
    verdict = verify(before, after, inputs, **options)
    if not verdict:
        raise AssertionError(str(verdict))
    return verdict


def decide(signature: Signature, before: Program, after: Program, time_limit: float) -> Verdict:
    """Decide whether two programs are equal on all inputs that fit the signature."""
    if not time_limit > 0:
        raise ClaimError(at_users_line(f"time_limit must be positive, got {time_limit!r}"))
    claim = _Claim(signature, (before, after), time.monotonic() + _RESERVE * time_limit)
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")  # such as that a variance of one element is undefined
        try:
            verdict = for_all_sizes(claim.in_case)
        except ShapeError as error:
            raise ClaimError(explained(error)) from None
        return claim.at_fixed_sizes(verdict) if verdict.status == "unknown" else verdict


@dataclass
class _Claim:
    signature: Signature
    sides: tuple[Program, Program]
    deadline: float
    obstacle: Exception | None = None
    """What first kept the two sides from being traced at all sizes at once."""

    def refuter(self, signature: Signature, graphs: tuple[Graph, Graph] | None) -> Refuter:
        nodes = ir.topological(node for graph in graphs or () for node in graph.outputs)
        hidden = [node for node in nodes if node.op == "input" and node not in signature.nodes]
        every = signature._replace(nodes=(*signature.nodes, *hidden))
        return Refuter(every, (self.sides[0].run, self.sides[1].run), graphs, self.deadline)

    def in_case(self, case: Case) -> Verdict:
        if time.monotonic() > self.deadline:
            return Verdict("unknown", "the time limit was reached")
        signature = self.signature.resized(case)
        try:
            graphs = self.sides[0].trace(signature), self.sides[1].trace(signature)
        except Exception as error:
            self.obstacle = self.obstacle or error
            if isinstance(error, UndecidedSize):
                raise
            if isinstance(error, ShapeError):
                raise ShapeError(explained(error)) from error
            self.require_running(signature)
            return Verdict("unknown", explained(error))
        lefts, rights = (graph.outputs for graph in graphs)
        refuter = self.refuter(signature, graphs)
        if problem := shape_mismatch(lefts, rights):
            return self.with_different_shapes(problem, signature, graphs[1])
        if (found := refuter.quickly()) is not None:
            return found
        if not refuter.ever_defined and refuter.is_small:
            self.require_running(signature)
        verdict = self.proved_or_searched(refuter, graphs)
        if not verdict:
            return verdict
        conditions = (*verdict.conditions, *_dtype_conditions(refuter.nodes))
        checked = self.cross_checked(verdict, refuter, graphs)
        return replace(checked, conditions=conditions) if checked else checked

    def proved_or_searched(self, refuter: Refuter, graphs: tuple[Graph, Graph]) -> Verdict:
        """A short attempt at a proof, then the search, and a long attempt if time was lacking."""
        lefts, rights = (graph.outputs for graph in graphs)
        domains, names = refuter.signature.domains, distinct_names(graphs)
        halfway = share_of(self.deadline, _FIRST_PROOF_SHARE / 2)
        verdict = prove(lefts, rights, domains, share_of(self.deadline, _FIRST_PROOF_SHARE), names)
        hurried = time.monotonic() > halfway
        if (not verdict or verdict.conditions) and (found := refuter.at_edges()) is not None:
            return found
        if verdict:
            return verdict
        if hurried:
            refuter.deadline = share_of(self.deadline, 0.5)
        if (found := first_found(refuter.at_full_size, refuter.thoroughly)) is not None:
            return found
        return prove(lefts, rights, domains, self.deadline, names) if hurried else verdict

    def require_running(self, signature: Signature) -> None:
        """A function that fails on every ordinary input is at fault, whatever its trace says."""
        sampler = Sampler(signature)
        if largest_tensor(signature.nodes, sampler.uniform_sizes(3)) > MAX_ELEMENTS:
            return
        for side in self.sides:
            failures = []
            for sample in sampler.ordinary():
                try:
                    side.run(sample)
                    break
                except Exception as error:
                    failures.append(error)
            else:
                first = failures[0]
                raise ShapeError(at_users_line(str(first), failure_position(first))) from first

    def with_different_shapes(self, problem: str, signature: Signature, after: Graph) -> Verdict:
        where = next((after.origins[x] for x in after.outputs if x in after.origins), None)
        sampler, problem = Sampler(signature), at_users_line(problem, where)
        for sizes in (sampler.distinct_sizes(), sampler.random_sizes(7), sampler.random_sizes(7)):
            if largest_tensor(signature.nodes, sizes) <= MAX_ELEMENTS:
                sample = sampler.sample(sizes, sampler.choice([1]))
                shapes = [[x.shape for x in side.run(sample)] for side in self.sides]
                if shapes[0] != shapes[1]:
                    return Verdict("refuted", problem, counterexample=sample.values)
        return Verdict("unknown", problem)

    def cross_checked(
        self, proof: Verdict, refuter: Refuter, graphs: tuple[Graph, Graph]
    ) -> Verdict:
        """A proof is about the traces. Check that they do what the functions do, at size 1 too."""
        is_small = refuter.is_small
        if not is_small and not any(graph.depends_on_strides for graph in graphs):
            return proof
        samples = list(refuter.sampler.ordinary()) if is_small else refuter.full_size_samples()
        if not samples:
            reason = "the result may depend on strides, and these sizes are too large to run"
            return Verdict("unknown", at_users_line(f"{reason}; use symbols for them"))
        for sample in samples:
            for side, graph in zip(self.sides, graphs, strict=True):
                if not _faithful(side, graph, sample):
                    reason = f"the trace does not match the function at the sizes {sample.sizes}"
                    found = refuter.among([sample]) if is_small else None
                    return Verdict("unknown", at_users_line(reason)) if found is None else found
        if is_small and not refuter.ever_defined and proof.conditions:
            for sample in itertools.islice(refuter.sampler.extreme([]), 200):
                refuter.compare(sample)
            if not refuter.ever_defined:
                conditions = "; ".join(proof.conditions)
                return Verdict("unknown", f"no input was found that meets: {conditions}")
        return proof

    def at_fixed_sizes(self, doubt: Verdict) -> Verdict:
        """A function that cannot be traced for all sizes can still be refuted at some."""
        sampler = Sampler(self.signature)
        for sizes in _telling_sizes(sampler, self.obstacle) if self.obstacle else ():
            if time.monotonic() > self.deadline:
                break
            signature = self.signature.resized(sizes)
            try:
                graphs = self.sides[0].trace(signature), self.sides[1].trace(signature)
            except Exception:
                graphs = None
            if graphs and shape_mismatch(graphs[0].outputs, graphs[1].outputs):
                continue
            refuter = self.refuter(signature, graphs)
            if (found := first_found(refuter.quickly, refuter.at_edges)) is not None:
                return replace(found, notes=(doubt.reason,))
        return doubt


def _dtype_conditions(nodes: Sequence[Node]) -> list[str]:
    """What is assumed of the narrow dtypes that the user chose, whose values are not the reals."""
    conditions = set()
    for node in nodes:
        name = ir.dtype_name(node.dtype)
        if node.dtype == torch.int32:
            conditions.add(f"{name} does not overflow")
        elif node.dtype.is_floating_point and node.dtype != torch.float64:
            from_float = node.op == "cast" and node.inputs[0].dtype.is_floating_point
            if from_float or node.dtype != torch.float32:
                conditions.add(f"rounding to {name} is ignored")
    return sorted(conditions)


def _faithful(side: Program, graph: Graph, sample: Sample) -> bool:
    """Whether the trace gives what the function does, up to the rounding of its dtypes."""
    dtypes = {node.dtype for node in ir.topological(graph.outputs) if node.dtype.is_floating_point}
    tolerance = 30 * max((torch.finfo(dtype).eps for dtype in dtypes), default=1e-16) ** 0.5
    try:
        real = side.run(sample)
    except Exception:  # the function is not defined here, as at an index out of range
        return True
    try:
        traced = ir.evaluate(graph.outputs, sample.values, sample.sizes)
    except (RuntimeError, IndexError):
        return False
    if [x.shape for x in real] != [x.shape for x in traced]:
        return False
    for a, b in zip(real, traced, strict=True):
        a, b = a.double(), b.double()
        scale = 1 + a.nan_to_num(0, 0, 0).abs().max() if a.numel() else 1
        if ((a - b).abs() > tolerance * scale)[a.isfinite() & b.isfinite()].any():
            return False
    return True


def _telling_sizes(sampler: Sampler, obstacle: Exception) -> Iterator[dict[Any, int]]:
    """Small sizes, and those on both sides of the boundary that tracing stopped at."""
    yield from (sampler.distinct_sizes(), sampler.uniform_sizes(1), sampler.uniform_sizes(2))
    boundary = sympy.sympify(getattr(obstacle, "boundary", getattr(obstacle, "size", 0)))
    for base, symbol in itertools.product((2, 1), symbols_in([boundary])):
        rest = sampler.uniform_sizes(base)
        line = boundary.xreplace({s: n for s, n in rest.items() if s != symbol})
        for root in sympy.solve(line.xreplace({symbol: sympy.Symbol("n")})):
            if root.is_real and root >= 0:
                yield from (rest | {symbol: max(1, int(root) + step)} for step in (1, 0, -1, 2))
    yield from (sampler.random_sizes(largest) for largest in (4, 7, 7, 12, 20, 40))
