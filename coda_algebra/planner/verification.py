"""Prove that a schedule computes its region, and the region's gradients.

The proof replays the schedule's history. It starts from the traced graph, has the prover decide
each recorded rewrite on its own, differentiates, and must arrive at the very nodes that the steps
compute. Each rewrite is cut out of its surroundings, so the time is linear in the depth.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from coda_algebra import ir, proofs
from coda_algebra.ir import Node
from coda_algebra.ir.steps import Step, summed_by_sequence
from coda_algebra.planner import dataflow
from coda_algebra.planner.derivation import Derivation, Notes, Stage
from coda_algebra.planner.differentiation import Request, differentiate, varying
from coda_algebra.planner.locality import inherits_locality, why_nonlocal
from coda_algebra.planner.schedule import Schedule
from coda_algebra.proofs import Verdict
from coda_algebra.rules import Rewrite, reductions
from coda_algebra.rules.instances import prove_instance
from coda_algebra.rules.reals import without_casts

_SEARCH_SECONDS = 3.0
_NOTES = (
    "casts between float dtypes are identities",
    "gradients are those of equal functions: at a kink of one, they may pick another subgradient",
    "ops left to PyTorch between regions are the traced ones",
)


class _Unproved(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def verify_schedules(schedules: Sequence[Schedule]) -> Verdict:
    """The worst of the schedules' verdicts."""
    verdicts = [_verify(schedule) for schedule in schedules]
    for status in ("refuted", "unknown"):
        for number, verdict in enumerate(verdicts, 1):
            if verdict.status == status:
                return replace(verdict, reason=f"region {number}: {verdict.reason}")
    lines = [
        proofs.Step(f"region {number}: {line}")
        for number, verdict in enumerate(verdicts, 1)
        for line in verdict.derivation
    ]
    return Verdict(
        "proved",
        "the steps compute the traced program and its gradients, over the reals, for any tokens",
        tuple(dict.fromkeys(x for verdict in verdicts for x in verdict.conditions)),
        derivation=tuple(lines),
        notes=_NOTES,
    )


@functools.lru_cache(maxsize=256)
def _verify(schedule: Schedule) -> Verdict:
    if fault := next(dataflow.faults(schedule), None) or _wrong_signature(schedule):
        return Verdict("refuted", fault)
    replay = _Replay(schedule)
    try:
        expected = replay.results()
        actual = schedule.results + schedule.gradients
        real = without_casts(actual)
        _same(expected, [real[node] for node in actual], len(schedule.results))
        epilogues = sum(map(_check_kernel, schedule.steps))
    except _Unproved as failure:
        return failure.verdict
    uses = ", ".join(f"{name} ({count})" for name, count in replay.uses.most_common())
    lines = [
        f"{replay.uses.total()} rewrites, each proved where it is used: {uses or 'none'}",
        f"{len(schedule.steps)} steps read only what is stored,"
        f" and {epilogues} epilogues are tile-local",
    ]
    conditions = ["the traced program is defined", *replay.conditions]
    if schedule.checks:
        conditions.append("labels and indices are in range, which each call checks")
    return Verdict("proved", "", tuple(conditions), derivation=tuple(map(proofs.Step, lines)))


def _wrong_signature(schedule: Schedule) -> str | None:
    graph, cotangents, gradients = schedule.region.graph, schedule.cotangents, schedule.gradients
    if len(cotangents) != len(schedule.seeded) or len(gradients) != len(schedule.receivers):
        return "the backward does not take one cotangent, or give one gradient, for each value"
    if any(x.op != "input" for x in cotangents) or _clash([*graph.inputs, *cotangents]):
        return "a cotangent is not an input of its own"
    pairs = [
        *zip(graph.outputs, schedule.results, strict=False),
        *zip((graph.outputs[i] for i in schedule.seeded), cotangents, strict=True),
        *zip((graph.inputs[i] for i in schedule.receivers), gradients, strict=True),
    ]
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        return "a result has another shape or dtype than the traced one"
    return None


def _clash(inputs: Sequence[Node]) -> bool:
    return len({node.attrs for node in inputs}) < len(inputs)


