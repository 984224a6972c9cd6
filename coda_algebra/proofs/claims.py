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
from coda_algebra.ir.tracing.paths import assumptions
from coda_algebra.ir.tracing.results import structure
from coda_algebra.ir.tracing.source import failure_position
from coda_algebra.proofs import overflow, replay
from coda_algebra.proofs.algebra.workspace import GaveUp, share_of
from coda_algebra.proofs.derivation import distinct_names
from coda_algebra.proofs.equality import TIME_LIMIT, shape_mismatch
from coda_algebra.proofs.errors import ClaimError, at_users_line, explained
from coda_algebra.proofs.floats import measure_floats
from coda_algebra.proofs.programs import Function, Program
from coda_algebra.proofs.prover import prove
from coda_algebra.proofs.refuter import Refuter, first_found
from coda_algebra.proofs.sampling import MAX_ELEMENTS, Sampler, largest_tensor
from coda_algebra.proofs.size_cases import Case, for_all_sizes
from coda_algebra.proofs.specs import Signature, parse_inputs
from coda_algebra.proofs.verdict import Verdict

_FIRST_PROOF_SHARE = 0.25
_ONE_OUTPUT = {structure(0), structure([0])}
"""`torch.autograd.grad` returns a tuple even for one gradient."""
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
            self.require_running(signature)
            return self.with_different_shapes(problem, signature, graphs[1])
        if (found := self.with_different_structures(signature, graphs)) is not None:
            return found
        if (found := refuter.quickly()) is not None:
            return found
        if not refuter.ever_defined and refuter.is_small:
            self.require_running(signature)
        verdict = self.proved_or_searched(refuter, graphs)
        return self.cross_checked(verdict, refuter, graphs) if verdict else verdict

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

    def with_different_structures(
        self, signature: Signature, graphs: tuple[Graph, Graph]
    ) -> Verdict | None:
        """Any input shows that the two sides return their outputs in different containers."""
        before, after = (graph.conduct.structure for graph in graphs)
        if before == after or {before, after} == _ONE_OUTPUT:
            return None
        problem = at_users_line(f"the result is {before} before and {after} after")
        sampler = Sampler(signature)
        if largest_tensor(signature.nodes, sizes := sampler.distinct_sizes()) > MAX_ELEMENTS:
            return Verdict("unknown", problem)
        return Verdict("refuted", problem, counterexample=sampler.sample(sizes).values)

    def cross_checked(
        self, proof: Verdict, refuter: Refuter, graphs: tuple[Graph, Graph]
    ) -> Verdict:
        """A proof is about the traces, over the reals. Check what that leaves out."""
        if (objection := replay.objection(self.sides, graphs, refuter)) is not None:
            return objection
        if refuter.is_small and not refuter.ever_defined and proof.conditions:
            for sample in itertools.islice(refuter.sampler.extreme([]), 200):
                refuter.compare(sample)
            if not refuter.ever_defined:
                unmet = "; ".join(proof.conditions)
                return Verdict("unknown", f"no input was found that meets: {unmet}")
        try:
            no_overflow = overflow.conditions(graphs, refuter.signature.domains)
        except GaveUp as error:
            return Verdict("unknown", str(error))
        asked = assumptions(step for graph in graphs for step in graph.conduct.path)
        if {graph.conduct.structure for graph in graphs} == _ONE_OUTPUT:
            asked.append("a tuple of one output stands for that output")
        rounding = _rounding_conditions(refuter.nodes)
        return replace(proof, conditions=(*proof.conditions, *no_overflow, *rounding, *asked))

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


def _rounding_conditions(nodes: Sequence[Node]) -> list[str]:
    """What is assumed of the narrow floats that the user chose, whose values are not the reals."""
    conditions = set()
    for node in nodes:
        name = ir.dtype_name(node.dtype)
        if node.dtype.is_floating_point and node.dtype != torch.float64:
            from_float = node.op == "cast" and node.inputs[0].dtype.is_floating_point
            if from_float or node.dtype != torch.float32:
                conditions.add(f"rounding to {name} is ignored")
    return sorted(conditions)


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
