"""Prove one use of a rule, cut out of the program around it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace

import sympy

from coda_algebra import ir, proofs
from coda_algebra.ir import Node
from coda_algebra.ir.steps import is_position_test, rearranged
from coda_algebra.proofs import Domain, Verdict, signs
from coda_algebra.proofs.definedness import infer_signs, required_sign
from coda_algebra.rules.matching import by_distance

_ATTEMPTS = ((0, 12), (3, 12), (6, 48))
"""How far from the roots a shared value must be to be an unknown, and how far anything may be."""


def prove_instance(
    before: Node, after: Node, defined: Container[Node], *, gradients: bool
) -> Verdict:
    """Decide `before == after`, with the values that both use taken as unknowns.

    With `gradients`, a `detach` between those values and the results must not change a gradient.
    The conditions are only those that `after` adds to `before` and to the nodes known to be
    `defined`. The verdict is never "refuted": values that are taken as independent may not be.
    """
    for cuts in _cuts(before, after):
        order = ir.topological([before, after], stop=cuts)
        leaves = [node for node in order if node in cuts or node.op == "input"]
        unknowns = {x: ir.input(f"v{i}", x.shape, x.dtype) for i, x in enumerate(leaves)}
        verdict = _decided(*ir.substitute([before, after], unknowns), gradients)
        if verdict:
            break
    if not verdict:
        return Verdict("unknown", verdict.reason)
    own = set(ir.topological([before], stop=cuts))
    added = [x for x in order if x not in own and x not in cuts and x not in defined]
    risky = _may_be_undefined(added, own - cuts)
    return replace(verdict, conditions=verdict.conditions if risky else ())


def _cuts(before: Node, after: Node) -> Iterator[set[Node]]:
    """Sets of values to take as unknowns, from the one that leaves the least to prove."""
    # A sum whose terms are put in another order can only be cut between its terms.
    terms = min(map(_count_terms, (before, after)))
    for least, radius in ((least, max(radius, terms)) for least, radius in _ATTEMPTS):
        left, right = _nearby(before, radius), _nearby(after, radius)
        edge = {x for side in (left, right) for x, distance in side.items() if distance == radius}
        shared = {x for x in left.keys() & right.keys() if min(left[x], right[x]) >= least}
        # A shift that only the rewrite brings in, behind a `detach`, may be any number.
        shifts = {x.inputs[0] for x in right.keys() - left.keys() if x.op == "detach"} - left.keys()
        cuts = {x for x in edge if x.inputs} | {x for x in shared if not _is_transparent(x)}
        yield cuts | shifts
        if least == 0:
            yield _independent(cuts, before, after)


def _count_terms(node: Node) -> int:
    return len(ir.topological([node], stop=ir.Where(lambda x: x.op != "add"))) // 2 + 1


def _independent(cuts: set[Node], before: Node, after: Node) -> set[Node]:
    """The cuts without those that are made of another one, and without tests of a position."""
    used = cuts.intersection(ir.topological([before, after], stop=cuts))
    apart = (x for x in cuts if used.isdisjoint(_nearby(x, 2).keys() - {x}))
    return {x for x in apart if not is_position_test(x)}


def _nearby(root: Node, radius: int) -> dict[Node, int]:
    """The nodes that the root reaches in at most `radius` steps, with their distances."""
    return dict(itertools.takewhile(lambda pair: pair[1] <= radius, by_distance(root)))


def _is_transparent(node: Node) -> bool:
    """Whether a proof may need to see through the node: a view, a position or a constant."""
    return node.op in ("reshape", "permute", "expand", "iota", "const")


@functools.lru_cache(maxsize=16384)
def _decided(before: Node, after: Node, gradients: bool) -> Verdict:
    before, after = ir.resized([before, after], _past_empty_sizes([before, after]))
    return prove_statement(before, after, gradients, refute=False)


def _past_empty_sizes(sides: Sequence[Node]) -> dict[sympy.Symbol, ir.Size]:
    """`M := M + 300` where an axis has `M - 300` rows, as no smaller `M` leaves it any.

    The prover would otherwise go through those one by one, and give up.
    """
    sizes = {size for x in ir.topological(sides) for size in x.shape if not isinstance(size, int)}
    shifts: dict[sympy.Symbol, int] = {}
    for factor in (x for size in sizes for x in sympy.Mul.make_args(sympy.factor(size))):
        offset, symbol = factor.as_coeff_Add()
        if symbol.is_Symbol and offset < 0:
            shifts[symbol] = min(int(-offset), shifts.get(symbol, int(-offset)))
    return {symbol: symbol + shift for symbol, shift in shifts.items()}


def prove_statement(
    before: Node,
    after: Node,
    gradients: bool,
    domains: Mapping[str, Domain] | None = None,
    refute: bool = True,
) -> Verdict:
    """Decide `before == after`, given that the indices that `before` gathers by are in range.

    Equal functions have equal gradients, so `gradients` needs more proof only past a `detach`.
    """
    sides = [before, after]
    known: dict[str | Node, str | Domain] = {name: x for name, x in (domains or {}).items()}
    for node in (x for x in ir.topological([before]) if x.op == "gather"):
        source, index = node.inputs[0], rearranged(node.inputs[1])
        if index.op == "input":
            known[index] = Domain(signs.NONNEGATIVE, source.shape[node.attrs[0]])
    detaches = gradients and any(node.op == "detach" for node in ir.topological(sides))
    lefts, rights = (_with_derivatives(x, sides) if detaches else [x] for x in sides)
    return proofs.prove_equal(lefts, rights, domains=known, refute=refute)


def _with_derivatives(result: Node, sides: Sequence[Node]) -> list[Node]:
    """A result, and its gradient for each float input of any of the `sides`."""
    floats = [x for x in ir.topological(sides) if x.op == "input" and x.dtype.is_floating_point]
    found = ir.gradients([result], [ir.input("cotangent", result.shape, result.dtype)], floats)
    gradients = (y or ir.full(x.shape, 0, x.dtype) for x, y in zip(floats, found, strict=True))
    return [result, *gradients]


def _may_be_undefined(added: Sequence[Node], replaced: Collection[Node]) -> bool:
    """Whether a rewrite adds a division, a root or a log whose operand may be out of its domain."""
    moved = {(node.op, node.attrs) for node in replaced}
    for node in (x for x in added if (x.op, x.attrs) not in moved):
        if (required := required_sign(node)) != signs.ANY:
            sign = infer_signs(ir.topological(node.inputs), {})[node.inputs[0]]
            if not sign <= required:
                return True
    return False