class _Replay:
    """Derives again what the steps should compute."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.uses: Counter[str] = Counter()
        self.conditions: dict[str, None] = {}

    def results(self) -> Sequence[Node]:
        """The region's outputs and then its gradients, over the reals."""
        schedule, graph = self.schedule, self.schedule.region.graph
        cotangents = schedule.cotangents
        real = without_casts([*graph.inputs, *graph.outputs, *cotangents])
        program = Derivation(tuple(real[node] for node in graph.outputs), Notes())
        history = schedule.history
        program = self.through(program, history.forward if history else (), gradients=True)

        wanted = schedule.region.trained
        wrt = tuple(real[graph.inputs[i]] for i in wanted)
        seeds = dict(zip(schedule.seeded, map(real.get, cotangents), strict=True))
        request = Request(tuple(map(seeds.get, range(len(graph.outputs)))), wrt)
        if history and (pivot := history.request.pivot) is not None:
            request = replace(request, pivot=pivot, frontier=history.request.frontier)
        self.check_request(program, request)
        joint, early, reached = differentiate(program, request)
        if tuple(wanted[i] for i in reached) != schedule.receivers:
            raise _Unproved(Verdict("refuted", "an input that has a gradient does not get it"))
        outputs = self.through(joint, history.joint if history else (), gradients=False).outputs
        return outputs[: len(graph.outputs)] + outputs[len(graph.outputs) + early :]

    def check_request(self, program: Derivation, request: Request) -> None:
        active = varying(program.nodes, request.wrt)
        for i in self.schedule.region.differentiable:
            if request.cotangents[i] is None and program.outputs[i] in active:
                raise _Unproved(Verdict("refuted", "an output's cotangent is left out"))
        if request.pivot is not None:
            cone = ir.topological([request.pivot], stop=request.frontier)
            inner = [node for node in cone if node not in request.frontier]
            leaks = request.pivot in varying(inner, [x for x in inner if x in request.wrt])
            if leaks or ir.product(request.pivot.shape) != 1:
                raise _Unproved(Verdict("refuted", "the chain rule is split at the wrong place"))

    def through(self, program: Derivation, stages: Iterable[Stage], gradients: bool) -> Derivation:
        """Apply recorded rewrites, proving each. With `gradients`, they must keep those too."""
        for stage in stages:
            program = program.sweep(functools.partial(self.proved, stage, program.users, gradients))
        return program

    def proved(
        self, stage: Stage, known: Container[Node], gradients: bool, node: Node, before: Node
    ) -> Rewrite | None:
        if (rewrite := stage.get(node)) is None:
            return None
        verdict = prove_instance(before, rewrite.result, known, gradients=gradients)
        if not verdict:
            reason = f"a use of the rule {rewrite.rule.name!r} is not proved: {verdict.reason}"
            raise _Unproved(Verdict("unknown", reason))
        if before.op == "gather" and rewrite.result.op == "sum":
            source, index = before.inputs
            if (index, source.shape[1]) not in self.schedule.checks:
                raise _Unproved(Verdict("refuted", "an index out of range would pass unnoticed"))
        self.uses[rewrite.rule.name] += 1
        self.conditions |= dict.fromkeys(verdict.conditions)
        return rewrite


def _same(expected: Sequence[Node], actual: Sequence[Node], count: int) -> None:
    """Where the steps are not the derived nodes themselves, ask the prover about the whole."""
    for i, (derived, computed) in enumerate(zip(expected, actual, strict=True)):
        if derived is not computed:
            verdict = proofs.prove_equal([derived], [computed], time_limit=_SEARCH_SECONDS)
            if not verdict:
                what = f"output {i}" if i < count else f"gradient {i - count}"
                reason = f"the steps do not compute {what} as it was derived: {verdict.reason}"
                raise _Unproved(replace(verdict, reason=reason))


def _check_kernel(step: Step) -> bool:
    """Check a step's partials and its epilogue's locality. Return whether it has an epilogue."""
    for node in step.partials:
        if not (verdict := reductions.splitting(node).verdict):
            raise _Unproved(verdict)
    products = [node for node in step.body if node.op == "matmul" and step.kind == "gemm"]
    outputs = [summed_by_sequence(x) or x for x in step.outputs if x not in step.guards]
    given = [*step.inputs, *step.guards]
    for product in products:
        if fault := why_nonlocal(product, outputs, given):
            raise _Unproved(Verdict("unknown", f"an epilogue is not local: {fault}"))
        if not inherits_locality(product, outputs, given):
            raise _Unproved(Verdict("unknown", "a local epilogue has a backward that is not local"))
    return bool(products) and any(node.op != "matmul" for node in step.body)
