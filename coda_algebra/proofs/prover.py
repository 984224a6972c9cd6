"""Proving graphs equal by normal form, from the cheapest attempt to the most thorough."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.constants import Value, format_value
from coda_algebra.ir.sizes import UndecidedSize, at_most
from coda_algebra.proofs import derivation, infinities, lemmas, overflow
from coda_algebra.proofs.algebra.display import show
from coda_algebra.proofs.algebra.elements import Elements
from coda_algebra.proofs.algebra.terms import Poly
from coda_algebra.proofs.algebra.vanishing import vanishes
from coda_algebra.proofs.algebra.workspace import (
    Effort,
    GaveUp,
    Undefined,
    Workspace,
    check_time,
    share_of,
)
from coda_algebra.proofs.definedness import (
    RELATIONS,
    Prepared,
    infer_signs,
    over_the_reals,
    prepare,
    refuse_tests_for_non_reals,
)
from coda_algebra.proofs.readings import readings_among
from coda_algebra.proofs.sampling import can_evaluate
from coda_algebra.proofs.signs import ANY
from coda_algebra.proofs.specs import Domain
from coda_algebra.proofs.verdict import Step, Verdict

Pair = tuple[Node, Node]

_EXPANDABLE = frozenset({"sigmoid", "tanh", "sin", "cos", "where", "abs", "cast", "gather"})
_REFINEMENTS = 3
_CUT_DEPTHS = (0, 1, 2)
_SHALLOW = 2.5
"""Graphs no deeper than this are cheap to expand in full."""
_DEEP = 4.5
"""Graphs deeper than this are proved through lemmas from the start."""


def prove(
    lefts: Sequence[Node],
    rights: Sequence[Node],
    domains: Mapping[str, Domain],
    deadline: float,
    names: Mapping[Node, str] | None = None,
) -> Verdict:
    """Return "proved" or "unknown". Raises UndecidedSize if the sizes must be split into cases."""
    try:
        return _prove(lefts, rights, domains, deadline, names or {})
    except (GaveUp, Undefined) as error:
        return Verdict("unknown", str(error))
    except RecursionError:
        return Verdict("unknown", "the formulas nest too deeply; name some values as cut points")


def _prove(
    lefts: Sequence[Node],
    rights: Sequence[Node],
    domains: Mapping[str, Domain],
    deadline: float,
    names: Mapping[Node, str],
) -> Verdict:
    nodes = ir.topological([*lefts, *rights])
    overflow.refuse_narrow_overflow(nodes, domains)
    constants = [node for node in nodes if node.op == "const"]
    meanings = readings_among(node.attrs[0] for node in constants)
    real = over_the_reals([*lefts, *rights], meanings)
    for size in dict.fromkeys(size for node in real for size in node.shape):
        if size != 0 and not at_most(1, size):
            raise GaveUp(f"the size {size} is negative")
    names = {real[node]: name for node, name in names.items() if node in real}
    # Each left is followed by its right.
    roots = [real[node] for pair in zip(lefts, rights, strict=True) for node in pair]
    conditions = []
    order = ir.topological(roots)
    sign = infer_signs(order, domains)
    refuse_tests_for_non_reals(order, sign)
    if infinities.has_infinity(order):
        finite, maxima = infinities.without_infinities(roots, sign)
        roots = [value for value, _ in finite] + [mask for _, mask in finite]
        conditions += [f"{derivation.brief(node, names)} is finite" for node in maxima]
    prepared = prepare(roots, domains)
    for operand, required, guarded in prepared.conditions:
        scope = ", wherever the result is selected" if guarded else ""
        conditions.append(f"{derivation.brief(operand, names)} {RELATIONS[required]}{scope}")
    prover = _Prover(domains, prepared, names, deadline)
    steps = prover.all_equal(list(zip(prepared.roots[::2], prepared.roots[1::2], strict=True)))
    for node in prover.unchecked:
        size = node.inputs[0].shape[node.attrs[0]]
        conditions.append(f"0 <= {derivation.brief(node.inputs[1], names)} < {size}")
    return Verdict(
        "proved",
        conditions=tuple(dict.fromkeys(conditions)),
        derivation=tuple(steps),
        notes=_notes(list(real), meanings),
    )


def _notes(nodes: Sequence[Node], meanings: Mapping[Value, Value]) -> tuple[str, ...]:
    casts = [node for node in nodes if node.op == "cast" and node.dtype.is_floating_point]
    rounding = {ir.dtype_name(n.dtype) for n in casts if n.inputs[0].dtype.is_floating_point}
    notes = [f"casts to {', '.join(sorted(rounding))} are taken as exact"] if rounding else []
    notes += [f"{format_value(x)} is read as {format_value(y)}" for x, y in meanings.items()]
    fractions = (n.attrs[0] for n in nodes if n.op == "const" and isinstance(n.attrs[0], Fraction))
    # A decimal ends only if its denominator divides a power of ten.
    if endless := sorted({q for q in fractions if pow(10, 1000, q.denominator)}):
        notes.append(f"taken as exact fractions: {', '.join(map(str, endless))}")
    return tuple(notes)


class _Attempt(NamedTuple):
    cuts: frozenset[Node]
    effort: Effort


class _Prover:
    """Raises GaveUp, with the term that is left, when a pair cannot be proved equal."""

    def __init__(
        self,
        domains: Mapping[str, Domain],
        prepared: Prepared,
        names: Mapping[Node, str],
        deadline: float,
    ) -> None:
        self.domains, self.names, self.deadline = domains, names, deadline
        self.sign, self.partial = prepared.sign, set(prepared.partial)
        self.unchecked: dict[Node, None] = {}

    def all_equal(self, pairs: list[Pair]) -> list[Step]:
        pairs, first = self.without_idle_choices(pairs)
        return first + self.by_any_route(pairs)

    def without_idle_choices(self, pairs: list[Pair]) -> tuple[list[Pair], list[Step]]:
        """Drop each clamp that never binds. Proved one by one, their cases do not multiply."""
        idle = lemmas.idle_choices([a for a, _ in pairs], [b for _, b in pairs], self.domains)
        new: dict[Node, Node] = {}
        steps = []
        for node in ir.topological(node for pair in pairs for node in pair):
            new[node] = self.rebuilt(node, new)
            if node in idle and node not in self.partial:
                kept = ir.expand(new[node.inputs[idle[node]]], node.shape)
                self.sign.setdefault(kept, self.sign[node.inputs[idle[node]]])
                if self.holds([(new[node], kept)], 0.15):
                    steps.append(self.lemma(node, node.inputs[idle[node]]))
                    new[node] = kept
        return [(new[left], new[right]) for left, right in pairs], steps

    def rebuilt(self, node: Node, new: Mapping[Node, Node]) -> Node:
        """`node` on the equal operands in `new`, with what is known of it carried over."""
        result = ir.rebuild(node, [new[x] for x in node.inputs])
        for folded in ir.topological(result.inputs, self.sign):
            self.sign.setdefault(folded, ANY)
        self.sign.setdefault(result, self.sign[node])
        if node in self.partial:
            self.partial.add(result)
        return result

    def holds(self, pairs: list[Pair], share: float) -> bool:
        """Try a lemma, with this share of the time that is left."""
        check_time(self.deadline)
        try:
            self.each_equal(pairs, share_of(self.deadline, share))
        except (GaveUp, UndecidedSize):
            return False
        return True

    def lemma(self, left: Node, right: Node) -> Step:
        both = (derivation.brief(node, self.names) for node in (left, right))
        return Step("first, by the same method,", " == ".join(both))

    def by_any_route(self, pairs: list[Pair]) -> list[Step]:
        """Deep graphs are proved through lemmas, and shallow ones only if they have to be."""
        opaque = any(node.op == "opaque" for node in self.sign)
        deep = _depth([node for pair in pairs for node in pair]) > _DEEP
        failure = None
        if not opaque and not (deep and can_evaluate(self.sign)):
            try:
                return self.each_equal(pairs, share_of(self.deadline, 0.8))
            except GaveUp as error:
                failure = error
        merged, steps = self.with_lemmas(pairs)
        if failure is not None and merged == pairs:
            raise failure
        return steps + self.each_equal(merged, self.deadline)

    def each_equal(self, pairs: list[Pair], deadline: float) -> list[Step]:
        steps = []
        for number, pair in enumerate(pairs):
            if len(pairs) > 1:
                steps.append(Step(f"output {number}:"))
            steps += self.equal(pair, deadline)
        return steps

    def with_lemmas(self, pairs: list[Pair]) -> tuple[list[Pair], list[Step]]:
        """Prove intermediate values equal, bottom up, and let the two sides share them."""
        lefts, rights = ([pair[side] for pair in pairs] for side in (0, 1))
        twins = lemmas.Twins(lefts, rights, self.domains, self.partial)
        new: dict[Node, Node] = {}
        steps = []
        for node in ir.topological(rights):
            current = new[node] = self.rebuilt(node, new)
            for twin in twins.of(node, current):
                operands = zip(twin.inputs, current.inputs, strict=True)
                if self.holds([*operands] if node.op == "opaque" else [(twin, current)], 0.2):
                    steps.append(self.lemma(twin, node))
                    new[node] = twin
                    break
        return [(left, new[right]) for left, right in pairs], steps

    def equal(self, pair: Pair, deadline: float) -> list[Step]:
        if pair[0] is pair[1]:
            return [Step("the two sides are the same expression")]
        failure = GaveUp("no attempt was made")
        for cuts, effort in _attempts(pair):
            try:
                check_time(deadline)
                with Workspace(share_of(deadline, 0.3) if cuts else deadline, effort).active():
                    return self.attempt(pair, cuts)
            except GaveUp as error:
                # A term that is left over says more than a limit that was reached.
                if isinstance(error, _LeftOver) or not isinstance(failure, _LeftOver):
                    failure = error
        raise failure

    def attempt(self, pair: Pair, cuts: frozenset[Node]) -> list[Step]:
        order = ir.topological(pair, cuts)
        leaves = [node for node in order if node in cuts or node.op in ("input", "opaque")]
        unknowns = ir.name_nodes(leaves, self.names)
        elements = Elements(unknowns, self.domains, self.sign, self.partial)
        for _ in range(_REFINEMENTS):
            pieces = elements.side_by_side(*pair)
            rest = next(((r, a - b) for r, (a, b) in pieces if not vanishes(a - b)), None)
            if rest is None:
                self.unchecked.update(elements.unchecked)
                return derivation.steps(pair, pieces, elements, self.names)
            if not _learn_patterns(rest[1], elements):
                break
        assert rest is not None
        where = ", ".join(map(show, rest[0].position))
        raise _LeftOver(f"this difference at [{where}] was not shown to be 0: {show(rest[1])}")


class _LeftOver(GaveUp):
    """The normal forms differ, which does not show that the values do."""


def _learn_patterns(rest: Poly, elements: Elements) -> bool:
    """Line up all sums over a tensor with the parts of it that the leftover term reads."""
    learned = False
    for part in sorted(rest.parts, key=lambda part: part.key):
        for axis, index in enumerate(part.args if part.kind == "element" else ()):
            plain = all(factor.kind in ("size", "variable") for factor in index.atoms)
            known = elements.patterns[str(part.label), axis]
            if plain and all(index.skeleton != other.skeleton for other in known):
                known[index] = None
                learned |= len(known) > 1
    elements.memo.clear()
    return learned


def _depth(roots: Sequence[Node]) -> float:
    """The most products in a row. A long chain of other ops counts as some."""
    depth: dict[Node, float] = {}
    for node in ir.topological(roots):
        own = 1 if node.op == "matmul" else 0.01
        depth[node] = own + max((depth[x] for x in node.inputs), default=0)
    return max(depth.values(), default=0)


def _attempts(pair: Pair) -> Iterator[_Attempt]:
    """Cut first where the two sides meet, then ever further below, and last not at all."""
    choices = (_shared(pair, depth) for depth in (_CUT_DEPTHS if _depth(pair) > _SHALLOW else ()))
    for cuts, _ in itertools.groupby(itertools.chain(choices, [frozenset[Node]()])):
        ops = {node.op for node in ir.topological(pair, cuts) if node not in cuts}
        yield _Attempt(cuts, Effort.WHOLE)
        if ops & _EXPANDABLE:
            yield _Attempt(cuts, Effort.EXPANDED)
    yield _Attempt(frozenset(), Effort.FACTORED)


def _shared(pair: Pair, depth: int) -> frozenset[Node]:
    """The products common to both sides that have `depth` common products above them."""
    common = set(ir.topological(pair[:1])).intersection(ir.topological(pair[1:]))
    above = dict.fromkeys(pair, 0)
    cuts = set()
    for node in reversed(ir.topological(pair)):
        if node not in above:
            continue
        heavy = node in common and node.op == "matmul"
        if above[node] >= depth and (heavy or (node in common and not depth and _mixes(node))):
            cuts.add(node)
            continue
        for operand in node.inputs:
            above[operand] = min(above.get(operand, depth), above[node] + heavy)
    return frozenset(cuts)


def _mixes(node: Node) -> bool:
    """Whether the node is arithmetic on real tensors, which grows when it is expanded."""
    return (
        node.dtype.is_floating_point
        and node.op in ("add", "mul", "pow", "sum")
        and bool(node.shape)
    )
